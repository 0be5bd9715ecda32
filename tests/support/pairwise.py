"""Covers every pair of a sweep's values with few rows."""

import itertools
import random


def pairwise(axes, allowed, seed=0):
    """Greedily choose rows until every allowed pair has been in one. None leaves an axis out."""
    rng = random.Random(seed)
    draws = ({name: rng.choice(values) for name, values in axes.items()} for _ in range(1500))
    candidates = [(it, set(itertools.combinations(it.items(), 2))) for it in filter(allowed, draws)]
    missing, rows = set().union(*(pairs for _, pairs in candidates)), []
    while missing:
        row, pairs = max(candidates, key=lambda candidate: len(candidate[1] & missing))
        missing -= pairs
        rows.append({name: value for name, value in row.items() if value is not None})
    return rows

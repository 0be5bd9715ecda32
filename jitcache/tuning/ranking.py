"""Times candidates in shuffled turns, and picks the winner."""

import random
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

DEFAULT = 0

Measure = Callable[[Sequence[int]], Sequence[float]]
"""Runs the candidates of these numbers once, in that order, and returns their times."""


class _Round(NamedTuple):
    min_turns: int
    max_turns: int
    seconds: float  # after which no turn beyond the minimum starts


_FIRST_ROUND = _Round(min_turns=3, max_turns=10, seconds=0.2)
_FINAL_ROUND = _Round(min_turns=9, max_turns=100, seconds=0.3)
_MAX_FINALISTS = 6
_FINALIST_WITHIN = 1.1  # of the best time
_MIN_GAIN = 0.01  # over the default
_MIN_SHARE_OF_TURNS = 2 / 3


def rank(entrants: Sequence[int], measure: Measure) -> tuple[int, dict[int, list[float]]]:
    """Return the winner, and each entrant's times from the last round that it was in."""
    first = _run(_FIRST_ROUND, entrants, measure)
    medians = {number: median(times) for number, times in first.items()}
    fastest = sorted(entrants, key=medians.__getitem__)[:_MAX_FINALISTS]
    close = [it for it in fastest if medians[it] <= _FINALIST_WITHIN * medians[fastest[0]]]
    final = _run(_FINAL_ROUND, sorted({DEFAULT, *close}), measure)
    best = min(final, key=lambda number: median(final[number]))
    return best if _clearly_beats(final[best], final[DEFAULT]) else DEFAULT, first | final


def _run(round: _Round, entrants: Sequence[int], measure: Measure) -> dict[int, list[float]]:
    """A new order in each turn spreads the drift of clocks and caches evenly."""
    times: dict[int, list[float]] = {number: [] for number in entrants}
    shuffler, deadline = random.Random(0), time.monotonic() + round.seconds
    for turn in range(round.max_turns):
        if turn >= round.min_turns and time.monotonic() > deadline:
            break
        order = shuffler.sample(entrants, len(entrants))
        for number, taken in zip(order, measure(order), strict=True):
            times[number].append(taken)
    return times


def _clearly_beats(times: Sequence[float], default: Sequence[float]) -> bool:
    won = sum(one < other for one, other in zip(times, default, strict=True))
    is_faster = median(times) < (1 - _MIN_GAIN) * median(default)
    return is_faster and won >= _MIN_SHARE_OF_TURNS * len(times)

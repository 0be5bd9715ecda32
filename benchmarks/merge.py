"""The Helix merge beside FlashInfer's `merge_states`, each on its own layout."""

import math
from functools import partial

import torch

from jitcache.ops import helix_merge

from .measure import (
    ROTATED_BYTES,
    Call,
    gpu_microseconds,
    print_table,
    require_agreement,
    require_gpu,
)

SHAPES = [(8, 16, 16, 512), (8, 512, 16, 512), (64, 64, 8, 128)]


def calls(shape: tuple[int, ...]) -> tuple[Call, Call]:
    from flashinfer import merge_states

    outputs = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    stats = 1 + torch.rand(*shape[:3], 2, device="cuda")
    log2_sums = stats[..., 0] / math.log(2) + stats[..., 1].log2()
    theirs = partial(merge_states, *(x.transpose(0, 1).contiguous() for x in (outputs, log2_sums)))
    ours = partial(helix_merge, outputs, stats, out_stats=True)
    require_agreement(ours()[0], theirs()[0], 0.01)
    return ours, theirs


def main() -> None:
    gpu, rows = require_gpu(), []
    for shape in SHAPES:
        pairs = [calls(shape) for _ in range(1 + int(ROTATED_BYTES // (2 * math.prod(shape))))]
        contenders = dict(zip(("ours", "theirs"), zip(*pairs * 4, strict=True), strict=True))
        ours, theirs = gpu_microseconds(contenders).values()
        rows.append((*shape, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x"))
    headings = ("Ranks", "Tokens", "Heads", "D", "us", "FlashInfer us", "Speed")
    print_table(f"Helix merge, {gpu}", headings, rows)

"""The tree mask of 64 drafts for each request, at 8 query heads for each KV head."""

from functools import partial

import torch

from jitcache.ops import prepare_tree_mask

from .measure import Call, gpu_microseconds, print_table, require_gpu

DRAFTS = 64
TILING = {"group_size": 8, "tile_q": 128, "tile_kv": 128, "step_q": 128, "step_kv": 256}


def call(requests: int) -> Call:
    integers = partial(torch.randint, dtype=torch.int32, device="cuda")
    mask, kv_lens = integers(2**31, (requests, DRAFTS, 2)), integers(1000, 8000, (requests,))
    prepare = partial(prepare_tree_mask, mask, torch.full_like(kv_lens, DRAFTS), kv_lens, **TILING)
    return partial(prepare, out=prepare())


def main() -> None:
    gpu = require_gpu()
    times = gpu_microseconds({str(n): [call(n) for _ in range(200)] for n in (1, 64, 256)})
    rows = ((requests, f"{us:.1f}") for requests, us in times.items())
    print_table(f"Tree mask, {gpu}", ("Requests", "us"), rows)

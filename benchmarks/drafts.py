"""Speculative decoding beside XQA's, with the same causal mask passed to both."""

import itertools
from functools import partial

import torch

from .decode import E4M3, XQA_ERROR, rotation
from .measure import gpu_microseconds, print_table, require_agreement, require_gpu

LENGTH, HEADS, KV_HEADS = 4096, 32, 8


def compare(kv_dtype: torch.dtype, requests: int, drafts: int) -> dict[str, float]:
    sets = rotation(([LENGTH] * requests, HEADS, KV_HEADS, kv_dtype), "NHD", drafts)
    rows = [[[(2 << draft) - 1] for draft in range(drafts)]] * requests
    mask = torch.tensor(rows, dtype=torch.int32, device="cuda")
    peer = {"q_len_per_req": drafts, "mask": mask.view(torch.uint16)}
    ours = [partial(it.ours, mask=mask) for it in sets]
    theirs = [partial(it.xqa, out=it.out.unflatten(0, (requests, drafts)), **peer) for it in sets]
    require_agreement(ours[0]().clone(), theirs[0](), XQA_ERROR)
    return gpu_microseconds({"ours": ours, "XQA": theirs})


def main() -> None:
    gpu, rows = require_gpu(), []
    for kv_dtype, requests, drafts in itertools.product((torch.bfloat16, E4M3), (8, 64), (4, 8)):
        ours, theirs = compare(kv_dtype, requests, drafts).values()
        cache = "e4m3" if kv_dtype == E4M3 else "bf16"
        rows.append(
            (requests, drafts, cache, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x")
        )
    print_table(f"Drafts, {gpu}", ("Requests", "Drafts", "Cache", "us", "XQA us", "Speed"), rows)

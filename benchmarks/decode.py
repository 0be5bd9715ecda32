"""Decode attention beside TensorRT-LLM's XQA, as FlashInfer ships it."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from statistics import geometric_mean
from typing import Any

import torch

from jitcache.ops import decode_attention

from .measure import (
    ROTATED_BYTES,
    gpu_microseconds,
    print_table,
    require_agreement,
    require_gpu,
    span,
)

HEAD_DIM, PAGE = 128, 64
XQA_ERROR = 0.1  # over an e4m3 cache it rounds Q and P to 8 bits too
E4M3 = torch.float8_e4m3fn

RAGGED = random.Random(0).sample([100 + 31_900 * i // 63 for i in range(64)], k=64)
SHAPES = [
    ([4096], 32, 8),
    ([131072], 32, 8),
    ([2048] * 8, 32, 8),
    ([4096] * 64, 32, 8),
    ([1024] * 256, 64, 8),
    ([8192] * 32, 8, 1),
]
CASES = [
    *((*shape, torch.bfloat16) for shape in SHAPES),
    (RAGGED, 32, 8, torch.bfloat16),
    *((*shape, E4M3) for shape in SHAPES),
]


@dataclass
class Inputs:
    q: torch.Tensor
    kv: tuple[torch.Tensor, torch.Tensor]
    seq_lens: torch.Tensor
    table: torch.Tensor
    out: torch.Tensor
    layout: str

    @classmethod
    def random(
        cls,
        lengths: list[int],
        heads: int,
        kv_heads: int,
        kv_dtype: torch.dtype,
        layout: str,
        drafts: int = 1,
    ) -> "Inputs":
        seq_lens = torch.tensor(lengths, dtype=torch.int32, device="cuda")
        used = torch.arange(0, max(lengths), PAGE, device="cuda") < seq_lens[:, None]
        pages = int(used.sum())
        table = torch.zeros(used.shape, dtype=torch.int32, device="cuda")
        table[used] = torch.randperm(pages, dtype=torch.int32, device="cuda")
        page = (PAGE, kv_heads) if layout == "NHD" else (kv_heads, PAGE)
        normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
        k, v = (normal(pages, *page, HEAD_DIM).to(kv_dtype) for _ in range(2))
        q = normal(len(lengths) * drafts, heads, HEAD_DIM)
        return cls(q, (k, v), seq_lens, table, torch.empty_like(q), layout)

    def ours(self, **features: Any) -> torch.Tensor:
        return decode_attention(
            self.q, self.kv, self.seq_lens, self.table, layout=self.layout, out=self.out, **features
        )

    def xqa(self, **features: Any) -> torch.Tensor:
        attend, workspace = load_xqa()
        longest = self.table.shape[1] * PAGE
        return attend(
            self.q, self.kv, workspace, self.table, self.seq_lens, longest,
            bmm1_scale=HEAD_DIM**-0.5, kv_layout=self.layout, **{"out": self.out, **features},
        )  # fmt: skip


@cache
def load_xqa() -> tuple:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    return xqa_batch_decode_with_kv_cache, torch.zeros(2**28, dtype=torch.uint8, device="cuda")


def rotation(case: tuple, layout: str, drafts: int = 1) -> list[Inputs]:
    """Return the inputs of about 2 GB of calls, which never find their cache in L2."""
    sets = [Inputs.random(*case, layout, drafts)]
    size = 2 * sets[0].kv[0].nbytes
    sets += (Inputs.random(*case, layout, drafts) for _ in range(int(ROTATED_BYTES // size)))
    return sets * max(4 // len(sets), int(2e9 // (size * len(sets))))


def compare(layout: str) -> Iterator[tuple[tuple, float, float]]:
    for case in CASES:
        sets = rotation(case, layout)
        require_agreement(sets[0].ours().float(), sets[0].xqa(), XQA_ERROR)
        times = gpu_microseconds({"ours": [s.ours for s in sets], "XQA": [s.xqa for s in sets]})
        yield case, times["ours"], times["XQA"]


def main() -> dict[str, float]:
    gpu, means = require_gpu(), {}
    for layout in ("NHD", "HND"):
        rows, ratios = [], []
        for (lengths, heads, kv_heads, kv_dtype), ours, theirs in compare(layout):
            ratios.append(theirs / ours)
            read = 2 * sum(lengths) * kv_heads * HEAD_DIM * kv_dtype.itemsize
            rows.append((
                len(lengths), span(lengths), f"{heads}/{kv_heads}",
                "e4m3" if kv_dtype == E4M3 else "bf16",
                f"{ours:.1f}", f"{read / ours / 1e6:.2f}", f"{theirs:.1f}", f"{ratios[-1]:.2f}x",
            ))  # fmt: skip
        headings = ("Requests", "Length", "Heads", "Cache", "us", "TB/s", "XQA us", "Speed")
        print_table(f"Decode, {layout} pages, {gpu}", headings, rows)
        means[layout] = geometric_mean(ratios)
        print(f"\nGeometric mean {means[layout]:.3f}x, lowest {min(ratios):.3f}x")
    return {"Decode attention, beside TensorRT-LLM's XQA": means["NHD"]}

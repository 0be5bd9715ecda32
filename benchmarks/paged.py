"""An engine's steps: paged attention beside vLLM's FlashAttention-3 and FlashInfer."""

import itertools
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch

from jitcache.ops import paged_attention

from .measure import (
    ROTATED_BYTES,
    Call,
    gpu_microseconds,
    print_table,
    require_agreement,
    require_gpu,
    span,
)

HEAD_DIM, E4M3 = 128, torch.float8_e4m3fn


class Step(NamedTuple):
    name: str
    lengths: list[tuple[int, int]]  # each request's queries, and its length with them
    heads: tuple[int, int] = (32, 8)


STEPS = [
    Step("2,048 over 8,192, and 63 decodes over 4,096", [(1, 4096)] * 63 + [(2048, 8192)]),
    Step("512 over 512, and 255 decodes over 2,048", [(1, 2048)] * 255 + [(512, 512)]),
    Step("256 and 16 decodes, all over 16,384", [(1, 16384)] * 16 + [(256, 16384)]),
    Step("100 over 65,536", [(100, 65536)]),
    Step("100 over 32,768, heads 8/1", [(100, 32768)], (8, 1)),
    Step("32 requests of 20 over 4,096", [(20, 4096)] * 32),
    Step("256 prompts of 30", [(30, 30)] * 256),
    Step("one prompt of 512", [(512, 512)]),
]
PROMPTS = Step("4 prompts of 4,096", [(4096, 4096)] * 4)
LOGGED = Path(__file__).with_name("logged_steps.jsonl")  # from `engine.py --steps`


def logged_steps() -> Iterator[Step]:
    for line in map(json.loads, LOGGED.read_text().splitlines()):
        decodes = [length for queries, length in line["lengths"] if queries == 1]
        others = [f"{q:,} over {length:,}" for q, length in line["lengths"] if q > 1]
        parts = [*others, f"{len(decodes)} decodes over {span(decodes)}"] if decodes else others
        yield Step(f"{line['workload']}: {', '.join(parts)}", line["lengths"])


class Inputs:
    """A step over shuffled pages. Its layers' caches together are far larger than L2."""

    def __init__(self, step: Step, page: int = 16, dtype: torch.dtype = torch.bfloat16) -> None:
        self.step, self.page = step, page
        self.q_lens, self.kv_lens = zip(*step.lengths, strict=True)
        counts = [-(-length // page) for length in self.kv_lens]
        self.owned = torch.randperm(sum(counts), dtype=torch.int32, device="cuda").split(counts)
        self.table = torch.nn.utils.rnn.pad_sequence(list(self.owned), batch_first=True)
        self.lens = self.table.new_tensor(self.kv_lens)
        self.bounds = self.table.new_tensor([0, *itertools.accumulate(self.q_lens)])
        heads, kv_heads = step.heads
        self.q = torch.randn(sum(self.q_lens), heads, HEAD_DIM, device="cuda").bfloat16()
        shape = (2, sum(counts), page, kv_heads, HEAD_DIM)
        layer_bytes = 2 * torch.Size(shape).numel()
        layers = max(2, min(16, round(ROTATED_BYTES / layer_bytes)))
        self.caches = [tuple(self.q.new_empty(shape).normal_().to(dtype)) for _ in range(layers)]

    def ours(self) -> list[Call]:
        attend = partial(paged_attention, layout="NHD", out=torch.empty_like(self.q))
        return [
            partial(attend, self.q, it, self.bounds, self.lens, self.table) for it in self.caches
        ]

    def fa3(self) -> list[Call]:
        """Its schedule is made beforehand, and is not timed."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        longest = {"max_seqlen_q": max(self.q_lens), "max_seqlen_k": max(self.kv_lens)}
        shared = {**longest, "cu_seqlens_q": self.bounds, "causal": True}
        schedule = get_scheduler_metadata(
            batch_size=len(self.lens), num_heads_q=self.step.heads[0],
            num_heads_kv=self.step.heads[1], headdim=HEAD_DIM, cache_seqlens=self.lens,
            page_size=self.page, **shared,
        )  # fmt: skip
        attend = partial(
            flash_attn_varlen_func, seqused_k=self.lens, block_table=self.table, fa_version=3,
            scheduler_metadata=schedule, out=torch.empty_like(self.q), **shared,
        )  # fmt: skip
        return [partial(attend, self.q, *cache) for cache in self.caches]

    def flashinfer(self, persistent: bool) -> list[Call]:
        """Its plan is made beforehand, and is not timed."""
        import flashinfer

        starts = self.lens.new_tensor([0, *itertools.accumulate(map(len, self.owned))])
        pages = (self.bounds, starts, torch.cat(self.owned))
        types = {"causal": True, "q_data_type": self.q.dtype, "kv_data_type": self.q.dtype}
        if persistent:
            batch = flashinfer.BatchAttention("NHD")
            batch.plan(*pages, self.lens, *self.step.heads, HEAD_DIM, HEAD_DIM, self.page, **types)
            return [partial(lambda it: batch.run(self.q, it)[0], cache) for cache in self.caches]
        workspace = torch.zeros(2**28, dtype=torch.uint8, device="cuda")
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")
        in_last_page = (self.lens - 1) % self.page + 1
        wrapper.plan(*pages, in_last_page, *self.step.heads, HEAD_DIM, self.page, **types)
        return [partial(wrapper.run, self.q, cache) for cache in self.caches]


def beside_peers(step: Step) -> dict[str, float]:
    inputs = Inputs(step)
    contenders = {"ours": inputs.ours(), "FA3": inputs.fa3()}
    contenders |= {"fa2": inputs.flashinfer(False), "persistent": inputs.flashinfer(True)}
    for calls in contenders.values():
        require_agreement(contenders["ours"][0](), calls[0](), 0.01)
    return gpu_microseconds(contenders)


def other_caches(step: Step) -> tuple[str, ...]:
    caches = {"plain": Inputs(step), "e4m3": Inputs(step, dtype=E4M3), "1": Inputs(step, page=1)}
    plain, *others = gpu_microseconds({name: it.ours() for name, it in caches.items()}).values()
    return step.name, f"{plain:.1f}", *(f"{it / plain:.2f}x" for it in others)


def compare(title: str, steps: list[Step]) -> float:
    """Print the table, and return its geometric mean."""
    rows, ratios = [], []
    for step in steps:
        ours, fa3, *flashinfer = beside_peers(step).values()
        ratios.append(min(fa3, *flashinfer) / ours)
        times = (f"{it:.1f}" for it in (ours, fa3, min(flashinfer)))
        rows.append((step.name, *times, f"{ratios[-1]:.2f}x"))
    headings = ("Queries over history", "us", "vLLM's FA3", "FlashInfer's best", "Over the best")
    print_table(f"{title}, {require_gpu()}", headings, rows)
    print(f"\nGeometric mean {geometric_mean(ratios):.3f}x")
    return geometric_mean(ratios)


def main() -> dict[str, float]:
    require_gpu()
    mean = compare("An engine's steps", STEPS)
    compare("Steps that vLLM made", [*logged_steps()])
    headings = ("Queries over history", "us", "Over an e4m3 cache", "With pages of 1")
    print_table("The time over other caches", headings, map(other_caches, [PROMPTS, *STEPS[:2]]))
    return {"An engine's steps, beside the best of three": mean}

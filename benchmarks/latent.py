"""Latent attention beside FlashMLA, vLLM's FlashAttention-3 and FlashInfer."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch

from jitcache.ops import append_latent, latent_attention

from .measure import (
    ROTATED_BYTES,
    Call,
    gpu_microseconds,
    print_table,
    require_agreement,
    require_gpu,
    span,
)

PAGE, SCALE = 64, 192**-0.5
TOP_K = 2048


class Batch(NamedTuple):
    lengths: list[int]
    heads: int
    queries: int = 1
    sparse: bool = False


DENSE = [
    Batch([4096] * 128, 128),
    Batch([4096] * 128, 128, 2),
    Batch([4096] * 128, 64),
    Batch([4096] * 128, 16),
    Batch([8192] * 8, 16),
    Batch([32768], 128),
]
RAGGED = [Batch(Random(0).sample(range(100, 12_000), 64), heads) for heads in (128, 16)]
SPARSE = [Batch([8192] * 128, 128, 2, sparse=True), Batch([8192] * 16, 128, sparse=True)]


class Inputs:
    """A batch over shuffled pages. Its layers' caches together are far larger than L2."""

    def __init__(self, batch: Batch) -> None:
        self.batch, requests = batch, len(batch.lengths)
        counts = [-(-length // PAGE) for length in batch.lengths]
        self.owned = torch.randperm(sum(counts), dtype=torch.int32, device="cuda").split(counts)
        self.table = torch.nn.utils.rnn.pad_sequence(list(self.owned), batch_first=True)
        self.lens = self.table.new_tensor(batch.lengths)
        self.bounds = self.table.new_tensor(range(requests + 1)) * batch.queries
        self.q = torch.randn(requests * batch.queries, batch.heads, 576, device="cuda").bfloat16()
        self.out = torch.empty_like(self.q[..., :512])
        read_bytes = len(self.q) * TOP_K * 656 if batch.sparse else sum(batch.lengths) * 1152
        layers = max(2, min(16, round(ROTATED_BYTES / read_bytes)))
        self.caches = [self._make_cache(sum(counts)) for _ in range(layers)]
        self.indices = self._choose_slots() if batch.sparse else None

    def _make_cache(self, pages: int) -> torch.Tensor:
        tokens = self.q.new_empty(pages, PAGE, 576).normal_()
        if not self.batch.sparse:
            return tokens
        cache = tokens.new_empty(pages, PAGE, 656, dtype=torch.uint8)
        latent, rotated = tokens.flatten(0, 1).split([512, 64], 1)
        append_latent(latent, rotated, cache, torch.arange(len(latent), device="cuda"))
        return cache

    def _choose_slots(self) -> torch.Tensor:
        scores = torch.rand(len(self.q), min(self.batch.lengths), device="cuda")
        positions = scores.topk(TOP_K).indices
        pages = self.table.repeat_interleave(self.batch.queries, 0).gather(1, positions // PAGE)
        return (pages * PAGE + positions % PAGE).int()

    def ours(self) -> list[Call]:
        dense = {"seq_lens": self.lens, "page_table": self.table, "cu_seqlens": self.bounds}
        where: dict[str, Any] = {"indices": self.indices} if self.batch.sparse else dense
        attend = partial(latent_attention, self.q, scale=SCALE, out=self.out, **where)
        return [partial(attend, it) for it in self.caches]

    def flashmla(self) -> list[Call]:
        """Its first call makes its schedule, and is not timed."""
        from vllm.third_party.flashmla import flash_mla_interface as flashmla

        by_request = (len(self.lens), self.batch.queries)
        options: dict[str, Any] = {"causal": True}
        if self.indices is not None:
            options = {"is_fp8_kvcache": True, "indices": self.indices.unflatten(0, by_request)}
        q, (schedule, _) = self.q.unflatten(0, by_request), flashmla.get_mla_metadata()

        def attend(cache: torch.Tensor) -> Any:
            where = (cache[:, :, None], self.table, self.lens)
            return flashmla.flash_mla_with_kvcache(
                q, *where, 512, schedule, softmax_scale=SCALE, **options
            )[0]

        return [partial(attend, it) for it in self.caches]

    def fa3(self) -> list[Call]:
        """Its schedule is made beforehand, and is not timed."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        longest = {"max_seqlen_q": self.batch.queries, "max_seqlen_k": max(self.batch.lengths)}
        shared = {**longest, "cu_seqlens_q": self.bounds, "causal": True}
        schedule = get_scheduler_metadata(
            batch_size=len(self.lens), num_heads_q=self.batch.heads, num_heads_kv=1, headdim=64,
            headdim_v=512, cache_seqlens=self.lens, page_size=PAGE, **shared,
        )  # fmt: skip
        attend = partial(
            flash_attn_varlen_func, self.q[..., 512:], q_v=self.q[..., :512], seqused_k=self.lens,
            block_table=self.table, softmax_scale=SCALE, fa_version=3, scheduler_metadata=schedule,
            **shared,
        )  # fmt: skip
        return [partial(attend, it[:, :, None, 512:], it[:, :, None, :512]) for it in self.caches]

    def flashinfer(self) -> list[Call]:
        """Its plan is made beforehand, and is not timed."""
        from flashinfer.mla import BatchMLAPagedAttentionWrapper

        workspace = torch.zeros(2**28, dtype=torch.uint8, device="cuda")
        wrapper = BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
        starts = self.lens.new_tensor([0, *itertools.accumulate(map(len, self.owned))])
        wrapper.plan(
            self.bounds, starts, torch.cat(self.owned), self.lens, self.batch.heads, 512, 64, PAGE,
            True, SCALE, self.q.dtype, self.q.dtype,
        )  # fmt: skip
        attend = partial(wrapper.run, *self.q.split([512, 64], -1))
        return [partial(attend, *it.split([512, 64], -1)) for it in self.caches]


Peers = dict[str, Callable[[Inputs], list[Call]]]
SPARSE_PEERS: Peers = {"FlashMLA": Inputs.flashmla}
DENSE_PEERS: Peers = {**SPARSE_PEERS, "vLLM's FA3": Inputs.fa3, "FlashInfer": Inputs.flashinfer}


def compare(title: str, batches: Sequence[Batch], peers: Peers) -> float:
    """Print the table, and return its geometric mean."""
    rows, ratios = [], []
    for batch in batches:
        inputs = Inputs(batch)
        contenders = {"ours": inputs.ours()} | {name: it(inputs) for name, it in peers.items()}
        for name in peers:
            require_agreement(contenders["ours"][0](), contenders[name][0](), 0.01)
        ours, *theirs = gpu_microseconds(contenders).values()
        ratios.append(min(theirs) / ours)
        sizes = (len(batch.lengths), span(batch.lengths), batch.heads, batch.queries)
        rows.append((*sizes, *(f"{it:.1f}" for it in (ours, *theirs)), f"{ratios[-1]:.2f}x"))
    headings = ("Requests", "Length", "Heads", "Queries", "us", *peers, "Over the best")
    print_table(f"{title}, {require_gpu()}", headings, rows)
    print(f"\nGeometric mean {geometric_mean(ratios):.3f}x")
    return geometric_mean(ratios)


def main() -> dict[str, float]:
    require_gpu()
    dense = compare("Latent attention", DENSE, DENSE_PEERS)
    compare("Ragged batches", RAGGED, DENSE_PEERS)
    sparse = compare(f"Sparse: {TOP_K:,} tokens of 656 bytes", SPARSE, SPARSE_PEERS)
    return {
        "Latent attention, beside the best of three": dense,
        "Sparse latent attention, beside FlashMLA": sparse,
    }

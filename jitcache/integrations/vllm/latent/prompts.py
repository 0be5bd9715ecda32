"""Attention for prompts: gather their pages, expand them to K and V, and attend.

The new tokens are in the cache by then, so one causal call covers them and their history. What
does not fit in memory is divided by requests, and then by heads. Neither leaves anything to merge.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d

from ....ops import prefill_attention

LATENT, ROTATED = 512, 64


class PromptGroup(NamedTuple):
    """Consecutive requests whose K and V are expanded together."""

    queries: slice  # among those of the step's prompts
    pages: torch.Tensor  # of one request after the other
    lengths: dict[str, Any]  # as `prefill_attention` takes them
    heads_at_once: int


def group_prompts(batch: Any, first: int, layer: Any, slack: int) -> list[PromptGroup]:
    """Group the requests of vLLM's batch from `first` on. The host never waits for the GPU.

    A request may be `slack` tokens longer than the host's bound says.
    """
    page_size = layer.kv_cache.shape[1]
    bounds = batch.query_start_loc_cpu[first:].tolist()
    table, seq_lens = batch.block_table_tensor[first:], batch.seq_lens[first:]
    page_counts = [
        min(cdiv(length + slack, page_size), table.shape[1]) if length else 0
        for length in batch.seq_lens_cpu_upper_bound[first:].tolist()
    ]
    room = _room(layer)

    groups = []
    for begin, end in _runs(page_counts, room // (layer.num_heads * page_size)):
        if bounds[begin] == bounds[end]:  # requests that only pad the batch
            continue
        query_bounds = [it - bounds[begin] for it in bounds[begin : end + 1]]
        key_bounds = [it * page_size for it in accumulate(page_counts[begin:end], initial=0)]
        both = async_tensor_h2d([query_bounds, key_bounds], dtype=torch.int32, device=table.device)
        group = PromptGroup(
            queries=slice(bounds[begin] - bounds[0], bounds[end] - bounds[0]),
            pages=torch.cat([table[it, : page_counts[it]] for it in range(begin, end)]),
            lengths={
                "cu_seqlens": both[0],
                "cu_kv_seqlens": both[1],
                "kv_lens": seq_lens[begin:end],
            },
            heads_at_once=max(1, room // key_bounds[-1]),
        )
        groups.append(group)
    return groups


def _room(layer: Any) -> int:
    """How many pairs of a token and a head fit in what vLLM sets aside for their K and V."""
    channels = layer.qk_nope_head_dim + layer.v_head_dim
    elements = layer.chunked_prefill_workspace_size * layer.num_heads * channels
    return int(elements // (channels + ROTATED))


def _runs(sizes: list[int], limit: int) -> Iterator[tuple[int, int]]:
    """Cut a list into runs whose sums are within the limit. A larger item is a run of its own."""
    cuts, total = [0], 0
    for index, size in enumerate(sizes):
        total += size
        if total > limit and index > 0:
            cuts.append(index)
            total = size
    return pairwise([*cuts, len(sizes)])


def attend_prompts(
    layer: Any, groups: list[PromptGroup], q: torch.Tensor, cache: torch.Tensor, out: torch.Tensor
) -> None:
    """`q` and `out` are [tokens, heads, D], and `layer` is vLLM's."""
    for group in groups:
        stored = cache.index_select(0, group.pages).flatten(0, 1)
        latent, rotated = _dequantize(stored, layer._k_scale, q.dtype)
        for first in range(0, layer.num_heads, group.heads_at_once):
            heads = slice(first, first + group.heads_at_once)
            prefill_attention(
                q[group.queries, heads],
                _expand(latent, rotated, layer.W_UK_T[heads].mT, layer.W_UV[heads]),
                out=out[group.queries, heads],
                scale=layer.impl.scale,
                **group.lengths,
            )


def load_prompt_kernel(layer: Any) -> None:
    """vLLM's warm-up may have no prompt, and a missing kernel should show before the first one."""
    q, v = (layer.W_UV.new_zeros(1, 1, 1, it) for it in (layer.qk_head_dim, layer.v_head_dim))
    prefill_attention(q, (q, v))


def _dequantize(
    stored: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the latent and the rotated channels of cached tokens."""
    if stored.dtype == torch.uint8:  # fp8_ds_mla: e4m3 values, four scales, and 16-bit channels
        values, scales, rotated = stored.split([LATENT, 16, 2 * ROTATED], dim=1)
        latent = values.view(torch.float8_e4m3fn).to(dtype)
        latent.view(len(latent), 4, -1).mul_(scales.view(torch.float32)[..., None])
        return latent, rotated.view(dtype)
    if stored.dtype != dtype:
        stored = stored.to(dtype).mul_(scale.view(1))  # with no axis, it would be rounded first
    return stored[:, :LATENT], stored[:, LATENT:]


def _expand(
    latent: torch.Tensor, rotated: torch.Tensor, w_k: torch.Tensor, w_v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return K and V, [tokens, heads, D], from weights of [heads, 512, D].

    K's product is written around the place of the rotated channels, so nothing is concatenated.
    """
    tokens, (heads, _, unrotated) = len(latent), w_k.shape
    k = latent.new_empty(tokens, heads, unrotated + ROTATED)
    v = latent.new_empty(tokens, heads, w_v.shape[2])
    latent = latent.expand(heads, -1, -1)
    torch.bmm(latent, w_k, out=k[..., :unrotated].transpose(0, 1))
    torch.bmm(latent, w_v, out=v.transpose(0, 1))
    # torch makes a strided copy an element at a time, so it is given wide elements.
    k[..., unrotated:].view(torch.int64).copy_(rotated.view(torch.int64)[:, None])
    return k, v

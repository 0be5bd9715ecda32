"""Finds Q, K and V in each of prefill's layouts."""

from typing import NamedTuple

import torch

from ...errors import UsageError
from ..kv_cache import CacheLayout, cache_layout
from ..ragged import Tokens, find_tokens
from ..rules import integer
from ..tensors import Spec


class Batch(NamedTuple):
    """The tensors that say where each request's tokens are."""

    cu_seqlens: Spec | None
    q_lens: Spec | None
    cu_kv_seqlens: Spec | None
    kv_lens: Spec | None
    page_table: Spec | None
    kv_starts: Spec | None


class Inputs(NamedTuple):
    q: Spec  # as the caller sees it
    queries: Tokens
    cache: CacheLayout
    k_offset: int  # bytes from the address of K's tensor to K
    kv_follows_q: bool  # whether Q's lengths are those of K and V too


def find_inputs(
    q: Spec, k: Spec | None, v: Spec | None, batch: Batch, layout: str | None, kv_heads: int | None
) -> Inputs:
    k_offset = v_offset = 0
    if k is None:
        if batch.page_table or layout:
            raise UsageError("packed QKV takes no page_table and no layout")
        q, k, v, k_offset, v_offset = _unpack(q, kv_heads)
    elif kv_heads is not None:
        raise UsageError("kv_heads goes with packed QKV, where there is no kv")
    elif v is None and len(k.shape) == 4 and not batch.page_table:
        k.require(k.shape[1] == 2, "be a (K, V) pair, [tokens, 2, heads, D], or a cache")
        k.require_aligned_rows()
        v_offset = k.strides[1] * k.dtype.itemsize
        k = v = k.select(0, 2, 3)
    queries = find_tokens(q, batch.cu_seqlens, batch.q_lens)

    if (needy := batch.page_table or batch.kv_starts) and not batch.kv_lens:
        raise UsageError(f"{needy.name} needs kv_lens")
    ragged = len(k.shape) == 3
    if ragged:
        cache = _ragged_cache(k, v, batch, queries.requests)
    else:
        if batch.cu_kv_seqlens:
            k.require(False, "be [tokens, heads, D], as there is cu_kv_seqlens")
        if batch.kv_lens:
            batch.kv_lens.require_dense(torch.int32, queries.requests)
        layout = layout or ("NHD" if v and not batch.page_table else None)
        cache = cache_layout(k, v, batch.page_table, layout, queries.requests)
        cache.check_starts(batch.kv_starts, queries.requests)

    follows = not (batch.cu_kv_seqlens or batch.kv_lens) and bool(batch.cu_seqlens or batch.q_lens)
    if follows and (ragged != bool(batch.cu_seqlens) or cache.page_tokens != queries.most):
        needed = "cu_kv_seqlens" if ragged else "kv_lens"
        raise UsageError(f"K and V do not have q's tokens, so they need {needed}")
    return Inputs(q, queries, cache._replace(v_offset=cache.v_offset + v_offset), k_offset, follows)


def _unpack(qkv: Spec, kv_heads: int | None) -> tuple[Spec, Spec, Spec, int, int]:
    if kv_heads is None:
        raise UsageError("pass kv; or, if q is packed QKV, kv_heads")
    qkv.require(
        len(qkv.shape) > 2 and qkv.shape[-2] > 2 * integer("kv_heads", kv_heads),
        f"be [..., heads + 2 * {kv_heads}, D]",
    )
    *outer, all_heads, head_dim = qkv.shape
    heads, head_bytes = all_heads - 2 * kv_heads, qkv.strides[-2] * qkv.dtype.itemsize
    q, kv = (qkv._replace(shape=(*outer, count, head_dim)) for count in (heads, kv_heads))
    qkv.require_aligned_rows()
    return q, kv, kv, heads * head_bytes, (heads + kv_heads) * head_bytes


def _ragged_cache(k: Spec, v: Spec | None, batch: Batch, requests: int) -> CacheLayout:
    """All requests share one page."""
    bounds = batch.cu_kv_seqlens or batch.cu_seqlens
    if not v or not bounds or batch.kv_lens or batch.page_table:
        raise UsageError(
            "K and V of 3 dimensions are ragged: they are a pair, take cu_kv_seqlens, "
            "and take neither kv_lens nor page_table"
        )
    bounds.require_dense(torch.int32, requests + 1)
    v.require(v.shape[:-1] == k.shape[:-1], f"have K's {k.shape[0]} tokens and {k.shape[1]} heads")
    keys, values = (find_tokens(half, bounds, None).spec for half in (k, v))
    return CacheLayout(keys, values, 0, None)

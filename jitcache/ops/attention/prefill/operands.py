"""Finds Q, K and V in each of prefill's layouts."""

from dataclasses import replace
from typing import Any, NamedTuple

from ....errors import UsageError
from ...host import Call
from ...host.specs import Spec
from ..kv_cache import KvCache, find_cache, split_halves
from ..ragged import Tokens, find_tokens, length_fields


class Operands(NamedTuple):
    q: Spec  # as the caller sees it
    queries: Tokens
    cache: KvCache
    kv_lengths: dict[str, Any]  # the values of LENGTHS


def find_operands(call: Call) -> Operands:
    q, kv = call.q, call.kv
    if kv is None:
        if call.page_table or call.layout:
            raise UsageError("packed QKV takes no page_table and no layout")
        q, kv = _unpack(q, call.kv_heads)
    elif call.kv_heads is not None:
        raise UsageError("kv_heads goes with packed QKV, where there is no kv")
    elif isinstance(kv, Spec) and kv.rank == 4 and not call.page_table:
        kv.require(kv.shape[1] == 2, "be a (K, V) pair, [tokens, 2, heads, D], or a cache")
        kv = split_halves(kv)
    queries = find_tokens(q, call.cu_seqlens, call.q_lens)

    if (needy := call.page_table or call.kv_starts) and not call.kv_lens:
        raise UsageError(f"{needy.name} needs kv_lens")
    k = kv[0] if isinstance(kv, tuple) else kv
    ragged = k.rank == 3
    if ragged:
        cache = _ragged_cache(call, kv)
    else:
        k.require(not call.cu_kv_seqlens, "be [tokens, heads, D], as there is cu_kv_seqlens")
        is_padded_pair = isinstance(kv, tuple) and not call.page_table
        layout = call.layout or ("NHD" if is_padded_pair else None)
        cache = find_cache(
            kv, call.page_table, call.kv_starts, layout, queries.requests, min_page=1
        )

    lengths = call.cu_kv_seqlens, call.kv_lens
    if ragged and call.kv_lens and not call.cu_kv_seqlens:
        raise UsageError("ragged K and V with kv_lens need cu_kv_seqlens")
    if not any(lengths) and (call.cu_seqlens or call.q_lens):
        lengths = call.cu_seqlens, call.q_lens
        if ragged != bool(call.cu_seqlens) or cache.page_tokens != q.shape[-3]:
            needed = "cu_kv_seqlens" if ragged else "kv_lens"
            raise UsageError(f"K and V do not have q's tokens, so they need {needed}")
    return Operands(q, queries, cache, length_fields(*lengths, queries.requests, cache.capacity))


def _unpack(qkv: Spec, kv_heads: int | None) -> tuple[Spec, tuple[Spec, Spec]]:
    if kv_heads is None:
        raise UsageError("pass kv; or, if q is packed QKV, kv_heads")
    qkv.require(
        qkv.rank > 2 and qkv.shape[-2] > 2 * kv_heads, f"be [..., heads + 2 * {kv_heads}, D]"
    )
    qkv.require_aligned_rows()
    *outer, all_heads, head_dim = qkv.shape
    heads = all_heads - 2 * kv_heads
    q, kv = (replace(qkv, shape=(*outer, count, head_dim)) for count in (heads, kv_heads))
    return q, (kv.advance(-2, heads), kv.advance(-2, heads + kv_heads))


def _ragged_cache(call: Call, kv: Spec | tuple[Spec, Spec]) -> KvCache:
    """All requests share one page."""
    cu_seqlens = call.cu_kv_seqlens or call.cu_seqlens
    if not isinstance(kv, tuple) or not cu_seqlens or call.kv_starts or call.page_table:
        raise UsageError(
            "K and V of 3 dimensions are ragged: they are a pair, take cu_kv_seqlens, "
            "and take neither kv_starts nor page_table"
        )
    k, v = kv
    keys, values = (find_tokens(half, cu_seqlens, None).spec for half in kv)
    v.require(v.shape[:2] == k.shape[:2], f"have K's {k.shape[0]} tokens and {k.shape[1]} heads")
    return KvCache(keys, values)

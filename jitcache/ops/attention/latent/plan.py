"""The checks and the launch of latent attention."""

from dataclasses import replace
from typing import Any, NamedTuple

from ....errors import UsageError
from ....runtime.layout import Layout
from ...host import Call, Result
from ...host.checks import MAX_TOKENS
from ...host.specs import Spec
from ...host.structs import DIVISOR, SCALE, TENSOR_MAP
from ...host.symbols import ceil_div, minimum
from ..common import attention_results
from ..ragged import LENGTHS, length_fields
from .cache import CACHE, CHANNELS, LATENT, ROTATED, cache_fields
from .config import TILE_KEYS, TILE_ROWS

_BOX_TOKENS, _SLAB_CHANNELS = 8, 64  # a warp copies all slabs of so many tokens at once
_COUNTERS = 3

_ROWS = Layout(address="pointer", token_stride="int64", head_stride="int64")
PARAMS = Layout(
    "jc::latent::Params",
    cache_map=TENSOR_MAP,
    cache=CACHE,
    **dict.fromkeys(("q_latent", "q_rotated", "out"), _ROWS),
    q=LENGTHS,
    kv=LENGTHS,
    table="pointer",
    table_stride="int64",
    **dict.fromkeys(("stats", "partials", "splits", "counters"), "pointer"),
    scale=SCALE,
    heads=DIVISOR,
    **dict.fromkeys(("requests", "is_sparse", "by_tma", "stats_as_lse"), "int32"),
)


class _Batch(NamedTuple):
    requests: int
    table: Spec  # of pages; or of slots, where each token is a request
    q: dict[str, Any]  # the values of LENGTHS
    kv: dict[str, Any]


def results(call: Call) -> list[Result]:
    q = call.q[0] if isinstance(call.q, tuple) else call.q
    q.require(q.rank == 3, "be [tokens, heads, channels]")
    return attention_results((*q.shape[:2], LATENT), q.dtype, call.stats, as_lse=call.lse)


def plan(call: Call) -> None:
    latent, rotated = _query_parts(call.q)
    tokens, heads = latent.shape[0], int(latent.shape[1])
    cache = cache_fields(call.kv_cache, call.kv_scale)
    batch = _sparse_batch(call, tokens) if call.indices else _dense_batch(call, tokens)
    _require_countable(latent, batch)
    if call.lse and not call.stats:
        raise UsageError("lse says in which form the statistics come, and goes with stats")
    pages, page = call.kv_cache.shape[:2]
    by_tma = bool(
        call.kv_cache.dtype == latent.dtype and not call.indices and page >= _BOX_TOKENS and pages
    )
    paired = by_tma and bool(tokens * heads > batch.requests * TILE_ROWS)
    build = call.choose(dtype=latent.dtype, kv_dtype=call.kv_cache.dtype, paired=paired)
    out, *stats = call.results()
    out.require_aligned_rows()
    for spec in stats:
        spec.require_contiguous(alignment=4 if call.lse else 8)

    kernel, cluster = call.load(build), build.params["cluster"]
    partial_bytes = call.sm_count * kernel.constants["partial_bytes"]
    split_bytes = call.sm_count * kernel.constants["split_bytes"]
    scratch, counters = call.scratch(partial_bytes + split_bytes, _COUNTERS)
    params = call.fill(
        PARAMS,
        cache_map=_cache_map(call) if by_tma else None,
        cache=cache,
        q_latent=_row_fields(latent),
        q_rotated=_row_fields(rotated),
        out=_row_fields(out),
        **batch._asdict(),
        table_stride=batch.table.strides[0],
        partials=scratch,
        splits=scratch + partial_bytes,
        counters=counters,
        heads=heads,
        is_sparse=bool(call.indices),
        by_tma=by_tma,
        stats_as_lse=call.lse,
    )
    if tokens and batch.requests:
        blocks = call.sm_count // cluster * cluster
        call.launch(kernel, params, grid=blocks, cluster=cluster if cluster > 1 else None)


def _query_parts(q: Spec | tuple[Spec, Spec]) -> tuple[Spec, Spec]:
    """Return the latent channels and the rotated ones."""
    first, width = (q[0], LATENT) if isinstance(q, tuple) else (q, CHANNELS)
    first.require(
        first.rank == 3 and first.shape[1] and first.shape[2] == width,
        f"be [tokens, heads, {CHANNELS}], or a pair of {LATENT} and {ROTATED} channels",
    )
    first.vary(0)
    first.require_aligned_rows()
    rows = first.shape[:2]
    if not isinstance(q, tuple):
        return q, replace(q.advance(2, LATENT), shape=(*rows, ROTATED))
    q[1].require_shape(first.dtype, *rows, ROTATED)
    q[1].require_aligned_rows()
    return q


def _dense_batch(call: Call, tokens: int) -> _Batch:
    if not (call.seq_lens and call.page_table):
        raise UsageError("latent_attention needs seq_lens and page_table, or else indices")
    requests, bounds = tokens, call.cu_seqlens
    if bounds:
        bounds.vary(0)
        bounds.require(bounds.rank == 1 and bounds.shape[0], "be int32 [requests + 1]")
        requests = bounds.shape[0] - 1
    q = length_fields(bounds, None, requests, tokens if bounds else 1)
    width = _table_width(call.page_table, requests, "max_pages")
    capacity = minimum(width * call.kv_cache.shape[1], MAX_TOKENS)
    kv = length_fields(None, call.seq_lens, requests, capacity)
    return _Batch(requests, call.page_table, q, kv)


def _sparse_batch(call: Call, tokens: int) -> _Batch:
    for other in (call.seq_lens, call.page_table, call.cu_seqlens):
        if other:
            raise UsageError(f"indices lists each query's slots itself, and takes no {other.name}")
    top_k = _table_width(call.indices, tokens, "top_k")
    q, kv = (length_fields(None, None, tokens, length) for length in (1, top_k))
    return _Batch(tokens, call.indices, q, kv)


def _table_width(table: Spec, rows: int, width: str) -> int:
    table.vary(0, 1)
    fits = table.dtype == "int32" and table.rank == 2 and table.shape[0] == rows
    table.require(fits, f"be int32 [{rows}, {width}]")
    table.require_dense_rows()
    return table.shape[1]


def _require_countable(q: Spec, batch: _Batch) -> None:
    """The kernel numbers the rows, and the key tiles of all rows, in 32 bits."""
    rows = q.shape[0] * q.shape[1]
    key_tiles = ceil_div(batch.kv["max_tokens"], TILE_KEYS) + 2
    q.require(rows <= MAX_TOKENS, f"have at most {MAX_TOKENS:,} tokens times heads")
    q.require(
        (rows // TILE_ROWS + batch.requests + 1024) * key_tiles <= MAX_TOKENS,
        f"have fewer tokens, for a {batch.table.name} so wide",
    )


def _cache_map(call: Call) -> Any:
    slabs = CHANNELS // _SLAB_CHANNELS
    by_slab = call.kv_cache.split_last(slabs).select(0, 2, 1, 3)
    return call.tensor_map(by_slab, (slabs, _BOX_TOKENS))


def _row_fields(x: Spec) -> dict[str, Any]:
    return {"address": x, "token_stride": x.byte_strides[0], "head_stride": x.byte_strides[1]}

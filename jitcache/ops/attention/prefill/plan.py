"""The checks and the launch of prefill attention."""

import math
from typing import Any

from ....errors import UsageError
from ...host import Call, Result, out_dtype_of
from ...host.checks import MAX_TOKENS, default_out_dtype, integer
from ...host.specs import Spec
from ...host.structs import divisor_fields, head_scale_fields
from ..common import attention_results
from ..kv_cache import require_page_size, value_dim_of
from ..ragged import token_strides
from .operands import Operands, find_operands
from .table import PARAMS

_UNLIMITED = MAX_TOKENS - 1024  # a position plus this still fits in an int
_MAX_TILE_QUERIES = 128
_MIN_ROWS_USED = 0.9
_PARTIAL_TILES_PER_BLOCK = 2
_COUNTERS = 4


def prefill_results(call: Call) -> list[Result]:
    q = call.q
    q.require(q.rank >= 3, "have heads and channels")
    value_dim = value_dim_of(call.kv or q, call.page_table)
    shape = (*q.shape[:-2], q.shape[-2] - 2 * (call.kv_heads or 0), value_dim)
    dtype = out_dtype_of(call, default_out_dtype(q.dtype))
    return attention_results(shape, dtype, call.stats, as_lse=call.lse)


def plan_prefill(call: Call) -> None:
    launch_attention(call, find_operands(call), call.mask, call.block_size)


def launch_attention(
    call: Call,
    operands: Operands,
    mask: tuple[Spec, Spec] | None = None,
    block_size: tuple[int, int, int] | None = None,
) -> None:
    """All that prefill and paged attention share, once the operands are found."""
    q, queries, cache, kv_lengths = operands
    rows, heads, tokens, _ = queries.spec.shape
    heads, group_size = int(heads), cache.group_size(q)
    call.check_shapes(requests=queries.requests, heads=heads)
    build = call.choose(
        dtype=q.dtype,
        kv_dtype=cache.k.dtype,
        v_dtype=cache.v.dtype,
        out_dtype=out_dtype_of(call, default_out_dtype(q.dtype)),
        head_dim=cache.head_dim,
        value_dim=int(cache.v.shape[3]),
        block_size=block_size and math.gcd(*block_size[1:]),
    )
    if call.lse and not call.stats:
        raise UsageError("lse says in which form the statistics come, and goes with stats")
    if block_size and cache.table:
        require_page_size(int(cache.page_tokens), "with block_size, kv_cache's page size")
    out, *stats = call.results()
    out.require_aligned_rows(4 * out.itemsize)
    for spec in stats:
        spec.require_contiguous(alignment=4 if call.lse else 8)
    fields = {
        "band": _band_mask(call, causal_by_default=not mask),
        **_alibi(call, heads),
        **_custom_mask(mask, operands),
        **(_block_scales(call, block_size, operands) if block_size else _scales(call, operands)),
    }

    kernel = call.load(build)
    if not (rows and tokens and queries.requests):
        return
    tile_q = kernel.constants["tile_q"]
    pack = 1 if mask or block_size else _heads_to_pack(group_size, tile_q)
    max_partials = _PARTIAL_TILES_PER_BLOCK * call.sm_count * tile_q
    partials, counters = call.scratch(max_partials * kernel.constants["partial_bytes"], _COUNTERS)
    params = call.fill(
        PARAMS,
        q_map=call.tensor_map(queries.spec.select(0, 2, 1, 3), (tile_q // pack, pack)),
        counters=counters,
        partials=partials,
        q=queries.lengths,
        kv=kv_lengths,
        scale=cache.head_dim**-0.5 if call.scale is None else call.scale,
        out_strides=token_strides(out),
        requests=queries.requests,
        heads=heads,
        group_size=group_size,
        pack=pack,
        tile_queries=tile_q // pack,
        packs=heads // pack,
        max_partials=max_partials,
        stats_as_lse=call.lse,
        **fields,
    )
    # TMA copies a row in slabs of 128 bytes. DRAM is faster when L2 fetches two of them at once.
    in_pairs = all(int(it.shape[3]) * it.itemsize % 256 == 0 for it in (cache.k, cache.v))
    kv = cache.fill(call, build.params["tile_kv"], l2_promotion=256 if in_pairs else 128)
    call.launch(kernel, kv, params, grid=call.sm_count)


def _heads_to_pack(group_size: int, tile_rows: int) -> int:
    """Return the most heads of a group that share a tile, without leaving much of it empty."""
    divisors = (it for it in range(1, min(group_size, tile_rows) + 1) if group_size % it == 0)
    return max(it for it in divisors if tile_rows // it * it >= _MIN_ROWS_USED * tile_rows)


def _band_mask(call: Call, causal_by_default: bool) -> dict[str, Any]:
    two_sided = isinstance(call.window, tuple)
    causal = causal_by_default and not two_sided if call.causal is None else call.causal
    if call.window and not two_sided and not causal:
        raise UsageError("a window of one number needs causal=True; or pass (left, right)")
    sides = call.window if two_sided else ((call.window or 0) - 1, -1)
    left, right = (_UNLIMITED if side < 0 else min(side, _UNLIMITED) for side in sides)
    chunk = divisor_fields(call.chunk or MAX_TOKENS)
    right = 0 if causal else right
    reach = min(left + right + _MAX_TILE_QUERIES, chunk["value"])
    return {"left": left, "right": right, "chunk": chunk, "reach": reach}


def _alibi(call: Call, heads: int) -> dict[str, Any]:
    if call.alibi is not True and (call.head_offset or call.total_heads):
        raise UsageError("head_offset and total_heads go with alibi=True")
    if call.head_offset and not call.total_heads:
        raise UsageError("head_offset needs total_heads")
    total_heads = integer("total_heads", call.total_heads or heads, heads)
    integer("head_offset", call.head_offset, 0, total_heads - heads)
    slopes = call.alibi if isinstance(call.alibi, Spec) else None
    if slopes:
        slopes.require_dense("float32", heads)
    return {"slopes": slopes, "total_heads": total_heads}


def _custom_mask(mask: tuple[Spec, Spec] | None, operands: Operands) -> dict[str, Any]:
    if not mask:
        return dict.fromkeys(("mask", "mask_rows", "mask_height", "mask_width"))
    bits, rows = mask
    bits.require(bits.rank == 3, "be int32 [rows / 64, columns / 64, 128]")
    bits.vary(0, 1)
    height, width, _ = bits.shape
    bits.require_dense("int32", height, width, 128)
    rows.require_dense("int32", operands.queries.requests + 1)
    keys = _known_length(operands.kv_lengths)
    bits.require(64 * width >= keys, f"have columns for {keys} keys")
    return {"mask": bits, "mask_rows": rows, "mask_height": height, "mask_width": width}


def _scales(call: Call, operands: Operands) -> dict[str, Any]:
    fields = {}
    for name in ("q_scale", "k_scale", "v_scale"):
        scale, stride = head_scale_fields(getattr(call, name), operands.cache.kv_heads)
        fields[name] = scale | {"block_tokens": None, "head_stride": stride}
    return fields


def _block_scales(call: Call, sizes: tuple[int, ...], operands: Operands) -> dict[str, Any]:
    _, queries, cache, kv_lengths = operands
    of_keys = cache.kv_heads, _known_length(kv_lengths)
    extents = {
        "q_scale": (queries.spec.shape[1], _known_length(queries.lengths)),
        "k_scale": of_keys,
        "v_scale": of_keys,
    }
    fields = {}
    for (name, (heads, tokens)), size in zip(extents.items(), sizes, strict=True):
        scale = getattr(call, name)
        if not isinstance(scale, Spec):
            raise UsageError("block_size needs tensors for all of q_scale, k_scale and v_scale")
        scale.vary(2)
        scale.require(
            scale.rank == 3 and scale.shape[2] > 0 and scale.shape[2] * size >= tokens,
            f"be [requests, heads, blocks] with a scale for each {size} tokens",
        )
        blocks = scale.shape[2]
        scale.require_dense("float32", queries.requests, heads, blocks)
        fields[name] = {"on_device": scale, "on_host": None, "block_tokens": size}
        fields[name]["head_stride"] = blocks
    return fields


def _known_length(lengths: dict[str, Any]) -> int:
    """Return each request's tokens; 0 where only the GPU knows."""
    return 0 if lengths["cu_seqlens"] or lengths["lens"] else lengths["max_tokens"]

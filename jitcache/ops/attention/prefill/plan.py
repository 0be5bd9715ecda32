"""The checks and the launch of prefill attention."""

import math
from typing import Any

from ....errors import UsageError
from ...host import Call, Result, out_dtype_of
from ...host.checks import MAX_TOKENS, default_out_dtype, integer
from ...host.specs import Spec
from ...host.structs import scale_fields
from ...host.symbols import minimum
from ..common import attention_results
from ..ragged import token_strides
from .operands import Operands, find_operands
from .table import PARAMS


def prefill_results(call: Call) -> list[Result]:
    q = call.q
    v = call.kv[-1] if isinstance(call.kv, tuple) else call.kv or q
    q.require(q.rank >= 3 and v.rank >= 3, "have heads and channels, as K and V must")
    shape = (*q.shape[:-2], q.shape[-2] - 2 * (call.kv_heads or 0), v.shape[-1])
    return attention_results(shape, out_dtype_of(call, default_out_dtype(q.dtype)), call.stats)


def plan_prefill(call: Call) -> None:
    operands = q, queries, cache, kv_lengths = find_operands(call)
    rows, heads, tokens, _ = queries.spec.shape
    group_size = cache.group_size(q)
    call.check_shapes(requests=queries.requests, heads=heads)
    build = call.choose(
        dtype=q.dtype,
        kv_dtype=cache.k.dtype,
        v_dtype=cache.v.dtype,
        out_dtype=out_dtype_of(call, default_out_dtype(q.dtype)),
        head_dim=cache.head_dim,
        value_dim=int(cache.v.shape[3]),
        block_size=call.block_size and math.gcd(*call.block_size[1:]),
    )
    out, *stats = call.results()
    out.require_aligned_rows(4 * out.itemsize)
    for spec in stats:
        spec.require_contiguous(alignment=8)
    fields = {
        "band": _band_mask(call),
        **_alibi(call, int(heads)),
        **_custom_mask(call, operands),
        **_input_scales(call, operands),
    }

    kernel = call.load(build)
    if not (rows and tokens and queries.requests):
        return
    tile_q = kernel.constants["tile_q"]
    params = call.fill(
        PARAMS,
        q_map=call.tensor_map(queries.spec, tile_q),
        counters=call.scratch(0, 2)[1],
        q=queries.lengths,
        kv=kv_lengths,
        scale=cache.head_dim**-0.5 if call.scale is None else call.scale,
        out_strides=token_strides(out),
        requests=queries.requests,
        heads=heads,
        group_size=group_size,
        **fields,
    )
    max_work_tiles = (tokens * rows // tile_q + queries.requests) * heads
    blocks = minimum(max_work_tiles, call.sm_count)
    call.launch(kernel, cache.fill(call, build.params["tile_kv"]), params, grid=blocks)


def _band_mask(call: Call) -> dict[str, int]:
    causal = not call.mask if call.causal is None else call.causal
    if not causal and (call.window or call.chunk):
        raise UsageError("window and chunk need causal=True")
    if call.chunk and call.chunk.bit_count() != 1:
        raise UsageError(f"chunk must be a power of two, not {call.chunk}")
    return {"causal": causal, "window": call.window or MAX_TOKENS, "chunk_mask": -(call.chunk or 0)}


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


def _custom_mask(call: Call, operands: Operands) -> dict[str, Any]:
    if not call.mask:
        return dict.fromkeys(("mask", "mask_rows", "mask_height", "mask_width"))
    bits, rows = call.mask
    bits.require(bits.rank == 3, "be int32 [rows / 64, columns / 64, 128]")
    bits.vary(0, 1)
    height, width, _ = bits.shape
    bits.require_dense("int32", height, width, 128)
    rows.require_dense("int32", operands.queries.requests + 1)
    keys = _known_length(operands.kv_lengths)
    bits.require(64 * width >= keys, f"have columns for {keys} keys")
    return {"mask": bits, "mask_rows": rows, "mask_height": height, "mask_width": width}


def _input_scales(call: Call, operands: Operands) -> dict[str, Any]:
    _, queries, cache, kv_lengths = operands
    of_keys = cache.kv_heads, _known_length(kv_lengths)
    extents = {
        "q_scale": (queries.spec.shape[1], _known_length(queries.lengths)),
        "k_scale": of_keys,
        "v_scale": of_keys,
    }
    fields = {}
    for (name, (heads, tokens)), size in zip(
        extents.items(), call.block_size or (0, 0, 0), strict=True
    ):
        scale = getattr(call, name)
        if not size:
            fields[name] = scale_fields(scale) | {"block_tokens": None, "blocks": None}
            continue
        if not isinstance(scale, Spec):
            raise UsageError("block_size needs tensors for all of q_scale, k_scale and v_scale")
        scale.vary(2)
        scale.require(
            scale.rank == 3 and scale.shape[2] > 0 and scale.shape[2] * size >= tokens,
            f"be [requests, heads, blocks] with a scale for each {size} tokens",
        )
        blocks = scale.shape[2]
        scale.require_dense("float32", queries.requests, heads, blocks)
        fields[name] = {"on_device": scale, "on_host": None, "block_tokens": size, "blocks": blocks}
    return fields


def _known_length(lengths: dict[str, Any]) -> int:
    """Return each request's tokens; 0 where only the GPU knows."""
    return 0 if lengths["cu_seqlens"] or lengths["lens"] else lengths["max_tokens"]

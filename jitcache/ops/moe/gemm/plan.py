"""The checks and the launch of the grouped GEMM."""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ....errors import UsageError
from ...host import Call, Result, out_dtype_of
from ...host.checks import default_out_dtype, integer
from ...host.specs import Spec
from ...host.symbols import Action, now
from ..formats import format_of
from ..formats.plain import values_of
from ..scales import expert_scale_fields
from .table import MAX_EXPERTS, PARAMS

_MAX_ROWS = 2**25
_PART_ROWS = 128  # of W, in one copy
_OUT_TILE_ROWS = 16


def gemm_results(call: Call) -> list[Result]:
    x, w, weights = values_of(call.x), values_of(call.w), format_of(call.w)
    weights.check_tokens(call.x)
    x.require(x.rank == 2, "be [tokens, K]")
    w.require(w.rank == 3, "be [experts, F, K]")
    if call.route_map:
        call.route_map.require(call.route_map.rank == 1, "be int32 [rows]")
    rows, features = (call.route_map or x).shape[0], w.shape[1] // (2 if call.gate else 1)
    dtype = out_dtype_of(call, default_out_dtype(x.dtype))
    shape = (features, rows) if call.transpose_out else (rows, features)
    return [Result("out", shape, dtype), *weights.result_scales(rows, features, dtype)]


def plan_gemm(call: Call) -> None:
    if (call.offsets is None) == (call.counts is None):
        raise UsageError("pass either offsets or counts")
    x, w, weights = values_of(call.x), values_of(call.w), format_of(call.w)
    for of_rows in filter(None, (x, call.route_map)):
        of_rows.vary(0)
    out, *out_scales = call.results()
    if call.transpose_out:
        out = out.select(1, 0)
    rows, features = out.shape
    _check_operands(call, x, w, rows)
    for scales in out_scales:
        scales.require_dense_rows()
    experts = int(w.shape[0])
    build = call.choose(
        dtype=weights.multiplied_dtype(call.x),
        format=weights.name,
        out_dtype=out.dtype,
        orientation=call.orientation,
        # Only the GPU knows. An expert is taken to have half a tile of padding.
        mean_tokens=rows / experts - (call.token_tile - 1) / 2,
    )
    fields = {
        **_sizes(call, experts, rows),
        **{
            name: expert_scale_fields(getattr(call, name), experts)
            for name in ("scale", "gate_scale")
        },
        "up_row": features if call.gate == "first" else 0,
        "gate_row": features if call.gate == "second" else 0,
    }

    kernel = call.load(build)
    if not (rows and features):
        return
    x = weights.prepare_tokens(call, call.x)
    by_tma = "TokensOnN" not in build.params["features"] and _suits_tma(out)
    params = call.fill(
        PARAMS,
        x_map=None if call.route_map else call.tensor_map(x, build.params["tokens"], 128),
        w_map=call.tensor_map(_as_bytes(w), _PART_ROWS, 128, weights.l2_promotion),
        out_map=call.tensor_map(out, _OUT_TILE_ROWS, 128) if by_tma else None,
        x=x,
        x_stride=x.byte_strides[0],
        x_rows=x.shape[0],
        k=x.shape[1],
        out_row_stride=out.strides[0],
        out_feature_stride=out.strides[1],
        out_scales=out_scales[0] if out_scales else None,
        out_scales_stride=out_scales[0].strides[0] if out_scales else None,
        experts=experts,
        rows=rows,
        features=features,
        stores_by_tma=by_tma,
        **fields,
        **weights.fields(call, call.x, call.w),
    )
    pair = kernel.constants["pair"]
    call.launch(
        kernel, params, grid=call.sm_count // pair * pair, cluster=pair if pair > 1 else None
    )


def _check_operands(call: Call, x: Spec, w: Spec, rows: int) -> None:
    weights = format_of(call.w)
    w.require(1 <= w.shape[0] <= MAX_EXPERTS, f"be [experts, F, K] with 1 to {MAX_EXPERTS} experts")
    w.require(w.strides[2] == 1, "have K contiguous: it is [experts, F, K], as nn.Linear has it")
    weights.check(call.x, call.w)
    x.require_aligned_rows()
    w.require_aligned_rows()
    if call.gate:
        multiple = weights.gated_multiple
        w.require(
            w.shape[1] % multiple == 0, f"have an F that is a multiple of {multiple}, to be gated"
        )
    if call.route_map:
        call.route_map.require_dense("int32", rows)
    (call.route_map or x).require(rows <= _MAX_ROWS, f"have at most {_MAX_ROWS:,} rows")


def _sizes(call: Call, experts: int, rows: int) -> dict[str, Any]:
    cumulative = call.counts is None
    sizes = call.offsets if cumulative else call.counts
    if isinstance(sizes, Spec):
        sizes.require_dense("int32", experts)
        return {"cumulative": cumulative, "sizes": sizes, "host_sizes": None}
    checked = (cumulative, experts, call.token_tile)
    _pack_host_sizes(now(sizes), now(rows), *checked)  # so that this is checked with no GPU too
    packed = Action(_pack_host_sizes, sizes, rows, *checked)
    return {"cumulative": cumulative, "sizes": None, "host_sizes": packed}


def _pack_host_sizes(sizes: Any, rows: int, cumulative: bool, experts: int, tile: int) -> bytes:
    """Runs for each call, so it leaves the loops to Python's built-ins where it can."""
    name = "offsets" if cumulative else "counts"
    if type(sizes) is not list and hasattr(sizes, "tolist"):
        sizes = sizes.tolist()
    if not (type(sizes) is list or isinstance(sizes, Sequence)) or len(sizes) != experts:
        raise UsageError(f"{name} must have a number for each of {experts} experts")
    if set(map(type, sizes)) != {int} or min(sizes) < 0:
        sizes = [integer(f"each of {name}", size, 0) for size in sizes]
    if cumulative and sorted(sizes) != list(sizes):
        raise UsageError("offsets must not decrease")
    needed = sizes[-1] if cumulative else sum(sizes)
    if tile > 1:
        steps = (stop - start for start, stop in itertools.pairwise([0, *sizes]))
        needed = 0
        for count in filter(None, steps if cumulative else sizes):
            needed += -needed % tile + count
    if needed > rows:
        raise UsageError(f"{name} needs {needed} rows, and there are {rows}")
    return struct.pack(f"<{experts}i", *sizes)


def _suits_tma(out: Spec) -> bool:
    row_bytes = out.shape[1] * out.itemsize, out.byte_strides[0]
    whole = out.strides[1] == 1 and all(size % 16 == 0 for size in row_bytes)
    return bool(whole) and out.is_aligned(16)


def _as_bytes(spec: Spec) -> Spec:
    shape = (*spec.shape[:-1], spec.shape[-1] * spec.itemsize)
    return replace(spec, shape=shape, strides=(*spec.byte_strides[:-1], 1), dtype="uint8")

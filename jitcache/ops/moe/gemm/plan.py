"""The checks and the launch of the grouped GEMM."""

import itertools
import struct
from collections.abc import Sequence
from typing import Any

from ....errors import UsageError
from ...host import Call, Result, out_dtype_of
from ...host.checks import default_out_dtype, integer
from ...host.specs import Spec
from ...host.symbols import Action, now
from ..formats import format_of
from ..formats.block_fp8 import BlockFp8
from ..formats.plain import values_of
from ..scales import expert_scale_fields
from .projection import MAX_SPLIT_TOKENS, Projection, partial_sum_bytes

_MAX_ROWS = 2**25


def gemm_results(call: Call) -> list[Result]:
    x, w, weights = values_of(call.x), values_of(call.w), format_of(call.w)
    weights.check_token_type(call.x)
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
    dtype = weights.multiplied_dtype(call.x)
    projection = Projection(call.w, dtype, call.gate)
    _check_tokens(call, x, projection.k, rows)
    for scales in out_scales:
        scales.require_dense_rows()
    experts = int(w.shape[0])
    sizes = {"rows": rows, "experts": experts, "features": features, "k": projection.k}
    build = call.choose(
        tune_for=sizes | {"token_tile": call.token_tile} if call.autotune and rows else None,
        dtype=dtype,
        format=weights.name,
        out_dtype=out.dtype,
        orientation=call.orientation,
        # Only the GPU knows. An expert is taken to have half a tile of padding.
        mean_tokens=rows / experts - (call.token_tile - 1) / 2,
    )
    fields = _sizes(call, experts, rows) | {
        "scale": expert_scale_fields(call.scale, experts),
        "gate_scale": expert_scale_fields(call.gate_scale, experts),
        "x_global": expert_scale_fields(weights.token_scale(call.x), experts),
    }
    if call.orientation not in (None, "auto"):  # both then give the same bits
        fields["max_splits"] = 1

    call.load(build)
    if rows and features:
        tokens = weights.prepare_tokens(call, call.x)
        scratch = call.scratch(partial_sum_bytes(call, MAX_SPLIT_TOKENS), call.sm_count)
        fields["partial_sums"], fields["counters"] = scratch
        result = BlockFp8._make((out, *out_scales)) if out_scales else out
        projection.launch(
            call, build, tokens, result, call.route_map, token_tile=call.token_tile, **fields
        )


def _check_tokens(call: Call, x: Spec, k: int, rows: int) -> None:
    own_k = format_of(call.w).check_tokens(call.x)
    x.require(own_k == k and k > 0, f"have w's K of {k}, which must not be 0")
    x.require(k * x.itemsize % 16 == 0, "have rows that are a multiple of 16 bytes")
    x.require_aligned_rows()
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

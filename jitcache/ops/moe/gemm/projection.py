"""Projection: experts' weights, checked, and the launch that multiplies by them."""

from dataclasses import replace
from typing import Any

from ...host import Build, Call
from ...host.specs import Spec
from ...host.symbols import ceil_div
from ..formats import format_of
from ..formats.plain import PART_ROWS, values_of
from ..halves import Halves
from ..scales import expert_scale_fields
from .config import has_tokens_on_n
from .table import ACTIVATIONS, MAX_EXPERTS, PARAMS

OUT_TILE_ROWS = 16  # that a warp stores through TMA

_MAX_SPLITS = 8
_MIN_SPLIT_STEPS = 4  # a shorter share of K saves less than joining the sums costs
MAX_SPLIT_TOKENS = 64


def partial_sum_bytes(call: Call, tokens: int) -> int:
    """Return the room that split-K needs for tiles of this many tokens, beside its counters."""
    return call.sm_count * 2 * PART_ROWS * tokens * 4 if tokens <= MAX_SPLIT_TOKENS else 0


class Projection:
    """`w` is an operand whose values have 3 dimensions, and `dtype` what is multiplied."""

    def __init__(self, w: Any, dtype: str, gate: str | None) -> None:
        self._w, self._values, self._format = w, values_of(w), format_of(w)
        values = self._values
        self.experts, rows, _ = values.shape
        self.halves = Halves(gate, rows)
        values.require(
            1 <= self.experts <= MAX_EXPERTS, f"be [experts, F, K] with 1 to {MAX_EXPERTS} experts"
        )
        values.require(
            values.strides[2] == 1, "have K contiguous: it is [experts, F, K], as nn.Linear has it"
        )
        self.k = self._format.check_weights(w, dtype, self.halves)
        values.require(not gate or rows % 2 == 0, "have an F that is a multiple of 2, to be gated")
        self._row_bytes = values.shape[2] * values.itemsize
        values.require(self._row_bytes % 16 == 0, "have rows that are a multiple of 16 bytes")
        values.require_aligned_rows()

    def tiles_across(self, call: Call, build: Build) -> int:
        return ceil_div(self.halves.features, call.load(build).constants["tile_features"])

    def launch(
        self, call: Call, build: Build, x: Any, out: Any, route_map: Spec | None, **fields: Any
    ) -> None:
        """`x` and `out` are Specs, or BlockFp8s of them. `fields` are further ones of `Params`."""
        kernel, one = call.load(build), expert_scale_fields(1.0, self.experts)
        tokens, result = values_of(x), values_of(out)
        by_tma = not has_tokens_on_n(build) and _suits_tma(result)
        w_view = self.halves.view(_as_bytes(self._values))
        steps = ceil_div(int(self._row_bytes), 128)
        own = {
            "x_map": None if route_map else call.tensor_map(tokens, build.params["tokens"], 128),
            "w_map": call.tensor_map(w_view, PART_ROWS, 128, self._format.l2_promotion),
            "out_map": call.tensor_map(result, OUT_TILE_ROWS, 128) if by_tma else None,
            "x": tokens,
            "x_stride": tokens.byte_strides[0],
            "x_rows": tokens.shape[0],
            "k": tokens.shape[1],
            "route_map": route_map,
            "out": result,
            "out_row_stride": result.strides[0],
            "out_feature_stride": result.strides[1],
            "rows": result.shape[0],
            "stores_by_tma": by_tma,
            "experts": self.experts,
            "activation": ACTIVATIONS.index("silu" if self.halves.gate else "identity"),
            "tiles_across": self.tiles_across(call, build),
            "max_splits": min(max(steps // _MIN_SPLIT_STEPS, 1), _MAX_SPLITS),
            **dict.fromkeys(("scale", "gate_scale", "x_global"), one),
            **_scale_fields("x", x),
            **_scale_fields("out", out),
            **self.halves.fields(),
            **self._format.fields(call, self._w, self.halves),
        }
        params = call.fill(PARAMS, **dict.fromkeys(PARAMS.fields) | own | fields)
        pair = kernel.constants["pair"]
        call.launch(
            kernel, params, grid=call.sm_count // pair * pair, cluster=pair if pair > 1 else None
        )


def _scale_fields(name: str, operand: Any) -> dict[str, Any]:
    if isinstance(operand, Spec):
        return {}
    return {f"{name}_scales": operand.scales, f"{name}_scales_stride": operand.scales.strides[0]}


def _suits_tma(out: Spec) -> bool:
    row_bytes = out.shape[1] * out.itemsize, out.byte_strides[0]
    whole = out.strides[1] == 1 and all(size % 16 == 0 for size in row_bytes)
    return bool(whole) and out.is_aligned(16)


def _as_bytes(spec: Spec) -> Spec:
    shape = (*spec.shape[:-1], spec.shape[-1] * spec.itemsize)
    return replace(spec, shape=shape, strides=(*spec.byte_strides[:-1], 1), dtype="uint8")

"""The checks of a layer's arguments."""

from typing import NamedTuple

from ....errors import UsageError
from ...host import Call, Problem
from ..formats import format_of
from ..formats.plain import PlainFormat, values_of
from ..gemm.projection import Projection

_MAX_TOP_K = 32  # the lanes of a warp


class Layer(NamedTuple):
    """What the checks find out."""

    problem: Problem
    format: PlainFormat
    up: Projection
    down: Projection
    top_k: int
    all_experts: int  # that the router chooses from


def check_layer(call: Call) -> Layer:
    x, weights, activation = call.x, format_of(call.w_up), call.activation or "silu"
    x.require(x.rank == 2, "be [tokens, H]")
    x.vary(0)
    problem = {"dtype": x.dtype, "format": weights.name, "activation": activation}
    call.choose(**problem)  # refuses a dtype or a GPU
    up, down = _check_weights(call, weights, activation)
    x.require_aligned_rows()
    return Layer(problem, weights, up, down, _check_routing(call), _count_experts(call, up.experts))


def _check_weights(
    call: Call, weights: PlainFormat, activation: str
) -> tuple[Projection, Projection]:
    if (other := format_of(call.w_down)) is not weights:
        raise UsageError(
            f"w_up and w_down must have one format, not {weights.name} and {other.name}"
        )
    x, w_up, w_down = call.x, values_of(call.w_up), values_of(call.w_down)
    for values in (w_up, w_down):
        values.require(values.rank == 3 and 0 not in values.shape, "be [experts, F, K]")
    multiplied, _ = weights.model_dtypes(x.dtype)
    up = Projection(call.w_up, multiplied, _gate(activation, call.gate))
    down = Projection(call.w_down, multiplied, None)
    hidden, inner = up.k, up.halves.features
    x.require(x.shape[1] == hidden, f"have w_up's K of {hidden}")
    w_down.require(
        (*w_down.shape[:2], down.k) == (up.experts, hidden, inner),
        f"have {up.experts} experts, an F of {hidden} and a K of {inner}, to go with w_up and "
        f"{activation}",
    )
    for bias, values in ((call.up_bias, w_up), (call.down_bias, w_down)):
        if bias:
            bias.require_dense(x.dtype, *values.shape[:2])
    return up, down


def _gate(activation: str, gate: str | None) -> str | None:
    if activation != "relu2":
        return gate or ("alternating" if activation == "gpt_oss" else "first")
    if gate:
        raise UsageError("relu2 has no gate, so gate must be None")
    return None


def _check_routing(call: Call) -> int:
    """Return top_k."""
    experts, weights = call.experts, call.weights
    experts.require(
        experts.dtype in ("int32", "int64")
        and experts.rank == 2
        and 1 <= experts.shape[1] <= _MAX_TOP_K,
        f"be int32 or int64 [tokens, top_k], with a top_k of 1 to {_MAX_TOP_K}",
    )
    weights.require(weights.dtype in ("float32", call.x.dtype), "be float32, or have x's dtype")
    top_k = int(experts.shape[1])
    for spec in (experts, weights):
        spec.require_dense(spec.dtype, call.x.shape[0], top_k)
    return top_k


def _count_experts(call: Call, local_experts: int) -> int:
    if not (expert_map := call.expert_map):
        return local_experts
    expert_map.require(
        expert_map.dtype == "int32" and expert_map.rank == 1 and expert_map.shape[0] > 0,
        "be int32, with an entry for each of the router's experts",
    )
    expert_map.require_contiguous()
    return int(expert_map.shape[0])

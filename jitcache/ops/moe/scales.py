"""A factor for all experts or one for each, as kernels_src/moe/gemm/params.cuh reads it."""

from typing import Any

from ...runtime.layout import Layout
from ..host.specs import Spec
from ..host.structs import SCALE, scale_fields
from .halves import Halves

EXPERT_SCALE = Layout("jc::gemm::ExpertScale", SCALE, stride="int64")


def expert_scale_fields(scale: Spec | float, experts: int) -> dict[str, Any]:
    if not isinstance(scale, Spec) or all(size == 1 for size in scale.shape):
        return scale_fields(scale) | {"stride": 0}
    scale.require(
        scale.dtype == "float32" and scale.has_shape((experts,)),
        f"be a number, or 1 or {experts} float32",
    )
    return {"on_device": scale, "on_host": None, "stride": scale.strides[0]}


def half_scale_fields(scale: Spec | float, experts: int, halves: Halves) -> list[dict[str, Any]]:
    """Return one for each half of W. A gated W's may differ."""
    if not (isinstance(scale, Spec) and halves.gate and scale.has_shape((experts, 2))):
        return [expert_scale_fields(scale, experts)] * 2
    scale.require(
        halves.gate != "alternating", "be one for each expert, where the halves alternate"
    )
    return [expert_scale_fields(scale.advance(1, half).select(0), experts) for half in (0, 1)]

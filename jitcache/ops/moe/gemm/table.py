"""The kind of the grouped GEMM's sizes, and the struct that brings them to its kernel."""

from typing import Any

from ....runtime.layout import Layout, Repeated
from ...host.kinds import Kind
from ...host.structs import DIVISOR, TENSOR_MAP
from ..scales import EXPERT_SCALE

MAX_EXPERTS = 512
ACTIVATIONS = ("identity", "relu2", "silu", "gelu_tanh", "gpt_oss")  # as the kernel numbers them


class Sizes(Kind):
    """A number for each expert, on the GPU or on the host."""

    schema, host_data = "SymInt[]|Tensor", True

    def check(self, name: str, value: Any) -> Any:
        return value


PARAMS = Layout(
    "jc::gemm::Params",
    **dict.fromkeys(("x_map", "w_map", "w_scale_map", "w_zero_map", "out_map"), TENSOR_MAP),
    **dict.fromkeys(("x", "out", "sizes", "route_map"), "pointer"),
    **dict.fromkeys(("bands", "row_tiles", "stored_warps", "awaited_warps"), "pointer"),
    **dict.fromkeys(("x_scales", "w_scales", "out_scales"), "pointer"),
    **dict.fromkeys(("row_weights", "bias", "partial_sums", "counters"), "pointer"),
    **dict.fromkeys(("scale", "gate_scale", "x_global"), EXPERT_SCALE),
    w_global=Repeated(EXPERT_SCALE, 2),
    **dict.fromkeys(("x_stride", "out_row_stride", "out_feature_stride"), "int64"),
    **dict.fromkeys(("x_scales_stride", "out_scales_stride"), "int64"),
    **dict.fromkeys(("w_scales_expert_stride", "w_scales_row_stride"), "int64"),
    token_tile=DIVISOR,
    tiles_across=DIVISOR,
    **dict.fromkeys(("experts", "cumulative", "rows", "x_rows", "features", "k"), "int32"),
    **dict.fromkeys(("w_rows", "gate_half", "half_step", "feature_step", "group_shift"), "int32"),
    **dict.fromkeys(("activation", "bias_is_f16", "max_splits", "stores_by_tma"), "int32"),
    **dict.fromkeys(
        ("owns_padding", "arranges_output", "max_row_tiles", "warps_of_row_tile"), "int32"
    ),
    host_sizes=Repeated("int32", MAX_EXPERTS),
)

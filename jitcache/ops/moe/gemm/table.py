"""The kinds of the grouped GEMM's own arguments, and the struct that brings them to its kernel."""

from typing import Any

from ....errors import UsageError
from ....runtime.layout import Layout, Repeated
from ...host.kinds import Kind
from ...host.structs import TENSOR_MAP
from ..formats import FORMATS
from ..scales import EXPERT_SCALE

MAX_EXPERTS = 512

_CONTAINERS = tuple(it.container for it in FORMATS.values() if it.container)


class Operand(Kind):
    """A tensor, or a format's tuple. The format checks the members after the values."""

    schema, numbers_vary = "Tensor[]", True
    parts = ("{}", "{}'s scales", "{}'s global_scale")

    def check(self, name: str, value: Any) -> Any:
        super().check(name, value[0] if isinstance(value, _CONTAINERS) else value)
        return value

    def to_schema(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)) and not isinstance(value, _CONTAINERS):
            raise UsageError("x and w must each be a torch tensor or a format's own tuple")
        return value

    def from_schema(self, value: Any) -> Any:
        """A schema has only lists of tensors, so there a format is told by its list's length."""
        for container in _CONTAINERS:
            if len(container._fields) == len(value):
                return container(*value)
        return value[0] if len(value) == 1 else tuple(value)


class Sizes(Kind):
    """A number for each expert, on the GPU or on the host."""

    schema, host_data = "SymInt[]|Tensor", True

    def check(self, name: str, value: Any) -> Any:
        return value


PARAMS = Layout(
    "jc::gemm::Params",
    **dict.fromkeys(("x_map", "w_map", "w_scale_map", "out_map"), TENSOR_MAP),
    **dict.fromkeys(("x", "out", "sizes", "route_map"), "pointer"),
    **dict.fromkeys(("x_scales", "w_scales", "out_scales"), "pointer"),
    **dict.fromkeys(("scale", "gate_scale", "x_global", "w_global"), EXPERT_SCALE),
    **dict.fromkeys(("x_stride", "out_row_stride", "out_feature_stride"), "int64"),
    **dict.fromkeys(("x_scales_stride", "out_scales_stride"), "int64"),
    **dict.fromkeys(("experts", "cumulative", "token_tile", "rows", "x_rows"), "int32"),
    **dict.fromkeys(("features", "k", "up_row", "gate_row", "w_scale_rows"), "int32"),
    stores_by_tma="int32",
    host_sizes=Repeated("int32", MAX_EXPERTS),
)

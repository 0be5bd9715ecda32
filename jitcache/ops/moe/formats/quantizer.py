"""What the quantisers of kernels_src/moe/formats/quantize.cu share."""

from collections.abc import Callable

from ....runtime.layout import Layout
from ...host import Call, ModelShard, Problem, ShippedKernel
from ...host.checks import DTYPES_16BIT, dtype_among
from ...host.shipped import AMPERE_OR_LATER
from ...host.specs import Spec
from ...host.structs import Filled
from ..scales import EXPERT_SCALE, expert_scale_fields

_STRIDES = Layout(expert="int64", row="int64")
PARAMS = Layout(
    "jc::gemm::QuantizeParams",
    **dict.fromkeys(("wide", "values", "scales"), "pointer"),
    **{"global": EXPERT_SCALE},
    **dict.fromkeys(("wide_strides", "value_strides", "scale_strides"), _STRIDES),
    scale_column_stride="int64",
    **dict.fromkeys(("experts", "rows", "k"), "int32"),
)


def quantizer_kernel(entry: str) -> ShippedKernel:
    constants = {"block": "jc::gemm::quantize_threads"}
    return ShippedKernel("moe/formats/quantize.cu", entry, AMPERE_OR_LATER, constants=constants)


def input_dtype(problem: Problem) -> str:
    return dtype_among("x's dtype", problem["dtype"], *DTYPES_16BIT)


def rows_for(*formats: str) -> Callable[[ModelShard], list[Problem]]:
    return lambda model: [{"dtype": model.dtype}] if model.expert_format in formats else []


def require_matrix(x: Spec, multiple: int) -> None:
    x.require(
        x.rank in (2, 3) and x.shape[-1] % multiple == 0,
        f"be [rows, K] or [experts, F, K], with K a multiple of {multiple}",
    )


def fill_params(call: Call, values: Spec, scales: Spec, global_scale: Spec | float) -> Filled:
    """`scales` has the order of the other two: experts if any, rows, columns."""
    x = call.x
    x.require_aligned_rows()
    values.require_aligned_rows()
    experts, rows, k = (1, *x.shape)[-3:]
    wide, narrow, of_scales = ((0, *spec.byte_strides)[-3:] for spec in (x, values, scales))
    return call.fill(
        PARAMS,
        wide=x,
        values=values,
        scales=scales,
        **{"global": expert_scale_fields(global_scale, experts)},
        wide_strides=_STRIDES.name_in_order(wide[:2]),
        value_strides=_STRIDES.name_in_order(narrow[:2]),
        scale_strides=_STRIDES.name_in_order(of_scales[:2]),
        scale_column_stride=of_scales[2],
        experts=experts,
        rows=rows,
        k=k,
    )

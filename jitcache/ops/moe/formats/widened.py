"""What the 4-bit formats share: see kernels_src/moe/formats/widened.cuh."""

from typing import Any

from ....errors import UsageError
from ....runtime.layout import Layout
from ...host import Build, Call, Result, ShippedKernel
from ...host.checks import DTYPES_16BIT
from ...host.kinds import Tensor, require_tensor
from ...host.shipped import HOPPER
from ...host.specs import Spec
from ...host.symbols import ceil_div
from ..halves import Halves
from .plain import PART_ROWS, PlainFormat

TILE_K = 256
ARRANGED_CHANNELS = 32  # by one thread

ARRANGE = ShippedKernel(
    "moe/formats/arrange.cu",
    "jc::gemm::arrange<{dtype}, {from_nvfp4}>",
    HOPPER,
    name="arrange_tokens",
    constants={"block": "jc::gemm::arrange_threads"},
)

ARRANGE_PARAMS = Layout(
    "jc::gemm::ArrangeParams",
    **dict.fromkeys(("x", "scales", "out"), "pointer"),
    x_stride="int64",
    scales_stride="int64",
    rows="int32",
    k="int32",
)


class WidenedFormat(PlainFormat):
    """The tokens are 16-bit floats."""

    dtypes: tuple[str, ...] = DTYPES_16BIT
    token_form = "arranged"
    widens_weights = True
    l2_promotion = 128

    def companions(self, dtype: str) -> list[Build]:
        return [Build(ARRANGE, {"dtype": dtype, "from_nvfp4": False})]

    def check_token_type(self, x: Any) -> None:
        if isinstance(x, tuple):
            own = self.container.__name__
            raise UsageError(f"{own} weights take 16-bit tokens, not {type(x).__name__}")

    def prepare_tokens(self, call: Call, x: Any) -> Spec:
        return arrange(call, x, x.dtype)


def arranged_width(k: int) -> int:
    return ceil_div(k, 64) * 64


def arrange_fields(x: Spec, out: Spec | None, scales: Spec | None = None) -> dict[str, Any]:
    """With `scales`, x has NVFP4's values."""
    return {
        "x": x,
        "scales": scales,
        "out": out,
        "x_stride": x.byte_strides[0],
        "scales_stride": scales and scales.strides[0],
        "rows": x.shape[0],
        "k": x.shape[1] * (2 if scales else 1),
    }


def arrange(call: Call, x: Spec, dtype: str, scales: Spec | None = None) -> Spec:
    """A launch writes the tokens in 16 bits, and in the order that the weights are widened in."""
    rows, width = x.shape[0], arranged_width(x.shape[1] * (2 if scales else 1))
    arranged = call.allocate(Result("x", (rows, width), dtype))
    kernel = call.load(Build(ARRANGE, {"dtype": dtype, "from_nvfp4": bool(scales)}))
    params = call.fill(ARRANGE_PARAMS, **arrange_fields(x, arranged, scales))
    block_channels = ARRANGED_CHANNELS * kernel.constants["block"]
    call.launch(kernel, params, grid=ceil_div(rows * width, block_channels))
    return arranged


# A group table is `[experts, F, groups]`, such as MXFP4's scales. In memory F runs fastest.


def as_group_table(table: Tensor) -> Tensor:
    return table.mT.contiguous().mT


def check_group_table(w: Any, member: str, dtype: str, groups: int, halves: Halves) -> None:
    values = w.values
    table = require_tensor(f"{values.name}'s {member}", getattr(w, member))
    table.require_shape(dtype, *values.shape[:2], groups)
    rows = 16 * halves.count
    values.require(halves.rows % rows == 0, f"have an F that is a multiple of {rows}")
    table.require(
        table.strides[1] == 1, f"have F contiguous, as {type(w).__name__}.from_checkpoint leaves it"
    )
    table.select(0, 2, 1).require_aligned_rows()


def group_table_map(call: Call, table: Spec, group: int) -> Any:
    """Its box is a GroupTable's, for groups of this many channels."""
    box = (TILE_K // group, PART_ROWS * table.itemsize + 16)
    return call.tensor_map(table.select(0, 2, 1), *box, l2_promotion=0)

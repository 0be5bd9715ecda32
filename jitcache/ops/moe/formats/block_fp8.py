"""DeepSeek's FP8: e4m3 with a float32 scale for each 1 x 128 of X, and for each 128 x 128 of W."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ....errors import UsageError
from ...host import Build, Call, Operator, Problem, Result
from ...host.checks import E4M3
from ...host.kinds import Outs, Tensor, require_tensor
from ...host.specs import Spec
from ...host.symbols import ceil_div
from ..halves import Halves
from . import quantizer
from .plain import PlainFormat

BLOCK = 128

QUANTIZE = quantizer.quantizer_kernel("jc::gemm::quantize_fp8<{dtype}, {block_rows}>")


class BlockFp8(NamedTuple):
    """DeepSeek's FP8: each value stands for itself times its block's scale."""

    values: Tensor  # float8_e4m3fn: tokens [rows, K], or weights [experts, F, K]
    scales: Tensor  # float32: [K / 128, rows], or [experts, F / 128, K / 128]


class ScaledTokensFormat(PlainFormat):
    """What the FP8 formats share: their tokens are BlockFp8."""

    dtypes = (E4M3,)
    token_form = "quantized"

    def model_dtypes(self, dtype: str) -> tuple[str, list[str]]:
        return E4M3, [E4M3]

    def check_weights(self, w: Any, dtype: str, halves: Halves) -> int:
        w.values.require(w.values.dtype == E4M3, f"be {E4M3}")
        return super().check_weights(w, dtype, halves)

    def check_token_type(self, x: Any) -> None:
        if not isinstance(x, BlockFp8):
            raise UsageError("x and w must both be BlockFp8, or x BlockFp8 and w ChannelFp8")

    def check_tokens(self, x: Any) -> int:
        _check_scales(x)
        return super().check_tokens(x)

    def result_scales(self, rows: int, features: int, dtype: str) -> list[Result]:
        scales = Result("out's scales", _scales_shape((rows, features)), "float32")
        return [scales] if dtype == E4M3 else []


class BlockFp8Format(ScaledTokensFormat):
    name = "block_fp8"
    container = BlockFp8
    features = ("BlockScales",)

    def has_members(self, dtypes: Sequence[str], ranks: Sequence[int]) -> bool:
        return len(dtypes) == 2

    def check_weights(self, w: Any, dtype: str, halves: Halves) -> int:
        k = super().check_weights(w, dtype, halves)
        _check_scales(w)
        if halves.gate == "alternating":
            raise UsageError("BlockFp8 weights need the gate's rows first or second")
        w.values.require(
            not halves.gate or halves.features % BLOCK == 0,
            f"have an F that is a multiple of {2 * BLOCK}, to be gated",
        )
        return k

    def fields(self, call: Call, w: Any, halves: Halves) -> dict[str, Any]:
        expert, row, _ = w.scales.strides
        return {"w_scales": w.scales, "w_scales_expert_stride": expert, "w_scales_row_stride": row}


def _check_scales(operand: Any) -> None:
    scales = require_tensor(f"{operand.values.name}'s scales", operand.scales)
    scales.require_shape("float32", *_scales_shape(operand.values.shape))
    _require_order(scales)


def _scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    *experts, rows, k = shape
    columns = ceil_div(k, BLOCK)
    return (*experts, ceil_div(rows, BLOCK), columns) if experts else (columns, rows)


def _require_order(scales: Spec) -> None:
    if scales.rank == 3:
        scales.require_contiguous()
    else:
        scales.require_dense_rows()


def _candidates(problem: Problem, arch: str) -> list[Build]:
    """Tokens have blocks of one row, and weights of 128. A manifest's row gets both."""
    dtype, heights = quantizer.input_dtype(problem), problem.get("block_rows", (1, BLOCK))
    return [Build(QUANTIZE, {"dtype": dtype, "block_rows": rows}) for rows in heights]


def _results(call: Call) -> list[Result]:
    quantizer.require_matrix(call.x, 16)
    scales = Result("out's scales", _scales_shape(call.x.shape), "float32")
    return [Result("out's values", call.x.shape, E4M3), scales]


def _plan(call: Call) -> None:
    x, is_weights = call.x, call.x.rank == 3
    build = call.choose(dtype=x.dtype, block_rows=[BLOCK if is_weights else 1])
    if not is_weights:
        x.vary(0)
    values, scales = call.results()
    _require_order(scales)
    params = quantizer.fill_params(call, values, scales if is_weights else scales.select(1, 0), 1.0)
    down = scales.shape[0] * scales.shape[1] if is_weights else ceil_div(x.shape[0], 16)
    call.launch(call.load(build), params, grid=(down, ceil_div(x.shape[-1], BLOCK)))


@Operator(
    plan=_plan,
    results=_results,
    returns=BlockFp8,
    candidates=_candidates,
    required=("dtype",),
    for_model=quantizer.rows_for("block_fp8", "channel_fp8"),
).declare
def quantize_fp8(x: Tensor, *, out: Outs | None = None) -> BlockFp8:
    """Quantise to DeepSeek's FP8. A scale is its block's largest magnitude over 448, and never 0.

    Args:
        x: float16 or bfloat16. Tokens `[rows, K]` get a scale for each 1 x 128, and weights
            `[experts, F, K]` for each 128 x 128. K is a multiple of 16.
        out: Where to write the result.
    """

"""Grouped GEMM for mixture-of-experts layers."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from ...host import Operator
from ...host.kinds import Destination, DType, Feature, Flag, Integer, Pdl, Scale, Tensor
from ..formats.block_fp8 import BlockFp8
from ..formats.operand import Tokens, Weights
from . import config, plan
from .table import Sizes

_Sizes = Annotated[Tensor | Sequence[int], Sizes()]


@Operator(
    plan=plan.plan_gemm,
    results=plan.gemm_results,
    returns=BlockFp8,
    candidates=config.candidates,
    variants=config.variants,
    required=config.REQUIRED,
    fields=config.FIELDS,
    for_model=config.model_rows,
).declare
def grouped_gemm(
    x: Tokens,
    w: Weights,
    offsets: _Sizes | None = None,
    *,
    counts: _Sizes | None = None,
    route_map: Annotated[Tensor, Feature("Routed", field="routed")] | None = None,
    scale: Scale = 1.0,
    gate_scale: Scale = 1.0,
    token_tile: Annotated[int, Integer(1, 4096, default=1)] = 1,
    gate: Annotated[Literal["first", "second"], Feature("Gated", field="gated")] | None = None,
    orientation: Literal["auto", "tokens_on_m", "tokens_on_n"] | None = None,
    out: Annotated[Tensor | BlockFp8, Destination()] | None = None,
    transpose_out: Flag = False,
    pdl: Pdl = True,
    out_dtype: DType | None = None,
    autotune: Flag = False,
) -> Any:
    """Multiply each expert's rows of `x` by the transpose of its weights.

    The call never waits for the GPU, and can be captured in a CUDA graph and replayed with other
    counts and routes. Rows of no expert are not written. See docs/grouped-gemm.md.

    Args:
        x: `[tokens, K]`: float16, bfloat16, float8_e4m3fn, or in a block format.
        w: `[experts, F, K]`, in x's dtype or format. ChannelFp8 weights go with a BlockFp8 x, and
            those of 4 bits with a 16-bit x.
        offsets: Where each expert's rows end, as `torch._grouped_mm` takes them: int32 `[experts]`
            on the GPU, or numbers on the host.
        counts: Each expert's rows, in place of `offsets`.
        route_map: int32 `[rows]`: the token of x that each row reads.
        scale: The result's factor: a number, or 1 or `experts` float32 on the GPU.
        gate_scale: Like `scale`.
        token_tile: Each expert's first row is a multiple of this.
        gate: Which half of W's rows is the gate g; the other is u. The result is then
            `scale * u * silu(gate_scale * g)`, of width F / 2.
        orientation: The side of the tensor cores that has the tokens; by default the faster one,
            which may also split K.
        out: Where to write the result, `[rows, F]` of any strides.
        transpose_out: The result is `[F, rows]`.
        pdl: Let the kernel set itself up while the one before it finishes.
        out_dtype: float16, bfloat16, float32 or float8_e4m3fn; by default x's if it has 16 bits,
            and else bfloat16. With BlockFp8 inputs, an e4m3 result is a BlockFp8.
        autotune: Choose the tile by timing, once for each shape and power of two of rows.
    """

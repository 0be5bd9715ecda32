"""`quantize_blocks`: SageAttention's 8-bit Q, K and V."""

from typing import Annotated, Any

from ....errors import UsageError
from ....runtime.layout import Layout
from ...host import Build, Call, Operator, Problem, Result, ShippedKernel
from ...host.checks import DTYPES_8BIT, DTYPES_16BIT, dtype_among
from ...host.kinds import DType, Integer, Outs, Tensor
from ...host.shipped import AMPERE_OR_LATER
from ...host.symbols import ceil_div, maximum
from ..ragged import LENGTHS, TOKEN_STRIDES, find_tokens, token_strides

QUANTIZE = ShippedKernel(
    "attention/prefill/quantize.cu",
    "jc::prefill::quantize<{dtype}, {out_dtype}>",
    AMPERE_OR_LATER,
    name="quantize_blocks",
    constants={"block": "jc::prefill::quantize_threads"},
)

PARAMS = Layout(
    "jc::prefill::QuantizeParams",
    **dict.fromkeys(("x", "out", "scales"), "pointer"),
    lengths=LENGTHS,
    x_strides=TOKEN_STRIDES,
    out_strides=TOKEN_STRIDES,
    **dict.fromkeys(("heads", "pieces", "block_tokens", "blocks"), "uint32"),
)


def require_block_size(size: Any) -> int:
    if size not in (64, 128, 192, 256):
        raise UsageError(f"block_size must be 64, 128, 192 or 256, not {size!r}")
    return int(size)


def _candidates(problem: Problem, arch: str) -> list[Build]:
    dtype = dtype_among("x's dtype", problem["dtype"], *DTYPES_16BIT)
    out_dtype = dtype_among("the quantised dtype", problem["out_dtype"], *DTYPES_8BIT)
    return [Build(QUANTIZE, {"dtype": dtype, "out_dtype": out_dtype})]


def _results(call: Call) -> list[Result]:
    x, cu_seqlens = call.x, call.cu_seqlens
    x.require(x.rank >= 3 and (not cu_seqlens or cu_seqlens.rank == 1), "be ragged or padded")
    *_, tokens, heads, head_dim = x.shape
    requests = cu_seqlens.shape[0] - 1 if cu_seqlens else x.shape[0]
    longest = tokens if call.max_len is None else call.max_len
    blocks = maximum(ceil_div(longest, require_block_size(call.block_size)), 1)
    return [
        # Rows are padded to the 16 bytes that attention's copies need.
        Result("out's values", x.shape, call.dtype, row_stride=head_dim + head_dim % 16),
        Result("out's scales", (requests, heads, blocks), "float32"),
    ]


def _plan(call: Call) -> None:
    x = call.x
    build = call.choose(dtype=x.dtype, out_dtype=call.dtype)
    tokens = find_tokens(x, call.cu_seqlens, call.lens)
    x.require(x.shape[-1] % 8 == 0, "have a head size that is a multiple of 8")
    if call.max_len is not None and not call.cu_seqlens:
        raise UsageError("max_len goes with cu_seqlens")
    values, scales = call.results()
    values.require_aligned_rows(8)
    scales.require_contiguous()

    requests, heads, blocks = scales.shape
    params = call.fill(
        PARAMS,
        out=values,
        scales=scales,
        lengths=tokens.lengths,
        x_strides=token_strides(x),
        out_strides=token_strides(values),
        heads=heads,
        pieces=x.shape[-1] // 8,
        block_tokens=call.block_size,
        blocks=blocks,
    )
    call.launch(call.load(build), params, grid=requests * heads * blocks)


@Operator(
    plan=_plan, results=_results, candidates=_candidates, required=("dtype", "out_dtype")
).declare
def quantize_blocks(
    x: Tensor,
    dtype: DType,
    block_size: Annotated[int, Integer(schema="int")],
    *,
    cu_seqlens: Tensor | None = None,
    lens: Tensor | None = None,
    max_len: Annotated[int, Integer(0, varies=True)] | None = None,
    out: Outs | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantise Q, K or V with one scale for each block of a head's tokens.

    Args:
        x: 16-bit floats: ragged `[tokens, heads, D]` or padded `[requests, tokens, heads, D]`.
        dtype: int8 or float8_e4m3fn.
        block_size: 64, 128, 192 or 256 tokens.
        cu_seqlens: int32 `[requests + 1]`, for a ragged x.
        lens: int32 `[requests]`, for a padded x. Padding is not read, and becomes zeros.
        max_len: A bound on a ragged request's length; by default all the tokens.
        out: The values and the scales to write to.

    Returns:
        The values, in x's shape, and float32 `[requests, heads, ceil(max_len / block_size)]`: each
        block's largest magnitude over 127 or 448, and never zero.
    """

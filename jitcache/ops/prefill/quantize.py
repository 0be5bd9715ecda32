"""`quantize_blocks`: SageAttention's 8-bit Q, K and V."""

import struct

import torch

from ...errors import UsageError
from ..library import CustomOp, is_traced
from ..ragged import LENGTHS, find_tokens
from ..rules import integer
from ..tensors import current_stream, describe, require_aligned, require_one_gpu, specialize
from .config import QUANTIZE, choose_quantizer, require_block_size

_PARAMS = struct.Struct(f"@3P {LENGTHS.size}s 6q 4I")  # kernels_src/prefill/quantize.cu


def quantize_blocks(
    x: torch.Tensor,
    dtype: torch.dtype,
    block_size: int,
    *,
    cu_seqlens: torch.Tensor | None = None,
    lens: torch.Tensor | None = None,
    max_len: int | None = None,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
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
    if is_traced(x):
        traced: tuple[torch.Tensor, torch.Tensor] = _OP(
            out, x=x, dtype=dtype, block_size=block_size,
            cu_seqlens=cu_seqlens, lens=lens, max_len=max_len,
        )  # fmt: skip
        return traced
    spec = describe("x", x)
    bounds = None if cu_seqlens is None else describe("cu_seqlens", cu_seqlens)
    counts = None if lens is None else describe("lens", lens)
    config = choose_quantizer(spec.dtype, dtype)
    tokens = find_tokens(spec, bounds, counts)
    _, heads, _, head_dim = tokens.spec.shape
    spec.require(head_dim % 8 == 0, "have a head size that is a multiple of 8")
    if max_len is not None and not bounds:
        raise UsageError("max_len goes with cu_seqlens")
    if max_len is not None:
        integer("max_len", max_len, 0)
    shape = _scales_shape(x, block_size, cu_seqlens, max_len)

    dtype = getattr(torch, config["out_dtype"])
    values, scales = out or _results(x, dtype, shape)
    results = (describe("out's values", values), describe("out's scales", scales))
    results[0].require_shape(dtype, *spec.shape)
    results[0].require_no_overlap()
    results[1].require_dense(torch.float32, *shape)
    out_strides = find_tokens(results[0], bounds, None, 8).strides
    require_one_gpu(spec, bounds, counts, *results)

    if scales.numel():
        lengths = (0 if it is None else it.data_ptr() for it in (cu_seqlens, lens))
        params = _PARAMS.pack(
            require_aligned("x", x.data_ptr()),
            require_aligned("out's values", values.data_ptr(), 8),
            scales.data_ptr(),
            LENGTHS.pack(*lengths, tokens.most),
            *(*tokens.strides, *out_strides, heads, head_dim // 8, block_size, shape[2]),
        )
        stream = current_stream(spec.device)
        function = specialize(QUANTIZE, spec.device, config)
        function(params, grid=scales.numel(), stream=stream, device=spec.device)
    return values, scales


def _scales_shape(
    x: torch.Tensor, block_size: int, cu_seqlens: torch.Tensor | None, max_len: int | None
) -> tuple[int, int, int]:
    requests = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    longest, size = x.shape[-3] if max_len is None else max_len, require_block_size(block_size)
    return requests, x.shape[-2], torch.sym_max((longest + size - 1) // size, 1)


def _results(x: torch.Tensor, dtype: torch.dtype, scales: tuple[int, ...]) -> list[torch.Tensor]:
    *outer, size = x.shape  # rows are padded to the 16 bytes that attention's copies need
    values = x.new_empty((*outer, size + size % 16), dtype=dtype)[..., :size]
    return [values, x.new_empty(scales, dtype=torch.float32)]


_OP = CustomOp(
    quantize_blocks,
    "Tensor x, ScalarType dtype, int block_size",
    {"Tensor": "cu_seqlens lens", "SymInt": "max_len"},
    lambda x, dtype, lens, **sizes: _results(x, dtype, _scales_shape(x, **sizes)),
)

"""`quantize_fp8` and `quantize_nvfp4`."""

import math
import struct

import torch

from ...runtime.function import Function
from ..library import CustomOp, is_traced
from ..rules import positive
from ..tensors import Spec, current_stream, describe, require_aligned, require_one_gpu, specialize
from .config import QUANTIZE_FP8, QUANTIZE_NVFP4, choose_quantizer
from .formats import (
    BLOCK,
    BlockFp8,
    Nvfp4,
    blocks,
    check_block_scales,
    check_nvfp4,
    pack_expert_scale,
)

_PARAMS = struct.Struct("@3P 24s 7q 3i4x")  # kernels_src/gemm/quantize.cu


def quantize_fp8(x: torch.Tensor, *, out: BlockFp8 | None = None) -> BlockFp8:
    """Quantise to DeepSeek's FP8. A scale is its block's largest magnitude over 448, and never 0.

    Args:
        x: float16 or bfloat16. Tokens `[rows, K]` get a scale for each 1 x 128, and weights
            `[experts, F, K]` for each 128 x 128. K is a multiple of 16.
        out: Where to write the result.
    """
    if is_traced(x):
        return BlockFp8(*_FP8(out, x=x))
    spec = _checked_input(x, 16)
    *experts, rows, k = spec.shape
    values, scales = out or _fp8_results(x)
    results = (describe("out's values", values), describe("out's scales", scales))
    results[0].require_shape(torch.float8_e4m3fn, *spec.shape)
    check_block_scales(*results)
    _check_results(spec, *results)

    config = choose_quantizer(x.dtype) | {"block_rows": BLOCK if experts else 1}
    grid = (experts[0] * blocks(rows) if experts else -(-rows // 16), blocks(k))
    function = specialize(QUANTIZE_FP8, spec.device, config)
    _launch(function, grid, x, values, scales if experts else scales.T)
    return BlockFp8(values, scales)


def quantize_nvfp4(
    x: torch.Tensor,
    global_scale: float | torch.Tensor | None = None,
    *,
    out: tuple[torch.Tensor, ...] | None = None,
) -> Nvfp4:
    """Quantise to NVFP4, with an e4m3 scale for each 16 channels.

    Args:
        x: float16 or bfloat16 tokens `[rows, K]` or weights `[experts, F, K]`. K is a multiple
            of 32.
        global_scale: By default 448 * 6 over x's largest magnitude.
        out: The values and the scales to write to, such as an earlier result.
    """
    if is_traced(x):
        scale = _global_scale_of(x) if global_scale is None else global_scale
        values, scales = _NVFP4(out and out[:2], x=x, global_scale=scale)
        return Nvfp4(values, scales, scale)
    spec = _checked_input(x, 32)
    *outer, k = spec.shape
    values, scales = out[:2] if out else _nvfp4_results(x)
    results = (describe("out's values", values), describe("out's scales", scales))
    results[0].require_shape(values.dtype, *outer, k // 2)
    check_nvfp4(*results)
    _check_results(spec, *results)

    if global_scale is None:
        global_scale = _global_scale_of(x)
    elif not isinstance(global_scale, torch.Tensor):
        positive("global_scale", global_scale)
    function = specialize(QUANTIZE_NVFP4, spec.device, choose_quantizer(x.dtype))
    grid = -(-x.numel() // (16 * function.cubin.constants["block"]))
    _launch(function, grid, x, values, scales, global_scale)
    return Nvfp4(values, scales, global_scale)


def _global_scale_of(x: torch.Tensor) -> torch.Tensor:
    largest: torch.Tensor = torch.linalg.vector_norm(x, math.inf) if x.numel() else x.new_ones(())
    return 448 * 6 / largest.float().clamp(min=1e-12)


def _fp8_results(x: torch.Tensor) -> list[torch.Tensor]:
    *experts, rows, k = x.shape
    shape = (*experts, blocks(rows), blocks(k)) if experts else (blocks(k), rows)
    return [
        x.new_empty(x.shape, dtype=torch.float8_e4m3fn),
        x.new_empty(shape, dtype=torch.float32),
    ]


def _nvfp4_results(x: torch.Tensor, **_: object) -> list[torch.Tensor]:
    *outer, k = x.shape  # the scales' rows are padded to the 16 bytes of a copy
    scales = x.new_empty((*outer, (k + 255) // 256 * 16), dtype=torch.float8_e4m3fn)
    return [x.new_empty((*outer, k // 2), dtype=torch.uint8), scales[..., : k // 16]]


def _checked_input(x: torch.Tensor, multiple: int) -> Spec:
    spec = describe("x", x)
    choose_quantizer(spec.dtype)
    spec.require(
        len(spec.shape) in (2, 3) and spec.shape[-1] % multiple == 0,
        f"be [rows, K] or [experts, F, K], with K a multiple of {multiple}",
    )
    spec.require_aligned_rows()
    return spec


def _check_results(x: Spec, values: Spec, scales: Spec) -> None:
    values.require_aligned_rows()
    values.require_no_overlap()
    scales.require_no_overlap()
    require_one_gpu(x, values, scales)


def _launch(
    function: Function,
    grid: int | tuple[int, int],
    wide: torch.Tensor,
    values: torch.Tensor,
    scales: torch.Tensor,
    global_scale: float | torch.Tensor = 1.0,
) -> None:
    """`scales` has the order of the other two: experts if any, rows, columns."""
    if not wide.numel():
        return
    device, shape = wide.get_device(), (1, *wide.shape)[-3:]
    strides = [
        [stride * tensor.element_size() for stride in (0, *tensor.stride())[-3:]]
        for tensor in (wide, values, scales)
    ]
    params = _PARAMS.pack(
        require_aligned("x", wide.data_ptr()),
        require_aligned("the quantised values", values.data_ptr()),
        scales.data_ptr(),
        pack_expert_scale("global_scale", global_scale, device, shape[0]),
        *(*strides[0][:2], *strides[1][:2], *strides[2], *shape),
    )
    function(params, grid=grid, stream=current_stream(device), device=device)


_FP8 = CustomOp(quantize_fp8, "Tensor x", {}, _fp8_results)
_NVFP4 = CustomOp(
    quantize_nvfp4,
    "Tensor x",
    {"float|Tensor": "global_scale"},
    _nvfp4_results,
)

"""The launch that readies the tokens for NVFP4 weights."""

import struct
from collections.abc import Callable

import torch

from ..tensors import Spec, allocator, dense, specialize
from .config import ARRANGE, choose_arranger

Arrange = Callable[[int, int, int, bool], torch.Tensor]  # from x, its scales, the stream and `pdl`

_PARAMS = struct.Struct("@3P 2q 2i")  # kernels_src/gemm/arrange.cu
_THREAD_CHANNELS = 32


def arranged_spec(x: Spec, scales: Spec | None) -> Spec:
    rows, k = x.shape[0], _channels(x, scales)
    return dense("x", (rows, k + -k % 64), torch.bfloat16 if scales else x.dtype, x.device)


def plan_arrange(x: Spec, scales: Spec | None) -> Arrange:
    result = arranged_spec(x, scales)
    function = specialize(ARRANGE, x.device, choose_arranger(result.dtype, bool(scales)))
    (rows, width), allocate = result.shape, allocator(result)
    blocks = -(-rows * width // (_THREAD_CHANNELS * function.cubin.constants["block"]))
    strides = (x.strides[0] * x.dtype.itemsize, scales.strides[0] if scales else 0)
    sizes = (*strides, rows, _channels(x, scales))

    def arrange(x_at: int, scales_at: int, stream: int, pdl: bool) -> torch.Tensor:
        out = allocate()
        if blocks:
            params = _PARAMS.pack(x_at, scales_at, out.data_ptr(), *sizes)
            function(params, grid=blocks, stream=stream, device=x.device, pdl=pdl)
        return out

    return arrange


def _channels(x: Spec, scales: Spec | None) -> int:
    return x.shape[1] * (2 if scales else 1)

"""The private names of torch that jitcache uses, each with a public stand-in.

The private ones are what torch's own compiled graphs call, and cost a fraction of the public ones.
Should a release of torch drop one, calls get slower and stay right.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch

Extents = Sequence[list[int | None]]
"""The sizes or the strides of several tensors. None matches any value."""


def _private(path: str, stand_in: Any) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return stand_in


def _current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream) if torch.cuda.is_initialized() else 0


def _empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _assert_async(condition: torch.Tensor, message: str) -> None:
    if not condition:  # which waits for the GPU
        raise RuntimeError(message)


class _TensorGuards:
    def __init__(
        self, *tensors: torch.Tensor, dynamic_dims_sizes: Extents, dynamic_dims_strides: Extents
    ) -> None:
        pairs = zip(dynamic_dims_sizes, dynamic_dims_strides, strict=True)
        self._extents = [[*sizes, *strides] for sizes, strides in pairs]
        self._kinds = list(map(self._kind, tensors))

    @staticmethod
    def _kind(it: Any) -> object:
        if not isinstance(it, torch.Tensor):
            return None
        return type(it), it.dtype, it.device, it.layout, it.is_nested, it.is_neg(), it.dim()

    def check(self, *tensors: Any) -> bool:
        return list(map(self._kind, tensors)) == self._kinds and all(
            expected in (None, found)
            for tensor, extents in zip(tensors, self._extents, strict=True)
            for expected, found in zip(extents, (*tensor.shape, *tensor.stride()), strict=True)
        )


current_device: Callable[[], int] = _private("_C._cuda_getDevice", torch.cuda.current_device)

current_stream: Callable[[int], int] = _private("_C._cuda_getCurrentRawStream", _current_stream)
"""Returns the driver's handle of a device's current stream."""

empty_strided: Callable[..., torch.Tensor] = _private(
    "_C._dynamo.guards._empty_strided_cuda", _empty_strided
)
"""Allocates a tensor of this shape, these strides and this dtype on the current device."""

assert_async: Callable[[torch.Tensor, str], None] = _private("_assert_async", _assert_async)

TensorGuards: Any = _private("_C._dynamo.guards.TensorGuards", _TensorGuards)
"""Its `check` says whether tensors are like those that it was made from. All must be distinct."""


def is_fake(value: object) -> bool:
    """Whether this is a tensor that a compiler traces with, which has a shape and no memory."""
    return any(kind.__name__ == "FakeTensor" for kind in type(value).__mro__)

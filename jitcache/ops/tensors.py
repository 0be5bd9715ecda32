"""What the operators check of their tensors."""

import numbers
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch

from ..errors import UsageError

_FLOAT32_MAX = 3.4e38
_SCALE = struct.Struct("<Qf4x")

# How torch's compiled graphs allocate on the current device, in half the time of torch.empty.
_allocate_here: Callable[..., torch.Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cuda"]


class Spec(NamedTuple):
    """All of a tensor but its address, so that checks on it can be cached."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: int

    def require(self, holds: bool, rule: str) -> None:
        if not holds:
            dtype = str(self.dtype).removeprefix("torch.")
            raise UsageError(
                f"{self.name} must {rule}; it is {dtype}{list(self.shape)} "
                f"with strides {list(self.strides)}"
            )

    def require_dense_rows(self) -> None:
        self.require(
            self.strides[-1] == 1 or self.shape[-1] <= 1, "have a contiguous last dimension"
        )

    def require_aligned_rows(self) -> None:
        self.require_dense_rows()
        outer = zip(self.shape[:-1], self.strides, strict=False)
        aligned = all(stride * self.dtype.itemsize % 16 == 0 for size, stride in outer if size > 1)
        self.require(aligned, "have strides that are multiples of 16 bytes")

    def require_no_overlap(self) -> None:
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            self.require(size <= 1 or stride >= reach, "not overlap itself")
            reach += stride * max(size - 1, 0)


def require_one_gpu(first: Spec, *others: Spec) -> None:
    for spec in (first, *others):
        if spec.device < 0:
            raise UsageError(f"{spec.name} must be on a GPU")
        if spec.device != first.device:
            raise UsageError(
                f"{spec.name} is on cuda:{spec.device}, and {first.name} on cuda:{first.device}"
            )


def pack_scales(names: tuple[str, ...], device: int, *scales: float | torch.Tensor) -> bytes:
    """Return the kernels' `Scale` for each: an address, or else a value."""
    packed = b""
    for name, scale in zip(names, scales, strict=True):
        if isinstance(scale, numbers.Real) and abs(scale) < _FLOAT32_MAX:
            packed += _SCALE.pack(0, scale)
        elif isinstance(scale, torch.Tensor) and (
            scale.dtype,
            scale.numel(),
            scale.get_device(),
        ) == (torch.float32, 1, device):
            packed += _SCALE.pack(scale.data_ptr(), 0)
        else:
            raise UsageError(f"{name} must be a finite number or one float32 on cuda:{device}")
    return packed


pack_float_scales = lru_cache(maxsize=1024)(pack_scales)
"""The same, for scales that are all Python floats."""


def allocator(spec: Spec) -> Callable[[], torch.Tensor]:
    """Return a function that makes an uninitialised tensor like this."""
    shape, strides, dtype, device = spec[1:]

    def allocate() -> torch.Tensor:
        if torch._C._cuda_getDevice() == device:
            return _allocate_here(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate

"""What the operators check of their tensors."""

import numbers
from typing import NamedTuple

import torch

from ..errors import UsageError

_FLOAT32_MAX = 3.4e38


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


def scale_argument(name: str, scale: float | torch.Tensor, device: int) -> tuple[int, float]:
    """Return the fields of the kernels' `Scale`: an address, or else a value."""
    if type(scale) is float and -_FLOAT32_MAX < scale < _FLOAT32_MAX:
        return 0, scale
    if isinstance(scale, torch.Tensor):
        if scale.dtype is torch.float32 and scale.numel() == 1 and scale.get_device() == device:
            return scale.data_ptr(), 0.0
    elif isinstance(scale, numbers.Real) and abs(scale) < _FLOAT32_MAX:
        return 0, float(scale)
    raise UsageError(f"{name} must be a finite number or one float32 on cuda:{device}")

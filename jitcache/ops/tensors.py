"""What the operators check of their tensors."""

from typing import NamedTuple

import torch

from ..errors import UsageError

RawSpec = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, int]
"""A Spec as a plain tuple, which is cheap to make on every call."""


def spec_of(tensor: torch.Tensor) -> RawSpec:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()


class Spec(NamedTuple):
    """All of a tensor but its address, so that checks on it can be cached."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: int

    @classmethod
    def named(cls, name: str, raw: RawSpec) -> "Spec":
        return cls(name, tuple(raw[0]), *raw[1:])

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
    if isinstance(scale, torch.Tensor):
        if scale.dtype is not torch.float32 or scale.numel() != 1 or scale.get_device() != device:
            raise UsageError(f"{name} must be a number, or one float32 on cuda:{device}")
        return scale.data_ptr(), 0.0
    return 0, finite_number(name, scale)


def finite_number(name: str, value: float) -> float:
    try:
        if not isinstance(value, torch.Tensor) and abs(value) < 3.4e38:
            return value
    except TypeError:
        pass
    raise UsageError(f"{name} must be a finite number, not {value!r}")

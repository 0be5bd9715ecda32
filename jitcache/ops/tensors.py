"""What the operators check of their tensors."""

import numbers
import struct
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ..errors import UsageError
from ..kernel import Kernel
from ..runtime.arrays import dense_strides
from ..runtime.function import Function
from .rules import OLDEST_ARCH, runs_on
from .sources import needs_hopper

_FLOAT32_MAX = 3.4e38
_SCALE = struct.Struct("<Qf4x")

# How torch's compiled graphs allocate on the current device, in half the time of torch.empty.
_allocate_here: Callable[..., torch.Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cuda"]

# A build of torch without CUDA lacks these two, and is refused before they are called.
_current_device: Callable[[], int] = vars(torch._C).get("_cuda_getDevice", int)
current_stream: Callable[[int], int] = vars(torch._C).get("_cuda_getCurrentRawStream", int)


class Spec(NamedTuple):
    """All of a tensor but its address, so that checks on it can be cached."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: int

    def require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise UsageError(
                f"{self.name} must {rule}; it is {_spell(self.dtype, self.shape)} "
                f"with strides {list(self.strides)}"
            )

    def require_shape(self, dtype: torch.dtype, *shape: int) -> None:
        self.require((self.dtype, self.shape) == (dtype, shape), f"be {_spell(dtype, shape)}")

    def require_dense(self, dtype: torch.dtype, *shape: int) -> None:
        self.require_shape(dtype, *shape)
        axes = zip(shape, self.strides, dense_strides(shape, 1), strict=True)
        self.require(0 in shape or all(n == 1 or a == b for n, a, b in axes), "be contiguous")

    def require_dense_rows(self) -> None:
        self.require(
            self.strides[-1] == 1 or self.shape[-1] <= 1, "have a contiguous last dimension"
        )

    def require_aligned_rows(self, alignment: int = 16) -> None:
        self.require_dense_rows()
        outer = zip(self.shape[:-1], self.strides, strict=False)
        steps = (stride * self.dtype.itemsize for size, stride in outer if size > 1)
        aligned = all(step % alignment == 0 for step in steps)
        self.require(aligned, f"have strides that are multiples of {alignment} bytes")

    def require_no_overlap(self) -> None:
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            self.require(size == 1 or stride >= reach or 0 in self.shape, "not overlap itself")
            reach += stride * max(size - 1, 0)

    def select(self, *axes: int) -> "Spec":
        """Return the view of these dimensions, in this order."""
        shape, strides = (tuple(it[axis] for axis in axes) for it in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def stride_across_first_two(self) -> int:
        """Return the stride of the first two dimensions taken as one."""
        (outer, inner), (outer_stride, inner_stride) = self.shape[:2], self.strides[:2]
        even = 1 in (outer, inner) or outer_stride == inner * inner_stride
        self.require(even, "step evenly across its first two dimensions")
        return outer_stride if inner == 1 else inner_stride


def describe(name: str, tensor: object) -> Spec:
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    return Spec(name, tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.get_device())


def dense(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: int) -> Spec:
    return Spec(name, shape, dense_strides(shape, 1), dtype, device)


def _spell(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')} {list(shape)}"


def require_aligned(name: str, address: int, alignment: int = 16) -> int:
    if address % alignment:
        raise UsageError(f"{name} must be aligned to {alignment} bytes")
    return address


def require_one_gpu(first: Spec, *others: Spec | None) -> None:
    for spec in filter(None, (first, *others)):
        if spec.device < 0:
            raise UsageError(f"{spec.name} must be on a GPU")
        if spec.device != first.device:
            raise UsageError(
                f"{spec.name} is on cuda:{spec.device}, and {first.name} on cuda:{first.device}"
            )


def sm_count(device: int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def specialize(kernel: Kernel, device: int, params: Mapping[str, Any]) -> Function:
    """Return an operator's variant for `device`, which need not be the current one."""
    gpu = torch.cuda.get_device_properties(device)
    if needs_hopper(kernel._template.path or "") and gpu.major != 9:
        raise UsageError(f"{kernel.name} needs a Hopper GPU (sm_90), not the {gpu.name}")
    if not runs_on(f"sm_{gpu.major}{gpu.minor}"):
        raise UsageError(f"{kernel.name} needs sm_{OLDEST_ARCH} or later, not the {gpu.name}")
    with torch.cuda.device(device):
        return kernel.specialize(**params)


def pack_scale(name: str, device: int, scale: float | torch.Tensor) -> bytes:
    """Return the kernels' `Scale`: an address, or else a value."""
    if isinstance(scale, torch.Tensor):
        if (scale.dtype, scale.numel(), scale.get_device()) == (torch.float32, 1, device):
            return _SCALE.pack(scale.data_ptr(), 0)
    elif isinstance(scale, numbers.Real) and abs(scale) < _FLOAT32_MAX:
        return _SCALE.pack(0, scale)
    raise UsageError(f"{name} must be a finite number or one float32 on cuda:{device}")


def pack_scales(names: tuple[str, ...], device: int, *scales: float | torch.Tensor) -> bytes:
    return b"".join(pack_scale(name, device, it) for name, it in zip(names, scales, strict=True))


pack_float_scales = lru_cache(maxsize=1024)(pack_scales)
"""The same, for scales that are all Python floats."""


def allocator(spec: Spec) -> Callable[[], torch.Tensor]:
    """Return a function that makes an uninitialised tensor like this."""
    shape, strides, dtype, device = spec[1:]

    def allocate() -> torch.Tensor:
        if _current_device() == device:
            return _allocate_here(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate

"""Which device and stream are current, for torch, CuPy or neither.

No framework is imported here: one counts only if the program has imported it.
"""

import sys
from collections.abc import Callable, Iterable
from operator import index
from typing import Any, NamedTuple

from ..arch import compatible_archs
from ..errors import UsageError
from . import driver


class Framework(NamedTuple):
    device: Callable[[], int]
    stream: Callable[[int], int]  # of a device


def is_torch_tensor(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.Tensor)


def is_cupy_array(kind: type) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and issubclass(kind, cupy.ndarray)


def framework_of(kinds: Iterable[type]) -> Framework:
    """Return the framework of the first argument that has one, or else the ambient one."""
    for kind in kinds:
        if is_torch_tensor(kind) and (torch := _torch_on_gpu()):
            # What torch.cuda's own functions call, at a twentieth of their cost.
            return Framework(torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream)
        if is_cupy_array(kind):
            return Framework(sys.modules["cupy"].cuda.runtime.getDevice, _cupy_stream)
    return Framework(current_device, _ambient_stream)


def current_device() -> int:
    device = driver.context_device()
    if device is None:
        torch = _torch_on_gpu()
        return torch.cuda.current_device() if torch else 0
    return device


def current_archs() -> tuple[str, ...]:
    """Return the targets that the current device runs, best first."""
    return compatible_archs(*driver.capability(current_device()))


def stream_handle(stream: Any) -> int:
    """Return the driver's handle for a torch, CuPy, cuda.core or cuda-python stream, or an int."""
    if type(stream) is int and stream >= 0:
        return stream
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return index(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return index(stream.__cuda_stream__()[1])
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return int(stream)
    raise UsageError(f"stream={stream!r} is neither a CUDA stream nor a stream's handle")


def _torch_on_gpu() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def _cupy_stream(device: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)


def _ambient_stream(device: int) -> int:
    torch = _torch_on_gpu()
    stream: int = torch._C._cuda_getCurrentRawStream(device) if torch else 0
    return _cupy_stream(device) if not stream and "cupy" in sys.modules else stream

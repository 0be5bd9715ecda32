"""Which device and stream are current, for torch, CuPy or neither.

No framework is imported here: one counts only if the program has imported it.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from importlib import import_module
from operator import index
from typing import Any

from ..arch import compatible_archs
from ..errors import UsageError
from . import driver


def is_torch_tensor(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.Tensor)


def is_cupy_array(kind: type) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and issubclass(kind, cupy.ndarray)


def device_and_stream(args: Sequence[Any], device: int | None, stream: object) -> tuple[int, int]:
    """Return where a launch with these arguments and keywords goes."""
    if device is None:
        _, device = device_getter(map(type, args))(args)
    elif type(device) is not int or device < 0:
        raise UsageError(f"device={device!r} is not the number of a GPU")
    if stream is None:
        return device, stream_getter(map(type, args))(device)
    return device, stream_handle(stream)


def stream_getter(kinds: Iterable[type]) -> Callable[[int], int]:
    """Return what gives a device's current stream in the framework of the first array."""
    for kind in kinds:
        if is_torch_tensor(kind):
            return _torch_stream_getter()
        if is_cupy_array(kind):
            return _cupy_stream
    return _ambient_stream


def device_getter(kinds: Iterable[type]) -> Callable[[Sequence[Any]], tuple[int | None, int]]:
    """Return what finds the device for arguments of these types: the first torch or CuPy array's.

    Without one it is the current context's, and that context's id comes with it.
    """
    for position, kind in enumerate(kinds):
        if is_torch_tensor(kind) or is_cupy_array(kind):
            return partial(_torch_device if is_torch_tensor(kind) else _cupy_device, position)
    return _context_and_device


def _torch_device(position: int, args: Sequence[Any]) -> tuple[None, int]:
    return None, max(args[position].get_device(), 0)  # a host tensor is refused when it is packed


def _cupy_device(position: int, args: Sequence[Any]) -> tuple[None, int]:
    return None, args[position].data.device_id


def _context_and_device(args: Sequence[Any]) -> tuple[int, int]:
    if context := driver.current_context():
        return context
    device = current_device()
    with driver.context_on(device) as number:
        return number, device


def current_device() -> int:
    if context := driver.current_context():
        return context[1]
    torch = _torch_on_gpu()
    return int(torch.cuda.current_device()) if torch else 0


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


@cache
def _torch_internals() -> Any:
    """It imports torch, so this is only for a program that already has."""
    return import_module(".torch_internals", __package__)


def _torch_stream_getter() -> Callable[[int], int]:
    return _torch_internals().current_stream  # type: ignore[no-any-return]


def _cupy_stream(device: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)


def _ambient_stream(device: int) -> int:
    stream = _torch_stream_getter()(device) if _torch_on_gpu() else 0
    return _cupy_stream(device) if not stream and "cupy" in sys.modules else stream

"""The CUDA driver: loaded on first use, with its failures as exceptions."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from ..errors import DriverError

WRONG_CONTEXT = ("CUDA_ERROR_INVALID_CONTEXT", "CUDA_ERROR_INVALID_HANDLE")
"""What a launch answers on a thread that has no context, or another one than the kernel's."""

_contexts: dict[int, tuple[int, int]] = {}


@cache
def api() -> Any:
    """Return cuda-python's driver module, initialised."""
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:  # libcuda is not there
        status = str(error).partition("\n")[0]
    if status:
        raise DriverError(
            f"no usable GPU and driver ({getattr(status, 'name', status)}); "
            "to compile or look up without one, pass arch="
        )
    return driver


@cache
def c_function(name: str) -> Callable[..., int]:
    """Return a function of the driver itself, for arguments that cuda-python converts too slowly.

    It must not block, since it keeps the GIL. Pass pointers as ctypes objects.
    """
    api()
    return getattr(ctypes.PyDLL("libcuda.so.1"), name)  # type: ignore[no-any-return]


def failure(status: Any, doing: str) -> DriverError:
    _, text = api().cuGetErrorString(status)
    return DriverError(f"{doing} failed: {(text or b'').decode()} ({status.name})")


def check(result: tuple[Any, ...], doing: str) -> Any:
    """Return a driver call's value, or raise."""
    if result[0]:
        raise failure(result[0], doing)
    return result[-1]


@cache
def device_attribute(device: int, name: str) -> int:
    attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(api().cuDeviceGetAttribute(attribute, device), f"querying device {device}"))


@cache
def capability(device: int) -> tuple[int, int]:
    major, minor = (device_attribute(device, f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
    return major, minor


@cache
def model(device: int) -> str:
    """Name a GPU's kind. The SMs tell a MIG slice from the whole."""
    name = check(api().cuDeviceGetName(256, device), f"querying device {device}")
    sms = device_attribute(device, "MULTIPROCESSOR_COUNT")
    return f"{ctypes.string_at(name).decode()}, {sms} SMs"


def current_context() -> tuple[int, int] | None:
    """Return the id of this thread's context, which is never reused, and its device."""
    status, number = api().cuCtxGetId(None)
    if status:
        return None
    if number not in _contexts:
        _contexts[number] = (number, int(check(api().cuCtxGetDevice(), "querying the context")))
    return _contexts[number]


@cache
def _primary_context(device: int) -> Any:
    """Return the context that torch, CuPy and the CUDA runtime use."""
    return check(api().cuDevicePrimaryCtxRetain(device), f"opening device {device}")


@cache
def primary_context_id(device: int) -> int:
    return int(check(api().cuCtxGetId(_primary_context(device)), f"opening device {device}"))


def context_on(device: int) -> AbstractContextManager[int]:
    """Run under a context on `device`, and give its id: the thread's own, or else the primary one.

    A thread that had no context keeps the primary one, as it would with the CUDA runtime.
    """
    current = current_context()
    if current is None:
        check(api().cuCtxSetCurrent(_primary_context(device)), f"selecting device {device}")
        return nullcontext(primary_context_id(device))
    return nullcontext(current[0]) if current[1] == device else _pushed(device)


@contextmanager
def _pushed(device: int) -> Iterator[int]:
    check(api().cuCtxPushCurrent(_primary_context(device)), f"selecting device {device}")
    try:
        yield primary_context_id(device)
    finally:
        api().cuCtxPopCurrent()


def pointer_device(address: int) -> int | None:
    """Return the device that holds this address, or None for host memory."""
    kinds = api().CUpointer_attribute
    status, memory = api().cuPointerGetAttribute(kinds.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
    if status or int(memory) != int(api().CUmemorytype.CU_MEMORYTYPE_DEVICE):
        return None
    ordinal = api().cuPointerGetAttribute(kinds.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    return int(check(ordinal, "locating an array"))


def order_streams(first: int, then: int) -> None:
    """Make later work on `then` wait for what `first` holds now."""
    flags = api().CUevent_flags.CU_EVENT_DISABLE_TIMING
    event = check(api().cuEventCreate(flags), "creating an event")
    try:
        check(api().cuEventRecord(event, first), "recording on an array's stream")
        check(api().cuStreamWaitEvent(then, event, 0), "waiting for an array's stream")
    finally:
        api().cuEventDestroy(event)


def capture_id(stream: int) -> int | None:
    """Return the number of the graph capture that the stream is in, or None outside one."""
    if not check(api().cuStreamIsCapturing(stream), "querying a stream"):  # the cheaper question
        return None
    status, _, number, *_ = api().cuStreamGetCaptureInfo(stream)
    return int(check((status, number), "querying a stream"))

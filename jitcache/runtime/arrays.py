"""Describes any framework's array: its address, element type, shape and device."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..dtypes import DTYPES
from ..errors import UsageError
from . import driver
from .frameworks import current_device, is_cupy_array, is_torch_tensor

_DLPACK_NAMES = {dtype.dlpack: dtype.name for dtype in DTYPES}
_DLPACK_GPU = (2, 13)  # CUDA and CUDA managed memory
_TYPESTR_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_LEGACY_STREAM = 1  # both protocols' name for stream 0


class Array(NamedTuple):
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    device: int | None  # None for memory that is not a GPU's
    itemsize: int


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def describe_array(value: Any, stream: int | None = None) -> Array:
    """Describe an array. A producer with a stream of its own is ordered before `stream`."""
    if is_torch_tensor(type(value)):
        strides = tuple(stride * value.element_size() for stride in value.stride())
        dtype = str(value.dtype).removeprefix("torch.")
        device = value.get_device() if value.is_cuda else None
        return Array(
            value.data_ptr(), dtype, tuple(value.shape), strides, device, value.element_size()
        )
    if is_cupy_array(type(value)):
        memory = value.data
        return Array(
            memory.ptr,
            value.dtype.name,
            value.shape,
            value.strides,
            memory.device_id,
            value.itemsize,
        )
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value, stream)
    return _from_cuda_interface(value.__cuda_array_interface__, stream)


def may_name_a_stream(value: object) -> bool:
    """Whether this is an array that only DLPack or the CUDA array interface describes."""
    return is_array(value) and not is_torch_tensor(type(value)) and not is_cupy_array(type(value))


def wait_for(array: Any, stream: int) -> None:
    """Order `stream` after the array's own, except in a graph capture, which runs nothing yet."""
    if not stream or driver.capture_id(stream) is None:
        describe_array(array, stream)


def _from_dlpack(value: Any, stream: int | None) -> Array:
    on_gpu = value.__dlpack_device__()[0] in _DLPACK_GPU
    ordered = {"stream": -1 if stream is None else stream or _LEGACY_STREAM} if on_gpu else {}
    try:
        capsule = value.__dlpack__(**ordered)  # never consumed, so that its producer frees it
    except BufferError as error:
        raise UsageError(f"the array cannot be exported through DLPack: {error}") from None
    tensor = _open_capsule(capsule, b"dltensor").contents
    itemsize = tensor.bits * tensor.lanes // 8
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = (
        tuple(stride * itemsize for stride in tensor.strides[: tensor.ndim])
        if tensor.strides
        else dense_strides(shape, itemsize)
    )
    dtype = _DLPACK_NAMES.get((tensor.code, tensor.bits), f"DLPack type {tensor.code}")
    device = tensor.device_id if on_gpu else None
    return Array(tensor.data + tensor.byte_offset, dtype, shape, strides, device, itemsize)


def _from_cuda_interface(interface: dict[str, Any], stream: int | None) -> Array:
    address, shape, typestr = interface["data"][0], tuple(interface["shape"]), interface["typestr"]
    kind, itemsize = typestr[1], int(typestr[2:])
    dtype = f"{_TYPESTR_KINDS[kind]}{8 * itemsize}" if kind in _TYPESTR_KINDS else typestr
    strides = tuple(interface.get("strides") or dense_strides(shape, itemsize))
    producer = interface.get("stream")
    if stream is not None and producer not in (None, stream or _LEGACY_STREAM):
        driver.order_streams(producer, stream)
    device = driver.pointer_device(address) if address else current_device()
    return Array(address, "bool" if kind == "b" else dtype, shape, strides, device, itemsize)

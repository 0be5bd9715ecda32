"""Reads and writes a module's `__constant__` and `__device__` variables, and checks their types."""

import ctypes
import math
import struct
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ..cubin import Argument, Cubin, Variable
from ..errors import UsageError
from . import driver
from .arrays import Array, dense_strides, describe_array, is_array
from .converters import Pointer, converter_for
from .frameworks import stream_getter, stream_handle
from .module import load_code


class DeviceVariable:
    """One variable on one device."""

    def __init__(self, cubin: Cubin, name: str, variable: Variable, device: int) -> None:
        self._cubin, self._name, self._device = cubin, name, device
        self._variable, self._size, self._length = variable, variable["size"], variable["length"]
        base = variable["base"] or ""
        element = Argument(base, base, 0, self._size // (self._length or 1))
        self._converter = converter_for(element, cubin.structs)
        self._dtype = Pointer(base).dtype  # what an array of such elements must hold, if any

    def __str__(self) -> str:
        element, length = self._variable["element"], f"[{self._length}]" * bool(self._length)
        kind = f"{element}{length}" if element else f"{self._size} bytes"
        return f"{self._cubin.name}: variable {self._name} ({kind})"

    @cached_property
    def address(self) -> int:
        with driver.context_on(self._device) as context:
            module = load_code(self._cubin, self._device, context)
            symbol = self._variable["symbol"].encode()
            status, address, _ = driver.api().cuModuleGetGlobal(module, symbol)
        return int(driver.check((status, address), f"finding {self}"))

    def write(self, value: Any, stream: object) -> None:
        cu = driver.api()
        with driver.context_on(self._device):
            queue = self._stream(stream, value)
            try:
                source = self._source(value, queue)
            except UsageError as error:
                raise UsageError(f"{self}: {error}") from None
            if isinstance(source, Array):
                copy = cu.cuMemcpyDtoDAsync(self.address, source.address, self._size, queue)
            else:  # the driver has taken its own copy of pageable memory when this returns
                self._refuse_in_a_capture(queue, "written from the host; pass an array on the GPU")
                copy = cu.cuMemcpyHtoDAsync(self.address, source, self._size, queue)
            driver.check(copy, f"writing {self}")

    def read(self, stream: object) -> Any:
        cu, data = driver.api(), bytearray(self._size)
        with driver.context_on(self._device):
            queue = self._stream(stream, None)
            self._refuse_in_a_capture(queue, "read")
            driver.check(
                cu.cuMemcpyDtoHAsync(data, self.address, self._size, queue), f"reading {self}"
            )
            driver.check(cu.cuStreamSynchronize(queue), f"reading {self}")
        values = [it for (it,) in struct.iter_unpack("<" + self._converter.format, data)]
        if self._variable["base"] == "__nv_bfloat16":  # the upper half of a float32
            values = [struct.unpack("<f", struct.pack("<I", it << 16))[0] for it in values]
        return values if self._length else values[0]

    def _stream(self, stream: object, value: object) -> int:
        return (
            stream_getter([type(value)])(self._device) if stream is None else stream_handle(stream)
        )

    def _refuse_in_a_capture(self, stream: int, what: str) -> None:
        if stream and driver.capture_id(stream) is not None:
            raise UsageError(f"{self}: while a graph is captured it cannot be {what}")

    def _source(self, value: Any, stream: int) -> bytes | Array:
        """Return the bytes to write, or the array on the GPU that holds them."""
        if self._variable["const"]:
            raise UsageError("it is const, so the compiler may have put its value into the code")
        is_pointer = isinstance(self._converter, Pointer)
        if isinstance(value, bytes | ctypes.Structure):
            data = bytes(value)
            self._check_size(len(data))
            return data
        if is_array(value) and not is_pointer:
            return self._from_array(value, stream)
        if self._length and not isinstance(value, list | tuple):
            wanted = "a list" if is_pointer else "a list or an array"
            raise UsageError(f"expected {wanted} of {self._length}, not {type(value).__name__}")
        elements = [*_flat(value)] if self._length else [value]
        if len(elements) != (self._length or 1):
            raise UsageError(f"the value has {len(elements)} elements")
        converted = (self._converter.convert(it, self._device, stream) for it in elements)
        return b"".join(struct.pack("<" + self._converter.format, it) for it in converted)

    def _from_array(self, value: Any, stream: int) -> bytes | Array:
        if type(value).__module__ == "numpy":  # DLPack has no records, nor read-only arrays
            self._check_dtype(str(value.dtype))
            self._check_size(value.nbytes)
            return bytes(value.tobytes())
        array = describe_array(value, stream)
        self._check_dtype(array.dtype)
        self._check_size(array.itemsize * math.prod(array.shape))
        steps = zip(
            array.shape, array.strides, dense_strides(array.shape, array.itemsize), strict=True
        )
        if any(size > 1 and stride != dense for size, stride, dense in steps):
            raise UsageError("the array must be contiguous")
        if array.device is None:
            return ctypes.string_at(array.address, self._size)
        if array.device != self._device:
            raise UsageError(f"the array is on GPU {array.device}, not on GPU {self._device}")
        return array

    def _check_dtype(self, dtype: str) -> None:
        if self._dtype not in (None, dtype):
            raise UsageError(f"the array holds {dtype}, and the variable takes {self._dtype}")

    def _check_size(self, size: int) -> None:
        if size != self._size:
            raise UsageError(f"the value has {size} bytes, and the variable {self._size}")


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for element in value:
            yield from _flat(element)
    else:
        yield value

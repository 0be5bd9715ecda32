"""Checks a launch's arguments against the compiled signature and packs them for the driver."""

import ctypes
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..cubin import Cubin
from ..errors import UsageError
from .converters import converter_for
from .tensormap import TensorMap


class ArgumentBuffer(NamedTuple):
    data: memoryview
    table: int  # the address of the arguments' addresses, which is what the driver takes
    pointers: object  # owns the table


def flattened(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the values with structs and lists taken apart, and each tensor map as its array."""
    for value in values:
        if isinstance(value, Mapping | list | tuple):
            yield from flattened(value.values() if isinstance(value, Mapping) else value)
        else:
            yield value.array if isinstance(value, TensorMap) else value


class Signature:
    """A kernel's parameters."""

    def __init__(self, cubin: Cubin) -> None:
        self._name, self._arguments = cubin.name, cubin.signature
        self.converters = [converter_for(it, cubin.structs) for it in cubin.signature]
        layout, end = "<", 0
        for argument, converter in zip(cubin.signature, self.converters, strict=True):
            layout += f"{argument.offset - end}x{converter.format}"
            end = argument.offset + argument.size
        self.layout = struct.Struct(layout)

    def new_buffer(self) -> ArgumentBuffer:
        data = memoryview(bytearray(self.layout.size + 1))
        base = ctypes.addressof(ctypes.c_char.from_buffer(data))
        addresses = [base + argument.offset for argument in self._arguments]
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        return ArgumentBuffer(data, ctypes.addressof(pointers) if addresses else 0, pointers)

    def check_count(self, count: int) -> None:
        if count != len(self._arguments):
            raise UsageError(
                f"{self._name}({', '.join(argument.type for argument in self._arguments)}) takes "
                f"{len(self._arguments)} arguments, and got {count}"
            )

    def pack(self, data: memoryview, args: tuple[Any, ...], device: int, stream: int) -> None:
        """Fill a buffer for a launch on this device and stream, or name the wrong argument."""
        self.check_count(len(args))
        values = []
        for i, (value, converter) in enumerate(zip(args, self.converters, strict=True)):
            try:
                values.append(converter.convert(value, device, stream))
            except UsageError as error:
                place = f"argument {i + 1} ({self._arguments[i].type})"
                raise UsageError(f"{self._name}: {place}: {error}") from None
        self.layout.pack_into(data, 0, *values)


class PerThread(threading.local):
    """Gives each thread a `buffer` of its own, so that none packs over another's launch."""

    def __init__(self, signature: Signature) -> None:
        self.buffer = signature.new_buffer()

"""Checks a launch's arguments against the compiled signature and packs them for the driver."""

import ctypes
import struct
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from ..cubin import Cubin
from ..errors import UsageError
from .converters import Pointer, converter_for
from .frameworks import is_torch_tensor

Pack = Callable[["ArgumentBuffer", tuple[Any, ...], int, int], None]
"""Fills a buffer from the arguments, for a device and a stream."""


class ArgumentBuffer:
    """One launch's packed arguments, and the table of their addresses that the driver reads."""

    __slots__ = ("_pointers", "data", "table")

    def __init__(self, cubin: Cubin) -> None:
        size = max((argument.offset + argument.size for argument in cubin.signature), default=0)
        self.data = memoryview(bytearray(size + 1))
        base = ctypes.addressof(ctypes.c_char.from_buffer(self.data))
        addresses = [base + argument.offset for argument in cubin.signature]
        self._pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self.table = ctypes.addressof(self._pointers) if addresses else 0


def make_packer(cubin: Cubin, kinds: tuple[type, ...]) -> Pack:
    """Decide once, for arguments of these Python types, what each launch has left to check."""
    signature = cubin.signature
    if len(kinds) != len(signature):
        raise UsageError(
            f"{cubin.name}({', '.join(argument.type for argument in signature)}) takes "
            f"{len(signature)} arguments, and got {len(kinds)}"
        )
    converters = [converter_for(argument) for argument in signature]
    layout, end = "<", 0
    for argument, converter in zip(signature, converters, strict=True):
        layout += f"{argument.offset - end}x{converter.format}"
        end = argument.offset + argument.size
    pack_into = struct.Struct(layout).pack_into

    tensors: list[tuple[int, object]] = []  # torch tensors, which are checked inline
    others: list[tuple[int, Callable[[Any, int, int], Any]]] = []
    for position, (kind, converter) in enumerate(zip(kinds, converters, strict=True)):
        if isinstance(converter, Pointer) and converter.alignment == 1 and is_torch_tensor(kind):
            dtype = converter.dtype and getattr(sys.modules["torch"], converter.dtype, "unknown")
            tensors.append((position, dtype))
        elif kind not in converter.direct:
            others.append((position, converter.convert))

    def explain(args: tuple[Any, ...], device: int, stream: int, cause: object) -> NoReturn:
        for position, (value, converter) in enumerate(zip(args, converters, strict=True)):
            try:
                converter.convert(value, device, stream)
            except UsageError as error:
                cause = f"argument {position + 1} ({signature[position].type}): {error}"
                break
        raise UsageError(f"{cubin.name}: {cause}") from None

    def pack(buffer: ArgumentBuffer, args: tuple[Any, ...], device: int, stream: int) -> None:
        values = [*args]
        try:
            for position, dtype in tensors:
                tensor = args[position]
                if (tensor.dtype is not dtype and dtype) or tensor.get_device() != device:
                    raise UsageError("a tensor has the wrong dtype or device")
                values[position] = tensor.data_ptr()
            for position, convert in others:
                values[position] = convert(args[position], device, stream)
            pack_into(buffer.data, 0, *values)
        except (UsageError, struct.error, OverflowError) as error:
            explain(args, device, stream, error)

    return pack

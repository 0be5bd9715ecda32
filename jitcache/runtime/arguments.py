"""Checks a launch's arguments against the compiled signature and packs them for the driver."""

import ctypes
import struct
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any, NoReturn

from ..cubin import Cubin
from ..errors import UsageError
from .converters import Converter, Pointer, Struct, converter_for
from .frameworks import current_device, is_cupy_array, is_torch_tensor, stream_getter, stream_handle

Pack = Callable[[memoryview, tuple[Any, ...], int | None, object], tuple[int, int, bool] | None]
"""Takes a buffer, the arguments, and the caller's device and stream or None for either.

It fills the buffer and returns the device, the stream's handle, and whether the thread's context
alone decided the device. It returns None if the arguments are not of the types that it is for.
"""

# A loop over the arguments would cost a third of the launch itself, so the checks for each set of
# Python types are written out, as dataclasses writes an __init__.
_PACK = """
def pack(buffer, args, device, stream):
    if len(args) != {count}:
        return None
    [{names}] = args
    if not ({same_types}):
        return None
    ambient = device is None and {no_array_decides}
    if device is None:
        device = {device}
    if device < 0:  # a tensor in host memory
        explain(args, device, 0)
    if stream is None:
        stream = get_stream(device)
    elif type(stream) is not int or stream < 0:
        stream = stream_handle(stream)
    try:
        if {checks}:
            pack_into(buffer, 0, {values})
            return device, stream, ambient
    except refusals:
        pass
    explain(args, device, stream)
"""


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
    """Return the function that checks and packs arguments of these Python types."""
    if len(kinds) != len(cubin.signature):
        raise UsageError(
            f"{cubin.name}({', '.join(argument.type for argument in cubin.signature)}) takes "
            f"{len(cubin.signature)} arguments, and got {len(kinds)}"
        )
    converters = [converter_for(argument) for argument in cubin.signature]

    def explain(args: tuple[Any, ...], device: int, stream: int) -> NoReturn:
        for i, (value, converter) in enumerate(zip(args, converters, strict=True)):
            try:
                converter.convert(value, device, stream)
            except UsageError as error:
                place = f"argument {i + 1} ({cubin.signature[i].type})"
                raise UsageError(f"{cubin.name}: {place}: {error}") from None
        raise UsageError(f"{cubin.name}: there is no device {device}")

    scope: dict[str, Any] = {
        "pack_into": _layout(cubin, converters).pack_into,
        "current_device": current_device,
        "get_stream": stream_getter(kinds),
        "stream_handle": stream_handle,
        "refusals": (UsageError, struct.error, OverflowError),
        "explain": explain,
    }
    exec(_compile(_write_pack(kinds, converters, scope)), scope)
    pack: Pack = scope["pack"]
    return pack


def _layout(cubin: Cubin, converters: list[Converter]) -> struct.Struct:
    layout, end = "<", 0
    for argument, converter in zip(cubin.signature, converters, strict=True):
        layout += f"{argument.offset - end}x{converter.format}"
        end = argument.offset + argument.size
    return struct.Struct(layout)


def _write_pack(kinds: tuple[type, ...], converters: list[Converter], scope: dict[str, Any]) -> str:
    """Fill in `_PACK`, and add to `scope` the objects that it then names."""
    device, checks, values = None, [], []
    for i, (kind, converter) in enumerate(zip(kinds, converters, strict=True)):
        name = f"a{i}"
        scope[f"type{i}"], scope[f"convert{i}"] = kind, converter.convert
        if isinstance(converter, Pointer) and is_torch_tensor(kind) and converter.alignment == 1:
            checks.append(f"{name}.get_device() == device")
            if converter.dtype:
                scope[f"dtype{i}"] = getattr(sys.modules["torch"], converter.dtype, None)
                checks.append(f"{name}.dtype is dtype{i}")
            values.append(f"{name}.data_ptr()")
        elif isinstance(converter, Struct) and kind is bytes:
            checks.append(f"len({name}) == {converter.size}")
            values.append(name)
        else:
            direct = kind in converter.direct
            values.append(name if direct else f"convert{i}({name}, device, stream)")
        if device is None and is_torch_tensor(kind):
            device = f"{name}.get_device()"
        elif device is None and is_cupy_array(kind):
            device = f"{name}.data.device_id"
    return _PACK.format(
        count=len(kinds),
        names=", ".join(f"a{i}" for i in range(len(kinds))),
        same_types=" and ".join(f"type(a{i}) is type{i}" for i in range(len(kinds))) or True,
        no_array_decides=device is None,
        device=device or "current_device()",
        checks=" and ".join(checks) or True,
        values=", ".join(values),
    )


@lru_cache(maxsize=256)
def _compile(source: str) -> CodeType:
    return compile(source, "<jitcache arguments>", "exec")

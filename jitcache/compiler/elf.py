"""Reads a kernel's parameter layout out of a cubin."""

import struct
from collections.abc import Iterator

_SECTION = struct.Struct("<I20xQQ24x")  # name, offset, size
_PARAMETER = 0x17
_LARGE_PARAMETER = 0x45  # replaces it once the parameters pass 4 KB
_RELOCATABLE = b"\1\0"  # e_type
_SIZED = 4  # the one attribute format that a payload follows


def parameter_layout(cubin: bytes, symbol: str) -> list[tuple[int, int]]:
    """Return the offset and size of each parameter. Raises ValueError for a malformed cubin."""
    layout = {}
    try:
        for attribute, payload in _attributes(_section(cubin, f".nv.info.{symbol}")):
            if attribute in (_PARAMETER, _LARGE_PARAMETER):
                ordinal, offset, packed = struct.unpack("<4xHHI", payload)
                size = packed >> 18 if attribute == _PARAMETER else packed & 0xFFFF
                layout[ordinal] = (offset, size)
        return [layout[ordinal] for ordinal in range(len(layout))]
    except (struct.error, LookupError, OverflowError) as error:
        raise ValueError(f"the cubin is malformed ({error!r})") from None


def needs_linking(cubin: bytes) -> bool:
    return cubin[16:18] == _RELOCATABLE


def _section(cubin: bytes, name: str) -> bytes:
    if not cubin.startswith(b"\x7fELF\x02\x01"):
        raise ValueError("the cubin is not a 64-bit ELF file")
    table, count, names_index = struct.unpack_from("<40xQ12xHH", cubin)
    sections = [_SECTION.unpack_from(cubin, table + i * _SECTION.size) for i in range(count)]
    names = sections[names_index][1]
    wanted = name.encode() + b"\0"
    for name_offset, offset, size in sections:
        if cubin.startswith(wanted, names + name_offset):
            return cubin[offset : offset + size]
    raise ValueError(f"the cubin has no section {name}")


def _attributes(section: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(section):
        form, attribute, size = struct.unpack_from("<BBH", section, at)
        end = at + 4 + (size if form == _SIZED else 0)
        yield attribute, section[at + 4 : end]
        at = end

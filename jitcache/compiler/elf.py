"""Reads a kernel's parameter layout, and a module's variables, out of a cubin."""

import struct
from collections.abc import Iterator

_SECTION = struct.Struct("<I20xQQ24x")  # name, offset, size
_SYMBOL = struct.Struct("<IBxH8xQ")  # name, binding and type, section, size
_VARIABLE_TYPES = (1, 13)  # STT_OBJECT, and what stands for it before linking
_VARIABLE_SECTIONS = (".nv.constant3", ".nv.global")  # __constant__ and __device__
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


def variables(cubin: bytes) -> list[tuple[str, int]]:
    """Return the symbol and size of each variable that the cubin defines."""
    homes = {
        index
        for index, (name, _, _) in enumerate(_sections(cubin))
        if name.startswith(_VARIABLE_SECTIONS)
    }
    names = _section(cubin, ".strtab")
    return [
        (_string(names, name), size)
        for name, kind, section, size in _SYMBOL.iter_unpack(_section(cubin, ".symtab"))
        if kind & 0xF in _VARIABLE_TYPES and section in homes
    ]


def needs_linking(cubin: bytes) -> bool:
    return cubin[16:18] == _RELOCATABLE


def _sections(cubin: bytes) -> list[tuple[str, int, int]]:
    """Return each section's name, offset and size."""
    if not cubin.startswith(b"\x7fELF\x02\x01"):
        raise ValueError("the cubin is not a 64-bit ELF file")
    table, count, names_index = struct.unpack_from("<40xQ12xHH", cubin)
    sections = [_SECTION.unpack_from(cubin, table + i * _SECTION.size) for i in range(count)]
    names = sections[names_index][1]
    return [(_string(cubin, names + name), offset, size) for name, offset, size in sections]


def _string(table: bytes, start: int) -> str:
    return table[start : table.index(0, start)].decode(errors="replace")


def _section(cubin: bytes, name: str) -> bytes:
    for other, offset, size in _sections(cubin):
        if other == name:
            return cubin[offset : offset + size]
    raise ValueError(f"the cubin has no section {name}")


def _attributes(section: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(section):
        form, attribute, size = struct.unpack_from("<BBH", section, at)
        end = at + 4 + (size if form == _SIZED else 0)
        yield attribute, section[at + 4 : end]
        at = end

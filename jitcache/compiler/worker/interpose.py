"""Redirects one loaded library's calls into the C library, as LD_PRELOAD would for a process.

A library calls an imported function through a slot of its global offset table. Its ELF relocations
say which slot belongs to which name, and writing another address there redirects the call.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from typing import Any

_RTLD_DI_LINKMAP = 2
_DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_JMPREL = 2, 5, 6, 23

_LINK_MAP = struct.Struct("PPP")  # l_addr, l_name, l_ld
_DYNAMIC = struct.Struct("qQ")  # Elf64_Dyn: tag, value
_RELOCATION = struct.Struct("QQq")  # Elf64_Rela: offset, symbol << 32 | type, addend
_SYMBOL = struct.Struct("I20x")  # Elf64_Sym: the offset of its name

_installed: list[Any] = []  # a callback must outlive its use


def interpose(library: ctypes.CDLL, replacements: Mapping[str, Any]) -> None:
    """Send the library's calls of these names to these ctypes callbacks."""
    libc = ctypes.CDLL(None, use_errno=True)
    for name, slot in _imports(library):
        if name in replacements:
            page = ctypes.c_void_p(slot - slot % mmap.PAGESIZE)
            if libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE):
                raise OSError(f"cannot redirect {name}: {os.strerror(ctypes.get_errno())}")
            _installed.append(callback := replacements[name])
            ctypes.c_void_p.from_address(slot).value = ctypes.cast(callback, ctypes.c_void_p).value


def _imports(library: ctypes.CDLL) -> Iterator[tuple[str, int]]:
    """Yield the name of each function that the library imports, and the address of its slot."""
    link_map = ctypes.c_void_p()
    handle = ctypes.c_void_p(library._handle)
    ctypes.CDLL("libdl.so.2").dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    base, _, dynamic = _element(_LINK_MAP, link_map.value or 0, 0)
    entries = (_element(_DYNAMIC, dynamic, index) for index in count())
    tables = dict(takewhile(lambda entry: entry[0], entries))  # the loader made these addresses
    for index in range(tables[_DT_PLTRELSZ] // _RELOCATION.size):
        offset, info, _ = _element(_RELOCATION, tables[_DT_JMPREL], index)
        (name,) = _element(_SYMBOL, tables[_DT_SYMTAB], info >> 32)
        yield ctypes.string_at(tables[_DT_STRTAB] + name).decode(), base + offset


def _element(layout: struct.Struct, array: int, index: int) -> tuple[Any, ...]:
    return layout.unpack(ctypes.string_at(array + index * layout.size, layout.size))

"""Seals NVRTC off from the machine: it sees a snapshot's files, and no clock or process id.

NVRTC has no callback for includes, so its calls into the C library are answered here. Its folders
have names that no disk has, such as `/<source>`. Should a later NVRTC read by a function that is
not replaced, it finds nothing there and the compile fails, which is the safe way to go wrong.
"""

import ctypes
import errno
import os
from ctypes import c_char_p, c_int, c_long, c_size_t, c_void_p
from typing import Any

from .files import SOURCE_FOLDER, join_label, split_label
from .interpose import interpose
from .snapshot import File, Snapshot

# `struct stat` has these fields in the same place on x86-64 and on AArch64.
_ST_INO, _ST_SIZE = 8, 48

# What NVRTC tries of its own accord: an old suffix of standard headers, and its internal files.
_NEVER_THERE = (".stdh", "__nv_nvrtc_builtin_header.h", "__nv_name_map")


def seal(nvrtc: ctypes.CDLL, snapshot: Snapshot) -> None:
    view = _View(nvrtc, snapshot)

    def callback(function: Any, result: Any, *arguments: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *arguments, use_errno=True)(function)

    stat = callback(view.stat, c_int, c_int, c_char_p, c_void_p)
    fopen = callback(view.fopen, c_void_p, c_char_p, c_char_p)
    replacements = {
        "__xstat": stat,
        "__lxstat": stat,
        "fopen": fopen,
        "fopen64": fopen,
        "getcwd": callback(_getcwd, c_void_p, c_void_p, c_size_t),
        "time": callback(_time, c_long, ctypes.POINTER(c_long)),  # for __DATE__ and __TIME__
        "getpid": callback(lambda: 1, c_int),  # before 12.9, internal symbols are named after it
    }
    interpose(nvrtc, replacements)


class _View:
    """The C library's file functions, over a snapshot."""

    def __init__(self, nvrtc: ctypes.CDLL, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._libc = nvrtc  # through which the originals are found
        self._libc.fopen.restype = self._libc.fdopen.restype = c_void_p
        self._blank = os.memfd_create("blank")
        os.utime(self._blank, (0, 0))  # a header's time enters __TIMESTAMP__ and line tables

    def stat(self, version: int, path: bytes, status: int) -> int:
        if not (file := self._find(path)):
            return -1
        self._libc["__fxstat"](version, self._blank, c_void_p(status))
        c_long.from_address(status + _ST_INO).value = file.number
        c_long.from_address(status + _ST_SIZE).value = len(file.content)
        return 0

    def fopen(self, path: bytes, mode: bytes) -> Any:
        if not mode.startswith(b"r"):  # a report that an option asked for
            return self._libc.fopen(path, mode)
        if not (file := self._find(path)):
            return None
        with open(os.memfd_create("header"), "wb") as copy:
            copy.write(file.content)
            copy.seek(0)
            return self._libc.fdopen(os.dup(copy.fileno()), mode)

    def _find(self, raw: bytes) -> File | None:
        path = os.fsdecode(raw)
        if path.startswith("/<"):
            label = join_label(*split_label(path[1:]))
        else:
            label = join_label("" if path.startswith("/") else SOURCE_FOLDER, path)
        is_file_name = label and not label.endswith(("/", *_NEVER_THERE))
        file = self._snapshot.get(label) if is_file_name else None
        if not file:
            ctypes.set_errno(errno.ENOENT)
        return file


def _getcwd(buffer: int, size: int) -> int:
    name = f"/{SOURCE_FOLDER}\0".encode()
    ctypes.memmove(buffer, name, min(size, len(name)))
    return buffer


def _time(out: Any) -> int:
    if out:
        out[0] = 0
    return 0

"""Names and reads a kernel's files, in the same way for the compiler and for a later cache hit.

A label names a file with no path of this machine. `sub/a.h` lies in the source's folder, and
`<include_dirs[0]>/b.h` in the first include folder. A header that the code itself names by an
absolute path keeps that path.
"""

import codecs
import errno
import hashlib
import os
import stat
from collections.abc import Mapping

SOURCE_FOLDER = "<source>"
MAX_BYTES = 256 * 2**20

NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)


def split_label(label: str) -> tuple[str, str]:
    """Return the name of the label's folder, and the path from there."""
    if label.startswith("<"):
        folder, _, rest = label.partition("/")
        return folder, rest
    return SOURCE_FOLDER, label


def join_label(folder: str, rest: str) -> str:
    """Only what never changes a path's meaning is tidied: `link/..` is not the same as `.`."""
    tidy = "/".join(part for part in rest.split("/") if part not in ("", "."))
    if rest.startswith("/") and not folder:
        return f"/{tidy}"
    return tidy if folder == SOURCE_FOLDER and not tidy.startswith("<") else f"{folder}/{tidy}"


def shortest_label(label: str) -> str:
    """Return the label without its `..` steps, which is the same file unless a link is in play."""
    folder, rest = split_label(label)
    return f"{folder}/{os.path.normpath(rest)}"


def locate(label: str, folders: Mapping[str, str]) -> str | None:
    """Return the label's path, or None if its folder is not among these."""
    if label.startswith("/"):
        return label
    folder, rest = split_label(label)
    return f"{folders[folder]}/{rest}" if folder in folders else None


def open_file(path: str) -> tuple[int, os.stat_result] | None:
    """Return a descriptor to close and its status, or None if no file is there.

    A folder is no file, and one that this user cannot enter holds none. Any other failure, such as
    a stale network mount, raises OSError: to take it for absence would serve another build.
    """
    try:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not hang it
    except OSError as error:
        if error.errno in NOT_THERE or (error.errno == errno.EACCES and not _is_visible(path)):
            return None
        raise
    try:
        status = os.fstat(file)
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES:
            return file, status
    except OSError:
        os.close(file)
        raise
    os.close(file)
    if stat.S_ISDIR(status.st_mode):
        return None
    if status.st_size > MAX_BYTES:
        raise OSError(errno.EFBIG, f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    raise OSError(errno.EINVAL, "it is a pipe or a device")


def _is_visible(path: str) -> bool:
    try:
        return not stat.S_ISDIR(os.stat(path).st_mode)
    except PermissionError:
        return False


def read_open(file: int) -> bytes:
    """Return the cleaned content. A file object would double the cost of a small read."""
    chunks = []
    while chunk := os.read(file, 1 << 16):
        chunks.append(chunk)
    return clean(b"".join(chunks))


def read_file(path: str) -> tuple[bytes, str] | None:
    """Return the cleaned content and the file's identity, or None as `open_file` does."""
    if not (opened := open_file(path)):
        return None
    file, status = opened
    try:
        return read_open(file), identity(status)
    finally:
        os.close(file)


def identity(status: os.stat_result) -> str:
    """What two names of one file have in common, by which `#pragma once` knows it again."""
    return f"{status.st_dev}:{status.st_ino}"


def clean(content: bytes) -> bytes:
    """Drop what editors add. It must not change a key, and NVRTC rejects some of it."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "replace").encode()
    content = content.removeprefix(codecs.BOM_UTF8)
    if b"\r" not in content or b"\0" in content:  # an object to link is no text
        return content
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

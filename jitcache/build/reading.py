"""Reads the files that people write, and names the place of each fault."""

import codecs
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pydantic import ValidationError

from ..cache.recording import RECORD_START
from ..errors import UsageError, did_you_mean

Location = Sequence[int | str]

MAX_BYTES, MAX_RECORD_BYTES = 32 * 2**20, 2**30


def read_text(path: Path, kind: str) -> str:
    """Decode UTF-8 or UTF-16, or else Windows's Western encoding, with any line ending."""
    try:
        with path.open("rb") as file:
            limit = MAX_RECORD_BYTES if RECORD_START in file.peek()[:16] else MAX_BYTES
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            content = b"" if size > limit else file.read(size or limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read the {kind} {path}: {error.strerror}") from None
    if max(size, len(content)) > limit:
        raise UsageError(f"{path} is larger than a {kind} may be: the limit is {limit >> 20} MiB")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def invalid(
    where: object, error: ValidationError, keys_at: Callable[[Location], Iterable[str]]
) -> UsageError:
    """Turn pydantic's report into one line a fault. `keys_at` gives a table's valid keys."""
    lines = []
    for fault in error.errors():
        location, message = fault["loc"], fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            key, keys = str(location[-1]), list(keys_at(location[:-1]))
            hint = did_you_mean(key, keys) or f"; the keys here are {', '.join(keys)}"
            misplaced = key in keys_at(())
            message = "it belongs above the first table" if misplaced else f"unknown key{hint}"
        lines.append(f"{where}: {_place(location) or 'the file'}: {message}")
    return UsageError("\n".join(lines))


def _place(location: Location) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)[1:]

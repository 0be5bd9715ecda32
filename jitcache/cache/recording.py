"""Records the variants that a run uses, one JSON object a line, for `jitcache prebuild`."""

import errno
import json
import logging
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from ..cubin import Cubin
from ..errors import UsageError
from ..locks import fork_safe_lock, lock_byte
from ..settings import StrPath, expand_home
from ..variant import Template

VERSION = 1

RECORD_START = b'{"jitcache"'
_NOT_CONTENT = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"  # white space, and what an editor's encoding adds
_PATIENCE = 5.0
_log = logging.getLogger("jitcache")
_lock = fork_safe_lock()
_memos: set[weakref.ref["Memo"]] = set()

active: list["Recorder"] = []
"""The recorders of the `record` blocks that are open."""


class Memo(Protocol):
    def _forget(self) -> None: ...


class Recorder:
    """Appends each variant once, however many processes share the file."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(os.path.realpath(expand_home(path)))
        self._lines: set[bytes] = set()
        self._read_to = 0
        self._warned = False

    def add(self, cubin: Cubin, template: Template | None) -> None:
        """Record a cubin that was asked for by a template, or else by name."""
        fields: dict[str, object] = {
            "jitcache": VERSION,
            "name": cubin.name,
            "params": cubin.params,
        }
        fields |= {"arch": cubin.arch, **(self._describe(template) if template else {})}
        if cubin.tuning:  # with what it was tuned on, so that a replay can tell if it is stale
            fields["winner"] = {
                it: getattr(cubin, it) for it in ("tuning", "request", "files", "search")
            }
        line = json.dumps(fields).encode()
        try:
            with _lock:
                if line not in self._lines:
                    self._append(line)
        except OSError as error:
            if not self._warned:
                self._warned = True
                _log.warning("cannot record to %s: %s", self.path, error.strerror)

    def open(self) -> BinaryIO:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        file = self.path.open("a+b")
        start = os.pread(file.fileno(), 64, 0).translate(None, _NOT_CONTENT)
        if not RECORD_START.startswith(start[: len(RECORD_START)]):
            file.close()
            raise OSError(errno.EEXIST, "it holds something else than a record")
        return file

    def _describe(self, template: Template) -> dict[str, object]:
        try:
            cwd = os.getcwd()
        except FileNotFoundError:
            cwd = "/"
        if_any = {
            "include_packages": template.include_packages,
            "structs": {it.name: it.fields for it in template.structs},
            "link": [*map(_in_real_folder, template.link)],
        }
        return {
            "entry": template.entries if template.is_module else template.entry,
            "source": template.path and _in_real_folder(template.path),
            "text": template.text,
            "defines": template.defines,
            "constants": template.constants,
            "include_dirs": [*map(os.path.realpath, template.include_dirs)],
            **{name: value for name, value in if_any.items() if value},
            "options": template.options,
            # These let a replay find the same files in another place.
            "folder": str(self.path.parent),
            "cwd": cwd,
            "package": str(Path(__file__).resolve().parent.parent),
        }

    def _append(self, line: bytes) -> None:
        with self.open() as file:
            with suppress(OSError):  # with no lock, the worst outcome is a repeated line
                lock_byte(file.fileno(), 0, _PATIENCE)
            file.seek(self._read_to)
            *whole, torn = file.read().split(b"\n")
            self._read_to = file.tell() - len(torn)
            self._lines.update(whole)
            if line not in self._lines:
                file.write(b"\n" * bool(torn) + line + b"\n")
        self._lines.add(line)


def _in_real_folder(path: str) -> str:
    folder, filename = os.path.split(path)
    return os.path.join(os.path.realpath(folder), filename)


def forget_on_start(memo: Memo) -> None:
    """Have `memo` forget its calls whenever a `record` block starts, for as long as it lives.

    Memoised calls never reach a registry. Dropping them at the start lets a block see them again,
    and costs them nothing outside one.
    """
    _memos.add(weakref.ref(memo, _memos.discard))


@contextmanager
def record(path: StrPath) -> Iterator[None]:
    """Add every variant that any thread asks for inside the block to the file at `path`.

    That is every `compile`, `specialize`, `lookup` and operator call, first or repeated.
    """
    recorder = Recorder(path)
    try:
        with _lock:
            recorder.open().close()
    except OSError as error:
        raise UsageError(f"cannot record to {path}: {error.strerror}") from None
    active.append(recorder)
    try:
        for reference in list(_memos):
            if memo := reference():
                memo._forget()
        yield
    finally:
        active.remove(recorder)

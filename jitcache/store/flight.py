"""Lets one thread of one process compile a variant, while the others wait for its result."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from ..locks import fork_safe_lock, lock_byte, unlock_byte

_guard = fork_safe_lock()
_thread_locks: WeakValueDictionary[tuple[Path, str], threading.Lock] = WeakValueDictionary()
os.register_at_fork(after_in_child=_thread_locks.clear)

# Closing any descriptor of a file drops all of the process's locks on it, so each is opened once.
_files: dict[Path, int] = {}


@contextmanager
def among_threads(folder: Path, key: str) -> Iterator[None]:
    with _guard:
        lock = _thread_locks.setdefault((folder, key), threading.Lock())
    with lock:
        yield


@contextmanager
def among_processes(folder: Path, key: str, patience: float) -> Iterator[None]:
    """Hold the key's byte of the lock file. Raises OSError if that cannot be had."""
    file, offset = _open(folder / "compile.lock"), int(key[:8], 16) >> 1
    lock_byte(file, offset, patience)
    try:
        yield
    finally:
        with suppress(OSError):
            unlock_byte(file, offset)


def _open(path: Path) -> int:
    with _guard:
        if path not in _files or not os.fstat(_files[path]).st_nlink:
            path.parent.mkdir(parents=True, exist_ok=True)
            _files[path] = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        return _files[path]

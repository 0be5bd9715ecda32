"""Locks that neither a killed process nor a forked one can leave held."""

import errno
import fcntl
import os
import threading
import time
from contextlib import AbstractContextManager

_POLL_SECONDS = 0.01

_locks = [threading.RLock()]  # the first one lets one thread fork at a time
_held: list[threading.RLock] = []


def fork_safe_lock() -> AbstractContextManager[object]:
    """Return a lock for a module to keep. `fork` waits for it, so no child sees work half done."""
    _locks.append(lock := threading.RLock())
    return lock


def _hold_all() -> None:
    for lock in _locks:
        lock.acquire()
        _held.append(lock)


def _release_all() -> None:
    for _ in range(len(_held)):
        _held.pop().release()


os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)


def lock_byte(file: int, offset: int, patience: float) -> None:
    """Take a POSIX lock, which ends with its process and which children do not inherit.

    Raises TimeoutError after `patience` seconds, and another OSError where locks do not work.
    """
    deadline = time.monotonic() + patience
    while True:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
            return
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                raise
            if time.monotonic() >= deadline:
                message = f"another process has held its lock for {patience:g} s"
                raise TimeoutError(errno.ETIMEDOUT, message) from None
        time.sleep(_POLL_SECONDS)


def unlock_byte(file: int, offset: int) -> None:
    fcntl.lockf(file, fcntl.LOCK_UN, 1, offset)

"""The cache that a fleet shares. Whatever goes wrong with it is one warning and a bounded wait."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TypeVar

from ..cubin import Cubin
from . import Found
from .atomic import replace_file
from .bucket import Bucket
from .entry import pack, unpack

T = TypeVar("T")

_log = logging.getLogger("jitcache")

_FORMAT = "v1"
_PROBE = f"{_FORMAT}/probe"
_REST_SECONDS = 60.0


class _Folder:
    def __init__(self, path: str, must_exist: bool) -> None:
        self._path, self._must_exist = Path(path), must_exist

    def read(self, name: str) -> bytes | None:
        try:
            with open(self._path / name, "rb") as file:
                return file.read(os.fstat(file.fileno()).st_size)
        except FileNotFoundError:
            if self._must_exist and not self._path.exists():
                raise OSError("there is no such folder") from None
            return None

    def write(self, name: str, data: bytes, *, unless_there: bool = False) -> None:
        replace_file(self._path / name, [data], unless_there=unless_there)


class Remote:
    """Cubins by build key, in a folder or a bucket. Nothing is touched before it is needed."""

    def __init__(self, location: str, *, read_only: bool, timeout: float) -> None:
        self.location, self.read_only = location, read_only
        self._timeout = timeout = min(timeout, threading.TIMEOUT_MAX)
        self._files = (
            Bucket(location, timeout)
            if location.startswith("s3://")
            else _Folder(location, must_exist=read_only)
        )
        self._no_reads_until = self._no_writes_until = 0.0
        self._overdue: threading.Thread | None = None
        self._first_warning = iter([True])  # of which one thread alone gets the item

    def get(self, key: str) -> Found | None:
        if time.monotonic() < self._no_reads_until:
            return None
        try:
            return unpack(key, self._in_time(lambda: self._files.read(_name(key))), "remote")
        except ValueError as error:
            self._warn(f"is damaged ({error})")
        except OSError as error:
            self._no_reads_until = self._no_writes_until = time.monotonic() + _REST_SECONDS
            self._warn(f"cannot be read ({error})")
        return None

    def put(self, key: str, cubin: Cubin, seconds: float) -> None:
        if self.read_only or time.monotonic() < self._no_writes_until:
            return
        try:
            self._in_time(lambda: self._files.write(_name(key), pack(key, cubin, seconds)))
        except OSError as error:
            self._no_writes_until = time.monotonic() + _REST_SECONDS
            self._warn(f"cannot be written ({error})")

    def put_first(self, key: str, cubin: Cubin, seconds: float) -> Found | None:
        """Store the cubin unless another node has stored one, and return what is there now."""
        if self.read_only or time.monotonic() < self._no_writes_until:
            return None
        record = pack(key, cubin, seconds)
        with suppress(OSError):  # another came first, or else what follows will warn
            self._in_time(lambda: self._files.write(_name(key), record, unless_there=True))
        if not (first := self.get(key)):  # it is damaged, or this store has no conditional write
            self.put(key, cubin, seconds)
        return first

    def probe(self) -> None:
        """Read, and write if that is allowed. Raises OSError."""
        self._in_time(lambda: self._files.read(_PROBE))
        if not self.read_only:
            self._in_time(lambda: self._files.write(_PROBE, b"written by jitcache doctor\n"))

    def _in_time(self, request: Callable[[], T]) -> T:
        """Run it in a thread that can be left behind: nothing interrupts a hung file system."""
        if self._overdue and self._overdue.is_alive():
            raise TimeoutError("an earlier request still has no answer")
        outcome: SimpleQueue[T | Exception] = SimpleQueue()

        def run() -> None:
            try:
                outcome.put(request())
            except Exception as error:
                outcome.put(error)

        thread = threading.Thread(target=run, name="jitcache-remote", daemon=True)
        try:
            thread.start()
            result = outcome.get(timeout=self._timeout)
        except RuntimeError as error:  # at the limit of threads, or as Python exits
            raise OSError(error) from None
        except Empty:
            self._overdue = thread
            raise TimeoutError(
                f"no answer in {self._timeout:g} s, the limit of JITCACHE_REMOTE_TIMEOUT"
            ) from None
        if isinstance(result, Exception):
            raise OSError(getattr(result, "strerror", None) or str(result) or repr(result))
        return result

    def _warn(self, fault: str) -> None:
        _log.log(
            logging.WARNING if next(self._first_warning, False) else logging.DEBUG,
            "the remote %s %s: kernels still run, but may be compiled again; see `jitcache doctor`",
            self.location,
            fault,
        )


def _name(key: str) -> str:
    return f"{_FORMAT}/{key[:2]}/{key}"

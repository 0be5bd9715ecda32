"""diskcache's database, made safe to kill, damage, fork and mount read-only.

diskcache creates it and makes every change to the entries. Reads use a plain connection, because
opening a `diskcache.Cache` writes, takes milliseconds, and fails on a full or read-only disk.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..locks import fork_safe_lock

PATIENCE = 10.0  # seconds to wait for another process's transaction
EMPTY_BYTES = 48 * 1024

_SETTINGS = {
    "disk_min_file_size": 2**62,  # values stay in their rows, so that a kill orphans no file
    "sqlite_journal_mode": "delete",  # unlike "wal", it can be read without writing
    "sqlite_mmap_size": 0,  # a mapped file that is truncated ends the process
    "sqlite_synchronous": 0,  # checksums catch what a power cut leaves
    "sqlite_auto_vacuum": 1,
    "sqlite_cache_size": 256,
    "eviction_policy": "none",  # diskcache's LRU turns each read into a transaction
    "cull_limit": 0,
    "tag_index": 1,
}
_ROW_OF_KEY = "SELECT rowid FROM Cache WHERE key = ? AND raw = 1"
_NOT_DAMAGE = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_NOLFS,
    sqlite3.SQLITE_PERM,
)

_lock = fork_safe_lock()  # SQLite's state must not be copied in the middle of a statement


class Damaged(Exception):
    """The database is not as diskcache left it."""


class Locked(OSError):
    """Another process is stuck in a transaction, or the file system has no locks."""


class Database:
    """Every failure is either Damaged, or an OSError that blames the disk or its locks."""

    def __init__(self, folder: Path, read_only: bool) -> None:
        self.path = folder / "cache.db"
        self._filename = str(self.path)  # each read asks for its status, and a Path is slower
        self._read_only = read_only
        self._identity: tuple[int, int] | None = None
        self._reader: sqlite3.Connection | None = None
        self._writer: Any = None

    def select(self, query: str, *values: object) -> list[Any]:
        with _lock:
            try:
                reader = self._connect()
                return reader.execute(query, values).fetchall() if reader else []
            except (sqlite3.Error, ValueError, MemoryError) as error:
                if str(error).startswith("no such table"):  # its creator is at work, or was killed
                    return []
                raise self._classify(error) from None

    def read_blob(self, key: str) -> bytes | None:
        """Read a value straight into its result. A query would copy it twice more."""
        with _lock:
            try:
                if not (reader := self._connect()):
                    return None
                reader.execute("BEGIN")  # so that no other process removes the row in between
                try:
                    for (row,) in reader.execute(_ROW_OF_KEY, (key,)).fetchall():
                        with reader.blobopen("Cache", "value", row, readonly=True) as blob:
                            return blob.read()
                    return None
                finally:
                    reader.rollback()
            except (sqlite3.Error, ValueError, MemoryError) as error:
                raise self._classify(error) from None

    def execute(self, statement: str, *values: object) -> None:
        """Change a table that is not diskcache's."""
        self._require_writable()
        self.select(statement, *values)

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        """Yield a `diskcache.Cache`, whose changes are made all together or not at all."""
        self._require_writable()
        with _lock:
            try:
                writer = self._open_writer()
                with writer.transact():
                    yield writer
            except BaseException as error:
                self._close_writer()  # ends a transaction whose commit failed
                if isinstance(error, OSError) or not isinstance(error, Exception):
                    raise
                if isinstance(error, ImportError):  # the installation's fault, and not the file's
                    raise OSError(str(error)) from None
                raise self._classify(error) from None

    def discard(self) -> None:
        """Delete the damaged file, unless another process has replaced it already."""
        self._require_writable()
        with _lock:
            if self._identity == self._identify():
                for suffix in ("", "-journal", "-wal", "-shm"):
                    Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0

    def _require_writable(self) -> None:
        if self._read_only:
            raise OSError("a frozen process writes nothing")

    def _identify(self) -> tuple[int, int] | None:
        try:
            return os.getpid(), os.stat(self._filename).st_ino
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _connect(self) -> sqlite3.Connection | None:
        """Return a connection that this process made to the file that is there now."""
        identity = self._identify()
        if identity != self._identity:
            self._close_writer()
            if self._reader:
                self._reader.close()
            self._identity = self._reader = None
            if identity:
                # Only a connection that may write can roll back what a killed writer left.
                uri = f"{self.path.as_uri()}?mode={'ro' if self._read_only else 'rw'}"
                self._reader = sqlite3.connect(
                    uri, PATIENCE, isolation_level=None, check_same_thread=False, uri=True
                )
                self._identity = identity
        return self._reader

    def _open_writer(self) -> Any:
        from .raw_cache import open_cache  # a process that only hits never imports diskcache

        if self._identify() is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                self.path.touch(exist_ok=False)  # SQLite would withhold the group's write bit
        reader = self._connect()
        if self._writer is None:
            if reader:  # find a stuck lock here, since diskcache waits minutes for one
                reader.execute("PRAGMA journal_mode = delete")  # in WAL mode, this reader is one
                reader.execute("BEGIN EXCLUSIVE")
                reader.execute("ROLLBACK")
            self._writer = open_cache(self.path.parent, timeout=PATIENCE, **_SETTINGS)
        return self._writer

    def _close_writer(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _classify(self, error: BaseException) -> Exception:
        if isinstance(error.__context__, sqlite3.Error):  # diskcache hides it, or failed to undo
            error = error.__context__
        code = getattr(error, "sqlite_errorcode", 0)
        if code & 0xFF == sqlite3.SQLITE_BUSY:
            return Locked(str(error))
        if code == sqlite3.SQLITE_READONLY:  # from the file's mode, or a flipped header byte
            damaged = not self._read_only and os.access(self.path, os.W_OK, effective_ids=True)
        else:
            damaged = code & 0xFF not in (*_NOT_DAMAGE, sqlite3.SQLITE_READONLY)
        return Damaged(str(error)) if damaged else OSError(str(error))

"""The node's cache of compiled variants. A failing cache is one warning; a damaged one mends."""

import logging
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..cubin import NAME_BYTES, Cubin, peek_name
from . import Found, flight
from .database import EMPTY_BYTES, PATIENCE, Damaged, Database, Locked
from .entry import CUBIN_OFFSET, pack, seal, unpack, unseal
from .usage import UsageLog

_log = logging.getLogger("jitcache")

_NAME = "name:"  # starts the rows that lead from a name key to the latest build's key
_PTX_TABLE = "CREATE TABLE IF NOT EXISTS Ptx (cubin TEXT PRIMARY KEY, entry TEXT, text BLOB)"
_ROWS_A_QUERY = 100
_LARGE_BYTES = 256 * 1024  # from here on, copies cost more than a second query
_AFTER_EVICTION = 0.9  # of the cap, so that a full cache does not evict on every store


class Entry(NamedTuple):
    """What is known of an entry without reading it."""

    key: str
    name: str | None  # None where it is damaged
    size: int
    used: float  # when it was last stored or hit


def _link(row: str, key: str) -> bytes:
    return seal(row, key.encode())


@cache
def _query(keys: int) -> str:
    """Select each key's position, with its value or, for a large one, NULL."""
    small = "ifnull(CAST(value AS BLOB), x'')"
    value = f"CASE WHEN length(value) > {_LARGE_BYTES} THEN NULL ELSE {small} END"
    row = f"SELECT {{}}, {value} FROM Cache WHERE key = ? AND raw = 1"
    return " UNION ALL ".join(map(row.format, range(keys)))


class DiskStore:
    """Cubins by build key. With `read_only`, no file is created or changed."""

    def __init__(self, folder: Path, max_size: int, *, read_only: bool = False) -> None:
        self.folder, self.max_size = folder, max_size
        self._read_only = read_only
        self._database = Database(folder, read_only)
        self._usage = UsageLog(folder)
        self._resting_until = 0.0
        self._failing = self._warned = False
        self._damaged_keys: set[str] = set()

    def get(self, key: str, name: str | None = None) -> Found | None:
        """Return the build with this key, and whether it is the latest of the name key `name`."""
        row = _NAME + (name or "")
        try:
            records = self._read(key, row)
        except (Damaged, OSError) as error:
            self._recover(error)
            return None
        found = self._unpack(key, records.get(key))
        is_latest = records.get(row) == _link(row, key)
        return found and Found(found.cubin, key, found.seconds, is_latest)

    def get_by_name(self, name: str) -> Found | None:
        """Return the build that was last stored or hit under this name key."""
        row, key = _NAME + name, ""
        with self._tolerating_failure(), suppress(ValueError):  # a hit by source mends the row
            key = str(unseal(row, self._read(row).get(row, b"")), "utf-8")
        return self.get(key) if key else None

    def make_latest(self, key: str, name: str) -> None:
        row = _NAME + name
        if not self._read_only:
            with self._tolerating_failure():
                if self._read(row).get(row) != _link(row, key):
                    self._write(key, {row: _link(row, key)})

    def touch(self, keys: Iterable[str]) -> None:
        """Count these entries as used now, for eviction."""
        for key in () if self._read_only else keys:
            self._usage.add("used", key=key)

    def ptx(self, cubin: Cubin) -> str | None:
        """Return the PTX that a cubin was made from, if it was compiled for this cache."""
        query = "SELECT CAST(text AS BLOB) FROM Ptx WHERE cubin = ?"
        with self._tolerating_failure(), suppress(ValueError, TypeError, zlib.error):
            for (record,) in self._database.select(query, cubin.key):
                return zlib.decompress(unseal(cubin.key, record)).decode()
        return None

    def put(self, key: str, cubin: Cubin, seconds: float, ptx: str = "") -> None:
        row = _NAME + cubin.name_key
        self._write(key, {key: pack(key, cubin, seconds), row: _link(row, key)})
        if ptx and not self._failing:  # apart from the entry, so that no hit has to read it
            record = seal(cubin.key, zlib.compress(ptx.encode()))
            with self._tolerating_failure():
                self._database.execute(_PTX_TABLE)
                self._database.execute("REPLACE INTO Ptx VALUES (?, ?, ?)", cubin.key, key, record)
        if self.size() > self.max_size:
            with self._tolerating_failure():
                entries = self.entries()
                doomed = self.beyond(entries, int(self.max_size * _AFTER_EVICTION))
                self.remove(entry.key for entry in doomed if entry.key != key)

    @contextmanager
    def building(self, key: str, patience: float) -> Iterator[None]:
        """Wait until no other thread or process builds this key; where locks fail, go ahead."""
        with flight.among_threads(self.folder, key), ExitStack() as held:
            if not self._failing:  # or there would be no result to wait for
                with self._tolerating_failure():
                    held.enter_context(flight.among_processes(self.folder, key, patience))
            yield

    def scan(self, wanted: Callable[[str], bool]) -> Iterator[Cubin]:
        """Yield the sound entries whose name is wanted."""
        with self._tolerating_failure():
            keys = [entry.key for entry in self.entries() if entry.name and wanted(entry.name)]
            for start in range(0, len(keys), _ROWS_A_QUERY):
                for key, record in self._read(*keys[start : start + _ROWS_A_QUERY]).items():
                    if found := self._unpack(key, record):
                        yield found.cubin

    # What follows is for upkeep, and raises Damaged or OSError.

    def size(self) -> int:
        return self._database.size()

    def entries(self) -> list[Entry]:
        """Return every entry, the most recently used first."""
        rows = self._database.select(
            "SELECT CAST(key AS TEXT), CAST(substr(value, ?, ?) AS BLOB), length(value), "
            "CAST(store_time AS REAL) FROM Cache WHERE CAST(key AS TEXT) NOT LIKE ?",
            1 + CUBIN_OFFSET,
            NAME_BYTES,
            f"{_NAME}%",
        )
        usage = self._usage.read()
        entries = (
            Entry(key, peek_name(head or b""), size or 0, max(stored or 0, usage.last_use(key)))
            for key, head, size, stored in rows
        )
        return sorted(entries, key=lambda entry: entry.used, reverse=True)

    def beyond(self, entries: Sequence[Entry], size: int) -> Sequence[Entry]:
        """Return the tail of `entries` that must go for the rest to fit a file of this size."""
        total = sum(entry.size for entry in self.entries()) or 1
        room = (size - EMPTY_BYTES) * total / max(self.size() - EMPTY_BYTES, total)
        for position, entry in enumerate(entries):
            room -= entry.size
            if room < -0.5:
                return entries[position:]
        return []

    def remove(self, keys: Iterable[str]) -> None:
        with self._database.transaction() as cache:
            for key in keys:
                cache.delete(key)
                cache.evict(key)  # the names that lead to it
        self._database.execute("DELETE FROM Ptx WHERE entry NOT IN (SELECT key FROM Cache)")
        self._usage.fold(keep=[entry.key for entry in self.entries()])

    def faults(self) -> dict[str, str]:
        """Check everything, and return what is wrong with each damaged entry, by its key."""
        for (verdict,) in self._database.select("PRAGMA integrity_check(1)"):
            if verdict != "ok":
                raise Damaged(" ".join(verdict.split()))
        faults = {}
        for entry in self.entries():
            try:
                unpack(entry.key, self._read(entry.key).get(entry.key), "disk")
            except ValueError as error:
                faults[entry.key] = str(error)
        return faults

    def discard(self) -> None:
        self._database.discard()

    def _unpack(self, key: str, record: bytes | None) -> Found | None:
        try:
            return unpack(key, record, "disk")
        except ValueError as error:
            if key not in self._damaged_keys:
                self._damaged_keys.add(key)
                _log.warning("ignoring a damaged entry of the cache in %s: %s", self.folder, error)
            return None

    def _read(self, *keys: str) -> dict[str, bytes]:
        """Return the rows that exist, from one query: its locks are most of its cost."""
        if self._resting_until and time.monotonic() < self._resting_until:
            return {}
        rows = self._database.select(_query(len(keys)), *keys)
        records = {}
        for position, small in rows:
            record = self._database.read_blob(keys[position]) if small is None else small
            if record is not None:
                records[keys[position]] = record
        return records

    def _write(self, tag: str, rows: dict[str, bytes]) -> None:
        for _ in range(2):  # the second time, into the database that replaces a damaged one
            if time.monotonic() < self._resting_until:
                return
            with self._tolerating_failure():
                with self._database.transaction() as cache:
                    if tag in rows:
                        cache.evict(tag)  # the names that led to what lay under this key before
                    for key, value in rows.items():
                        cache.set(key, value, tag=None if key == tag else tag)
                self._confirm(rows)
                self._failing = False
                return

    def _confirm(self, keys: Iterable[str]) -> None:
        """Some damage lets a write succeed and still be lost; that must not go on for ever."""
        try:
            for key, record in self._read(*keys).items():
                unseal(key, record)
        except ValueError:
            raise Damaged("it does not return what was stored") from None

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except (Damaged, OSError) as error:
            self._recover(error)

    def _recover(self, error: Exception) -> None:
        if isinstance(error, Damaged) and not self._read_only:
            try:
                self.discard()
                _log.warning("the cache in %s was damaged (%s) and starts anew", self.folder, error)
                return
            except OSError as refusal:
                error = refusal
        if isinstance(error, Locked):  # do not wait for a stuck process on every request
            self._resting_until = time.monotonic() + 6 * PATIENCE
        self._failing = True
        if not self._warned:
            self._warned = True
            _log.warning(
                "the cache in %s is not usable (%s): kernels still run, but may be compiled "
                "again; see `jitcache doctor`",
                self.folder,
                error,
            )

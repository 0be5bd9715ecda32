"""The node's cache of compiled variants, on diskcache."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diskcache

from ..cubin import Cubin, name_key

_log = logging.getLogger("jitcache")

_NAME = "name:"  # starts the rows that lead from a name key to the latest build's key


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    """Refuses to unpickle, whatever a row of the database says."""

    def get(self, key: Any, raw: bool) -> Any:
        return key if raw else None

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> Any:
        if mode not in (diskcache.core.MODE_RAW, diskcache.core.MODE_BINARY):
            return None
        return super().fetch(mode, filename, value, read)


class DiskStore:
    """Cubins by build key. A damaged entry is a miss; a failing cache is one warning."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._cache: diskcache.Cache | None = None
        self._warned = False

    def exists(self) -> bool:
        return self._cache is not None or (self.directory / diskcache.core.DBNAME).exists()

    def get(self, key: str) -> Cubin | None:
        record = self._get(key)
        try:
            return Cubin.from_bytes(record, "disk") if isinstance(record, bytes) else None
        except ValueError as error:
            _log.warning("ignoring a damaged entry of %s: %s", self.directory, error)
            return None

    def get_by_name(self, name: str) -> Cubin | None:
        """Return the cubin that `remember_name` last saw under this name key."""
        key = self._get(_NAME + name)
        return self.get(key) if isinstance(key, str) else None

    def put(self, key: str, cubin: Cubin) -> None:
        with self._tolerating_failure():
            self._open().set(key, cubin.to_bytes())

    def remember_name(self, key: str, cubin: Cubin) -> None:
        row = _NAME + name_key(cubin.name, cubin.params, cubin.arch)
        if self._get(row) != key:
            with self._tolerating_failure():
                self._open().set(row, key)

    def __iter__(self) -> Iterator[Cubin]:
        keys = list(self._open()) if self.exists() else []
        for key in keys:
            if isinstance(key, str) and not key.startswith(_NAME) and (cubin := self.get(key)):
                yield cubin

    def _get(self, key: str) -> object:
        with self._tolerating_failure():
            if self.exists():
                return self._open().get(key)
        return None

    def _open(self) -> diskcache.Cache:
        if self._cache is None:
            self._cache = diskcache.Cache(self.directory, disk=_BytesOnly)
        return self._cache

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, diskcache.Timeout) as error:
            if not self._warned:
                self._warned = True
                _log.warning("the cache in %s is not usable: %s", self.directory, error)

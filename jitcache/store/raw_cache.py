"""A diskcache that trusts nothing in its database."""

from pathlib import Path
from typing import Any, NoReturn

import diskcache


class _RowsOnly(diskcache.Disk):  # type: ignore[misc]
    """Whatever a row says, nothing is unpickled and no file is read or removed."""

    def get(self, key: Any, raw: bool) -> NoReturn:
        raise TypeError("keys are not read through diskcache")

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> NoReturn:
        raise TypeError("values are not read through diskcache")

    def remove(self, file_path: str) -> None:
        """Values are kept in their rows, so a row that names a file is damaged."""


class _Patient(diskcache.Cache):  # type: ignore[misc]
    def create_tag_index(self) -> None:
        """While it opens, diskcache has no timeout, and this one statement is not retried."""
        if self.timeout:
            super().create_tag_index()


def open_cache(folder: Path, **settings: object) -> Any:
    cache = _Patient(folder, disk=_RowsOnly, **settings)
    cache.create_tag_index()
    return cache

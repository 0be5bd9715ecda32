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


def open_cache(folder: Path, **settings: object) -> Any:
    return diskcache.Cache(folder, disk=_RowsOnly, **settings)

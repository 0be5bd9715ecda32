"""Where in a cache directory this host keeps its files."""

import os
import re
from functools import cache
from pathlib import Path

from ..mounts import is_on_network, read_system_file


def host_folder(directory: Path, host: str | None) -> Path:
    """SQLite must not be shared between hosts, so on a network file system each has a folder."""
    if host is None and is_on_network(directory):
        host = _this_host()
    return directory / "hosts" / host if host else directory


@cache
def _this_host() -> str:
    name = f"{os.uname().nodename}-{read_system_file('/etc/machine-id').strip()[:8]}"
    return re.sub(r"[^\w.\-]", "_", name).strip("-.") or "host"

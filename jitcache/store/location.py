"""Where in a cache directory this host keeps its files."""

import os
import re
from functools import cache
from pathlib import Path

_NETWORK = re.compile(
    r"nfs\d?|cifs|smb\w*|lustre|gpfs|ceph|beegfs|wekafs|panfs|glusterfs|afs|gfs2|ocfs2|virtiofs"
    r"|fuse(\.(?!fuse-overlayfs).*)?"
)


def host_folder(directory: Path, host: str | None) -> Path:
    """SQLite must not be shared between hosts, so on a network file system each has a folder."""
    if host is None and _NETWORK.fullmatch(file_system(directory)):
        host = _this_host()
    return directory / "hosts" / host if host else directory


def file_system(directory: Path) -> str:
    """Return the type of the file system that holds the directory, or will."""
    inside = os.path.join(os.path.realpath(directory), "")
    mounts = [mount for mount in _mounts() if inside.startswith(mount[0])]
    return max(reversed(mounts), key=lambda mount: len(mount[0]), default=("", "unknown"))[1]


def _mounts() -> list[tuple[str, str]]:
    rows = (line.split(" ") for line in _read("/proc/self/mounts").split("\n") if line)
    return [(_unescape(row[1]).rstrip("/") + "/", row[2]) for row in rows]


def _unescape(path: str) -> str:
    return (
        re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path) if "\\" in path else path
    )


@cache
def _this_host() -> str:
    name = f"{os.uname().nodename}-{_read('/etc/machine-id').strip()[:8]}"
    return re.sub(r"[^\w.\-]", "_", name).strip("-.") or "host"


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError:
        return ""

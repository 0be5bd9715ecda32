"""What kind of file system a path is on."""

import os
import re

_NETWORK = re.compile(
    r"nfs\d?|cifs|smb\w*|lustre|gpfs|ceph|beegfs|wekafs|panfs|glusterfs|afs|gfs2|ocfs2|virtiofs"
    r"|fuse(\.(?!fuse-overlayfs).*)?"
)


def is_on_network(path: str | os.PathLike[str]) -> bool:
    return bool(_NETWORK.fullmatch(file_system(path)))


def file_system(path: str | os.PathLike[str]) -> str:
    """Return the type of the file system that holds the path, or will."""
    inside = os.path.join(os.path.realpath(path), "")
    mounts = [mount for mount in _mounts() if inside.startswith(mount[0])]
    return max(reversed(mounts), key=lambda mount: len(mount[0]), default=("", "unknown"))[1]


def _mounts() -> list[tuple[str, str]]:
    rows = (line.split(" ") for line in read_system_file("/proc/self/mounts").split("\n") if line)
    return [(_unescape(row[1]).rstrip("/") + "/", row[2]) for row in rows]


def _unescape(path: str) -> str:
    return (
        re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path) if "\\" in path else path
    )


def read_system_file(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError:
        return ""

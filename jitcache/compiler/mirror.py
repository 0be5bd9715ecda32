"""Shows the compiler clean copies of headers that were saved in a form that it cannot read.

NVRTC reads headers from disk itself, and rejects a byte-order mark, UTF-16 and lone CRs.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def mirrored(cwd: str, folders: Iterable[str], copies: Mapping[str, bytes]) -> Iterator[str]:
    """Yield the twin of `cwd` in a tree of links to everything but the files in `copies`.

    `folders` are those that a relative path may climb out of, which a link would lead astray.
    """
    if not copies:
        yield cwd
        return
    with tempfile.TemporaryDirectory(prefix="jitcache-") as root:
        named = (cwd, *folders, *map(os.path.dirname, copies))
        twinned = {Path(folder).resolve() for folder in named}
        twinned |= {parent for folder in twinned for parent in folder.parents}
        for folder in twinned:
            os.makedirs(f"{root}{folder}", exist_ok=True)
        for path, content in copies.items():
            Path(f"{root}{Path(path).parent.resolve()}", Path(path).name).write_bytes(content)
        for folder in twinned:
            with suppress(OSError):  # one that is missing, or cannot be listed
                _link_the_rest(folder, root, twinned)
        yield root + os.path.realpath(cwd)


def _link_the_rest(folder: Path, root: str, twinned: set[Path]) -> None:
    for path in folder.iterdir():
        target = os.path.realpath(path)
        with suppress(FileExistsError):
            os.symlink(root + target if Path(target) in twinned else target, f"{root}{path}")

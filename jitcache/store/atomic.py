"""Replaces a file so that no reader, and no crash, ever sees a part of it."""

import fcntl
import glob
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def replace_file(path: Path, pieces: Iterable[bytes], *, unless_there: bool = False) -> None:
    """A link to the file stays a link, and the file keeps its mode.

    With `unless_there`, all but the first of several writers get FileExistsError.
    """
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(path)
    draft = path.parent / f".{path.name}.{os.urandom(4).hex()}.tmp"
    try:
        with draft.open("xb") as file:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)  # shows that its writer is alive
            with suppress(OSError):
                shutil.copymode(path, draft)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
            (os.link if unless_there else os.replace)(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(path: Path) -> None:
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.tmp"):
        with suppress(OSError), draft.open("r+b") as file:
            if draft.stat().st_size:  # an empty one may be about to be locked
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()

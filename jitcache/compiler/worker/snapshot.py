"""The files of one compile: each is read once, and every place that was tried is noted."""

from typing import NamedTuple, TypedDict

from .files import checksum, locate, read_file, shortest_label, split_label


class Tree(TypedDict):
    """Where the worker finds files."""

    texts: dict[str, tuple[str, str]]  # content and identity by shortest label, not from the disk
    folders: dict[str, str]  # paths by name
    toolchain: dict[str, list[str] | None]  # the compiler's folders, and which entries are its own


class File(NamedTuple):
    content: bytes
    number: int  # the same for all names of one file


Reading = tuple[str, str] | None
"""A file's checksum and identity, or None where there was no file."""


class Snapshot:
    """Grows as the compiler asks. What it has answered never changes, whatever is saved meanwhile.

    `readings` is all that the cubin can depend on, apart from the toolchain, which has a version.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._files: dict[str, File | None] = {}
        self._numbers: dict[object, int] = {}
        self.readings: dict[str, Reading] = {}
        self.unreadable: str | None = None
        """The first I/O error, which voids the compile."""

    def get(self, label: str) -> File | None:
        if label not in self._files:
            self._files[label] = self._take(label)
        return self._files[label]

    def _take(self, label: str) -> File | None:
        folder, rest = split_label(label)
        of_toolchain = folder in self._tree["toolchain"]
        own = self._tree["toolchain"].get(folder)
        found = self._read(label) if own is None or rest.partition("/")[0] in own else None
        if not of_toolchain:
            self.readings[label] = found and (checksum(found[0]), found[1])
        if not found:
            return None
        same_file = self.readings.get(label) or ("toolchain", found[1])
        return File(found[0], self._numbers.setdefault(same_file, len(self._numbers) + 1))

    def _read(self, label: str) -> tuple[bytes, str] | None:
        if given := self._tree["texts"].get(shortest_label(label)):
            text, identity = given
            return text.encode(errors="surrogateescape"), identity
        path = locate(label, self._tree["folders"])
        try:
            return read_file(path) if path else None
        except OSError as error:
            self.unreadable = self.unreadable or f"cannot read {path}: {error.strerror}"
            return None

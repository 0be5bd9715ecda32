"""A kernel's files as they are now, to hold a stored build against. Needs no compiler."""

import errno
import os
import stat
import time
from collections.abc import Mapping
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from ..cubin import Cubin
from ..errors import UsageError
from ..mounts import is_on_network
from ..variant import Template
from . import packages
from .worker import files
from .worker.files import SOURCE_FOLDER
from .worker.snapshot import Reading

# What the compiler can find at a place, besides a file's checksum.
NOTHING, FOLDER, SAME_AS, UNREADABLE = "", "a folder", "=", "unreadable"

_SETTLED_NS = 2 * 10**9  # an edit within the file system's clock tick would keep its times
_MAX_REMEMBERED = 50_000

_remembered: dict[str, tuple[tuple[int, ...], Reading]] = {}  # by path, with the file's status
_is_local: dict[int, bool] = {}  # by device


class Seen(NamedTuple):
    """What a compile found, as a Cubin's fields of these names have it."""

    files: dict[str, str]
    search: dict[str, str] | None


class Sources:
    """Each place is looked at once, so make a new one to see later edits."""

    def __init__(self, template: Template) -> None:
        """Read the source. Raises FileNotFoundError if it is not there."""
        self.template = template
        self.filename = template.filename
        self.folders = {f"<include_dirs[{i}]>": it for i, it in enumerate(template.include_dirs)}
        """The project's search path: each folder's name in labels, and its path."""
        self._readings: dict[str, Reading] = {}
        if template.path is None:
            self.text: bytes | None = files.clean(os.fsencode(template.text or ""))
            self._readings[self.filename] = (files.checksum(self.text), "text")
        else:
            self.text = None
            self.folders = {SOURCE_FOLDER: os.path.dirname(template.path), **self.folders}
        self._paths: dict[str, str | None] = {**self.folders}  # with the packages, once asked for
        self.linked: dict[str, str] = {}
        """The paths of the files that a module is linked with, by label."""
        for i, path in enumerate(template.link):
            self._paths[f"<link[{i}]>"], name = os.path.split(path)
            self.linked[f"<link[{i}]>/{name}"] = path
        source = self._reading(self.filename)
        if source is None:
            raise FileNotFoundError(template.path)
        self.checksum = source[0]
        self.outline = (self.filename, self.checksum, *self.folders, *template.include_packages)
        """The source, and the shape of the search path: all that is known without a compile."""

    def path(self, label: str) -> str | None:
        if label[0] != "<":
            return files.locate(label, self.folders)
        name, _, rest = label.partition("/")
        if name not in self._paths:
            self._paths[name] = (
                packages.find_folder(name) if name in packages.FOLDER_NAMES else None
            )
        folder = self._paths[name]
        return folder and f"{folder}/{rest}"

    def read(self, label: str) -> tuple[bytes, str] | None:
        """Return a file's content and identity."""
        if self.text is not None and label == self.filename:
            return self.text, "text"
        path = self.path(label)
        try:
            return files.read_file(path) if path else None
        except OSError as error:
            raise _unreadable(path, error) from None

    @classmethod
    def if_there(cls, template: Template) -> "Sources | None":
        try:
            return cls(template)
        except FileNotFoundError:
            return None

    def match(self, cubin: Cubin | Seen) -> bool:
        """Whether the cubin's compile found what is there now."""
        return not self.changes(cubin)

    def changes(self, cubin: Cubin | Seen) -> dict[str, str]:
        """Return what is there now, for each place at which the cubin's compile found otherwise.

        An unreadable file raises UsageError, unless another change has ruled the cubin out.
        """
        if not cubin.search and cubin.files == {self.filename: self.checksum}:
            return {}
        changes, error = {}, None
        first_names: dict[Reading, str] = {}
        for label, then in chain(cubin.files.items(), (cubin.search or {}).items()):
            try:
                now = self._folder(label) if label[-1] == "/" else self._file(label, first_names)
            except UsageError as unreadable:
                now, error = UNREADABLE, error or unreadable
            if now != then:
                changes[label] = now
        if error and set(changes.values()) == {UNREADABLE}:
            raise error
        return changes

    def summarise(self, readings: Mapping[str, Reading]) -> tuple[dict[str, str], dict[str, str]]:
        """Turn what a compile read into a cubin's `files` and `search`."""
        found: dict[str, str] = {}
        search: dict[str, str] = {}
        first_names: dict[Reading, str] = {}
        for label, reading in readings.items():
            if reading is None:
                search[self._missing_folder(label) or label] = NOTHING
            elif (first := first_names.setdefault(reading, label)) == label:
                found[label] = reading[0]
            else:
                search[label] = SAME_AS + first
        return found, search

    def _file(self, label: str, first_names: dict[Reading, str]) -> str:
        reading = self._reading(label)
        if reading is None:
            return NOTHING
        first = first_names.setdefault(reading, label)
        return reading[0] if first == label else SAME_AS + first

    def _reading(self, label: str) -> Reading:
        if label not in self._readings:
            path = self.path(label)
            try:
                self._readings[label] = _checksum_file(path) if path else None
            except OSError as error:
                raise _unreadable(path, error) from None
        return self._readings[label]

    def _folder(self, label: str) -> str:
        if label not in self._readings:
            path = self.path(label)
            try:
                is_there = path is not None and stat.S_ISDIR(os.stat(path).st_mode)
            except OSError as error:
                if error.errno not in (*files.NOT_THERE, errno.EACCES):
                    raise _unreadable(path, error) from None
                is_there = False
            self._readings[label] = (FOLDER, label) if is_there else None
        return FOLDER if self._readings[label] else NOTHING

    def _missing_folder(self, label: str) -> str | None:
        """Return the outermost folder on the way to a label that is not there.

        One look at it then stands for the hundreds of a library's headers that were tried in it.
        """
        start = label.find("/") + 1 if label[0] in "</" else 0
        while end := label.find("/", start) + 1:
            if self._folder(label[:end]) == NOTHING:
                return label[:end]
            start = end
        return None


def _checksum_file(path: str) -> Reading:
    """Hash a file once for as long as its status stays the same."""
    mark, reading = _remembered.get(path, (None, None))
    if mark and _status_is_fresh(mark[0], path):
        try:
            if _mark(os.stat(path)) == mark:
                return reading
        except OSError:  # opening it says what this means
            pass
    if not (opened := files.open_file(path)):
        return None
    file, status = opened
    try:
        if _mark(status) == mark:
            return reading
        settled = time.time_ns() - max(status.st_ctime_ns, status.st_mtime_ns) > _SETTLED_NS
        reading = files.checksum(files.read_open(file)), files.identity(status)
    finally:
        os.close(file)
    if settled:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[path] = _mark(status), reading
    return reading


_mark = attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


def _status_is_fresh(device: int, path: str) -> bool:
    """A network file system asks its server when a file is opened, but not for every `stat`."""
    if device not in _is_local:
        _is_local[device] = not is_on_network(path)
    return _is_local[device]


def _unreadable(path: str | None, error: OSError) -> UsageError:
    return UsageError(f"cannot read {path}: {error.strerror}")

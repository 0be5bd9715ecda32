"""Finds and hashes the project files that a kernel reaches, with no compiler."""

import codecs
import copy
import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from ..errors import UsageError
from ..variant import Template, digest

_COMMENT_OR_LITERAL = re.compile(
    rb"""/(?:/[^\n]*|\*.*?\*/)|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')""", re.DOTALL
)
_INCLUDE = re.compile(rb'(?:#[ \t]*include[ \t]*|__has_include\s*\(\s*)(["<])([^">\n\0]+)[">]')


def _clean(content: bytes) -> bytes:
    """Drop what editors add and the compiler ignores, so that it does not change a key."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "replace").encode()
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _read(path: str) -> bytes | None:
    content = _read_raw(path)
    return content and _clean(content)


def _read_raw(path: str) -> bytes | None:
    try:
        file = os.open(path, os.O_RDONLY)  # a file object would double the cost of a read
        try:
            chunks = []
            while chunk := os.read(file, 1 << 16):
                chunks.append(chunk)
            return b"".join(chunks)
        finally:
            os.close(file)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except OSError as error:
        if not os.path.lexists(path):  # in a folder that this user cannot enter
            return None
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _needs_cleaning(content: bytes) -> bool:
    return _clean(content) != content.replace(b"\r\n", b"\n")


def _hash(content: bytes | None) -> str:
    return "" if content is None else hashlib.sha256(content).hexdigest()


@lru_cache(maxsize=1024)
def _includes(content: bytes) -> list[tuple[bytes, bytes]]:
    code = _COMMENT_OR_LITERAL.sub(lambda m: m[1] or b" ", content.replace(b"\\\n", b""))
    return _INCLUDE.findall(code)


class Sources:
    """A snapshot of a kernel's source and of the headers that it names.

    Conditionals are not evaluated, so the snapshot may hold more than a compile reads. It holds
    less only where a macro names a header: see `computed_includes`.
    """

    def __init__(self, template: Template) -> None:
        """Take the snapshot. Raises FileNotFoundError if the source file is not there."""
        self._probed: dict[str, bytes | None] = {}  # every path tried; None where no file was
        self.files: dict[str, str] = {}
        """Digests by path from `home`."""
        if template.path is None:
            self.filename = f"{template.name}.cu"
            self.roots = tuple(filter(os.path.isdir, template.include_dirs))
            content: bytes | None = _clean((template.text or "").encode())
        else:
            folder, self.filename = os.path.split(template.path)
            self.roots = (folder, *template.include_dirs)
            content = self._probed[template.path] = _read(template.path)
        if content is None:
            raise FileNotFoundError(template.path)
        self.content = content
        self.home = self.roots[0] if self.roots else None
        """The folder that the compiler runs in, so that no absolute path reaches a cubin."""

        self.files[self.filename] = _hash(content)
        includes = self._follow(content, self.home)
        self.digest = digest(self.files[self.filename], includes)

    def _follow(self, content: bytes, folder: str | None) -> list[tuple[str, str]]:
        """Return each header's spelling and digest, in the order of inclusion."""
        found = []
        for bracket, spelling in _includes(content) if b"include" in content else ():
            nearby = (folder,) if folder and bracket == b'"' else ()
            found += self._include(os.fsdecode(spelling), (*nearby, *self.roots))
        return found

    def _include(self, spelling: str, folders: tuple[str, ...]) -> list[tuple[str, str]]:
        for folder in folders or (("/",) if os.path.isabs(spelling) else ()):
            path = os.path.join(folder, spelling)
            if ".." in path or "./" in path:  # give each file one name, or cycles never end
                path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            known = path in self._probed
            content = self._probed[path] = self._probed[path] if known else _read(path)
            if content is not None:
                self.files[self._label(path)] = checksum = _hash(content)
                nested = [] if known else self._follow(content, os.path.dirname(path))
                return [(spelling, checksum), *nested]
        return []  # the toolchain's, or missing

    def _label(self, path: str) -> str:
        return os.path.relpath(path, self.home or "/")

    def _path(self, label: str) -> str:
        return os.path.normpath(os.path.join(self.home or "/", label))

    def unchanged(self) -> bool:
        """Whether every file reads as it did, and no new one shadows a header."""
        return all(_read(path) == content for path, content in self._probed.items())

    def computed_includes(self, read_by_compiler: Iterable[str]) -> dict[str, str]:
        """Return digests of the headers that a compile read and the snapshot lacks.

        A cubin keeps these, and is current only while `still_has` them. Paths that would shadow
        such a header, or that it probes in vain, get an empty digest.
        """
        late = self.extended(read_by_compiler)
        new = late._probed.keys() - self._probed.keys()
        return {self._label(path): _hash(late._probed[path]) for path in sorted(new)}

    def extended(self, read_by_compiler: Iterable[str]) -> "Sources":
        """Return a snapshot that holds these headers too."""
        late = copy.deepcopy(self)
        for path in map(self._path, read_by_compiler):
            if path not in late._probed and os.path.isfile(path):
                late._include(path, ("/",))
                for root in self.roots:
                    if path.startswith(root + os.sep):
                        late._include(os.path.relpath(path, root), self.roots)
        return late

    def contents(self) -> dict[str, bytes]:
        """Return the files that were found, by absolute path."""
        return {path: content for path, content in self._probed.items() if content is not None}

    def folders(self) -> set[str]:
        return {*self.roots, *map(os.path.dirname, self.contents())}

    def cleaned_headers(self) -> dict[str, bytes]:
        """Return, by path, the headers from which more than a CRLF's CR had to be cleaned."""
        source = self._path(self.filename)
        return {
            path: content
            for path, content in self._probed.items()
            if content is not None and path != source and _needs_cleaning(_read_raw(path) or b"")
        }

    def still_has(self, files: Mapping[str, str]) -> bool:
        """Whether the files, by path from `home`, have these digests now."""
        return not files or all(self.digest_of(label) == wanted for label, wanted in files.items())

    def digest_of(self, label: str) -> str:
        """Return a file's digest as it is now, or an empty one if it is not there."""
        return _hash(_read(self._path(label)))

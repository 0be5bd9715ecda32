"""Guesses a kernel's headers from its text, with no compiler. No new key rests on this.

It sees each `#include` and `__has_include` that spells out a name, whatever the conditionals.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from .packages import PACKAGES
from .sources import Sources
from .worker.files import join_label, split_label

_COMMENT_OR_LITERAL = re.compile(
    rb"""/(?:/[^\n]*|\*.*?\*/)|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')""", re.DOTALL
)
INCLUDE = re.compile(rb'(?:#[ \t]*include[ \t]*|__has_include\s*\(\s*)(["<])([^">\n\0]+)[">]')


class Header(NamedTuple):
    spelling: str
    label: str
    content: bytes
    identity: str


def without_comments(content: bytes) -> bytes:
    return _COMMENT_OR_LITERAL.sub(lambda m: m[1] or b" ", content.replace(b"\\\n", b""))


def scan(sources: Sources) -> list[Header]:
    """Return the source, and then a header for each include that finds one, depth first."""
    named = (it for name in sources.template.include_packages for it in PACKAGES[name].folders)
    folders = [*sources.folders, *named]
    read: dict[str, tuple[bytes, str] | None] = {}

    def included_by(file: Header) -> Iterator[Header]:
        own_folder, path = split_label(file.label)
        for bracket, raw in INCLUDE.findall(without_comments(file.content)):
            spelling = os.fsdecode(raw)
            labels = [join_label(folder, spelling) for folder in folders]
            if bracket == b'"':
                beside = os.path.join(os.path.dirname(path), spelling)
                labels.insert(0, join_label("" if beside[0] == "/" else own_folder, beside))
            for label in [join_label("", spelling)] if spelling[0] == "/" else labels:
                if label not in read:
                    read[label] = sources.read(label)
                if found := read[label]:
                    yield Header(spelling, label, *found)
                    break

    source = sources.read(sources.filename) or (b"", "")
    headers = [Header(sources.filename, sources.filename, *source)]
    seen, stack = {source[1]}, [included_by(headers[0])]
    while stack:  # a loop, since headers can nest deeper than Python's calls
        if header := next(stack[-1], None):
            headers.append(header)
            if header.identity not in seen:
                seen.add(header.identity)
                stack.append(included_by(header))
        else:
            stack.pop()
    return headers

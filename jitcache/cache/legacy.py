"""Decides whether a legacy entry, one of bundle format 1 with no `search`, may still be served.

Its request key came from a scan of the text. That covers all that the compile read only for plain
includes, and a few things were compiled otherwise than they are now.
"""

import os
import re
from functools import cached_property
from pathlib import Path

from ..compiler.options import SEPARATE_COMPILATION, joined
from ..compiler.scan import INCLUDE, Header, scan, without_comments
from ..compiler.sources import Sources
from ..compiler.std_headers import STD_HEADERS
from ..compiler.toolchain import Toolchain
from ..compiler.worker.files import checksum
from ..cubin import Cubin
from ..variant import Variant, digest

_HAZARDS = {
    rb'(?m)^[ \t]*(#|%:)[ \t]*(include_next|import|embed|include[ \t]*+[^"<])|^[ \t]*%:'
    rb'|__has_(include_next|embed)|__has_include\s*\(\s*+[^"<]': (
        "names a header by a macro, or by another directive than #include"
    ),
    rb"#[ \t]*(define|undef)[ \t]+NDEBUG": "sets NDEBUG",
    rb"__(TIME|DATE)__": "uses the time of its compile",
}
_FLOAT = r"(?<![\w.])(\d+\.|\.\d|\d+[eE][-+]?\d)|\b(float|double)\b(?!\s*[)>,*])"


def doubt_of_recipe(variant: Variant) -> str | None:
    """Return why a legacy build of this variant may be wrong, whatever its sources are."""
    if "NDEBUG" in variant.defines:
        return "NDEBUG among the defines had no effect"
    if any(re.search(_FLOAT, it) for it in variant.constants.values()):
        return "a float constant was cut to an integer"
    if any(map(SEPARATE_COMPILATION.fullmatch, joined(variant.template.options))):
        return "it was left unlinked"
    return None


class LegacyScan:
    """A kernel's files as the earlier release keyed them."""

    def __init__(self, sources: Sources, toolchain: Toolchain | None) -> None:
        self.sources, self._toolchain = sources, toolchain
        self._headers = scan(sources)
        source, *included = ((it.spelling, checksum(it.content)) for it in self._headers)
        self._digest = digest(source[1], included)
        self.checksums = {source[1], *(it for _, it in included)}

    def request_key(self, variant: Variant) -> str:
        return digest(variant.recipe, self._digest)

    def doubt(self, variant: Variant, cubin: Cubin) -> str | None:
        """Return why the cubin may be wrong, even if it has the request key."""
        if any(re.match(r"--?(pre-)?include=|-Xcudafe", it) for it in joined(cubin.options)):
            return "its key does not cover what an option includes"
        if cubin.computed_includes:
            return f"its key does not cover how {min(cubin.computed_includes)} was found"
        return doubt_of_recipe(variant) or self._doubt_of_files or self._float_constant(variant)

    @cached_property
    def _code(self) -> dict[str, bytes]:
        return {it.label: without_comments(it.content) for it in self._headers}

    @cached_property
    def _doubt_of_files(self) -> str | None:
        once: dict[bytes, str] = {}
        for header in self._headers:
            code = self._code[header.label]
            for pattern, what in _HAZARDS.items():
                if re.search(pattern, code):
                    return f"{header.label} {what}"
            if _misleads_the_scan(header, code):
                return f"{header.label} has an include that was taken for a comment"
            if header.spelling in STD_HEADERS:
                return f"a stand-in may have taken the place of {header.label}"
            if b"once" in code and once.setdefault(code, header.identity) != header.identity:
                return f"{header.label} has a twin, and its key does not say if that is a link"
        for folder in self.sources.folders.values():
            for own in self._toolchain.include_dirs if self._toolchain else ():
                if header_path := _shadowing(folder, own):
                    return f"its key does not cover {header_path}, which replaces one of CUDA's"
        return None

    def _float_constant(self, variant: Variant) -> str | None:
        names = set(re.findall(r"[A-Za-z_]\w*", " ".join(variant.constants.values())))
        defines = (f"#define {name} {value}".encode() for name, value in variant.defines.items())
        text = b"\n".join([*self._code.values(), *defines]).decode(errors="replace")
        for name in sorted(names):
            for line in re.findall(rf"(?:#define\s+{name}\b|\w+\s+{name}\s*=)[^;\n]*", text):
                if re.search(_FLOAT, line):
                    return f"the constant {name} may be a float, which was cut to an integer"
        return None


def _misleads_the_scan(header: Header, code: bytes) -> bool:
    """A raw string or a digit separator can make the rest of a file look like a comment."""
    directives = b"\n".join(re.findall(rb"(?m)^[ \t]*#.*", header.content))
    unseen = set(INCLUDE.findall(directives)) - set(INCLUDE.findall(code))
    return bool(unseen and re.search(rb"""R"|\d'""", header.content))


def _shadowing(folder: str, own: str) -> Path | None:
    """Return a file in a project's folder that has the name of one of the compiler's headers."""
    try:
        shared = [Path(folder, name) for name in set(os.listdir(folder)) & set(os.listdir(own))]
    except OSError:
        return None
    paths = (path for top in sorted(shared) for path in (top, *top.rglob("*")))
    return next((it for it in paths if Path(own, it.relative_to(folder)).is_file()), None)

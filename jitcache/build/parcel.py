"""A compile, packed with its files for a machine that has none of them."""

import os
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..compiler import nvrtc
from ..compiler.process import Limits
from ..compiler.sources import Sources
from ..compiler.toolchain import Toolchain, find_toolchain
from ..errors import CompileError, Error, ToolchainError
from ..store.entry import pack
from ..variant import Template, Variant

_NOT_IN_SNAPSHOT = re.compile(
    rb'(?m)(?:^[ \t]*#[ \t]*include[ \t]*|__has_include\s*\(\s*)(?:[A-Za-z_]|["<]/)'
)
_NAMES_PATHS = re.compile(r"\s*--?(G$|device-debug|lineinfo|generate-line-info|(pre-)?include)")


class Parcel(NamedTuple):
    variant: Variant
    sources: Sources
    key: str  # the build key that the result must have
    toolchain: Toolchain
    limits: Limits


def can_travel(template: Template, sources: Sources, toolchain: Toolchain) -> bool:
    """Whether the snapshot is all that the compile reads, and no path enters the cubin."""
    return not (
        any(map(_NAMES_PATHS.match, template.options))
        or any(map(_NOT_IN_SNAPSHOT.search, [sources.content, *sources.contents().values()]))
        or any(_shadows(root, own) for root in sources.roots for own in toolchain.include_dirs)
    )


def _shadows(root: str, own: str) -> bool:
    """Whether a project's folder has a file in the place of one of the compiler's headers."""
    try:
        shared = [Path(root, name) for name in set(os.listdir(root)) & set(os.listdir(own))]
    except OSError:
        return False
    paths = (path for top in shared for path in (top, *top.rglob("*")))
    return any(Path(own, path.relative_to(root)).is_file() for path in paths)


def compile_parcel(parcel: Parcel) -> bytes | None:
    """Run on a worker: return the entry for the parcel's key, or None to leave it to the caller."""
    toolchain = find_toolchain(parcel.toolchain.version[0])
    if toolchain.description != parcel.toolchain.description:
        raise ToolchainError(f"it has {toolchain.description}, not {parcel.toolchain.description}")
    with tempfile.TemporaryDirectory(prefix="jitcache-") as folder:
        variant = _unpack(parcel, os.path.realpath(folder))
        sources = Sources(variant.template)
        if (sources.digest, sources.files) != (parcel.sources.digest, parcel.sources.files):
            return None  # on the caller's machine, a link leads elsewhere
        if nvrtc.build_key(nvrtc.request_key(variant, sources), toolchain) != parcel.key:
            raise Error("it has another release of jitcache")
        start = time.perf_counter()
        try:
            cubin = nvrtc.compile_variant(variant, sources, toolchain, parcel.limits)
        except CompileError:  # the worker may be at fault, and the message would name its folder
            return None
    return pack(parcel.key, cubin, time.perf_counter() - start)


def _unpack(parcel: Parcel, root: str) -> Variant:
    """Lay the files out under `root` as they lie under the caller's `/`."""
    template = parcel.variant.template
    for folder in parcel.sources.folders():
        os.makedirs(root + folder, exist_ok=True)
    for path, content in parcel.sources.contents().items():
        Path(root + path).write_bytes(content)
    moved = replace(
        template,
        path=template.path and root + template.path,
        include_dirs=tuple(root + folder for folder in template.include_dirs),
    )
    return replace(parcel.variant, template=moved)

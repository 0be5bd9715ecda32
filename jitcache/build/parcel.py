"""A compile, packed with its files for a machine that has none of them."""

import time
from typing import NamedTuple

from ..compiler import nvrtc
from ..compiler.job import Project
from ..compiler.keys import build_key
from ..compiler.process import Limits
from ..compiler.toolchain import Toolchain, find_toolchain
from ..compiler.worker.snapshot import Reading
from ..errors import CompileError, Error, ToolchainError
from ..variant import Variant

Reply = tuple[bytes, dict[str, Reading], str, float]
"""The cubin, what the compile read, its PTX and seconds: plain data, for a scheduler to pass on."""


class Parcel(NamedTuple):
    variant: Variant
    project: Project
    toolchain: Toolchain
    release: str  # see `release_of`
    limits: Limits


def release_of(toolchain: Toolchain) -> str:
    """What two installations of jitcache have in common if they compile alike."""
    return build_key("", toolchain)


def compile_parcel(parcel: Parcel) -> Reply | None:
    """Run on a worker. Return None to leave the compile to the caller.

    The parcel may lack a header, or hold a wrong one. The caller finds that out from the readings.
    """
    toolchain = find_toolchain(parcel.toolchain.version[0])
    if toolchain.description != parcel.toolchain.description:
        raise ToolchainError(f"it has {toolchain.description}, not {parcel.toolchain.description}")
    if release_of(toolchain) != parcel.release:
        raise Error("it has another release of jitcache")
    start = time.perf_counter()
    try:
        build = nvrtc.compile_variant(parcel.variant, parcel.project, toolchain, parcel.limits)
    except CompileError:
        return None
    return build.cubin.to_bytes(), build.readings, build.ptx, time.perf_counter() - start

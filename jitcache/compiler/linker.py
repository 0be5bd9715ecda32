"""Has nvJitLink join a module's compiled sources and its other inputs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..arch import arch_number
from ..errors import UsageError
from ..variant import Template, Variant
from .options import LINK_TIME_OPTIMISATION, for_nvrtc
from .toolchain import Toolchain
from .worker.snapshot import Tree

SOURCE = ".cu"

# By a file's suffix, its nvJitLinkInputType.
_INPUT_TYPES = {".cubin": 1, ".ptx": 2, ".ltoir": 3, ".fatbin": 4, ".o": 5, ".a": 6}
SUFFIXES = (SOURCE, *_INPUT_TYPES)


# The linker generates the code for PTX and LTO-IR, so it needs the options that steer ptxas.
_PASSED_ON = {
    r"--?maxrregcount=(\d+)": r"-maxrregcount=\1",
    r"--ptxas-options=(.*)": r"-Xptxas=\1",
    r"--?(lineinfo|generate-line-info)": "-lineinfo",
    r"--?(G|device-debug)": "-g",
}
_RESERVED_SHARED_BYTES = 1024  # for sm_90 the linker counts the system's share as the kernel's


def checked_input(path: str) -> str:
    if not path.endswith(SUFFIXES):
        raise UsageError(f"link takes files whose names end in {', '.join(SUFFIXES)}, not {path}")
    return path


def uses_lto(template: Template) -> bool:
    """Whether the module's sources are to be compiled to LTO-IR."""
    return any(map(LINK_TIME_OPTIMISATION.fullmatch, template.options))


def write_job(
    variant: Variant,
    folders: dict[str, str],
    inputs: Mapping[str, str | None],
    toolchain: Toolchain,
) -> dict[str, Any]:
    """`inputs` has the code of each compiled source by its label, and None for each other file."""
    lto = uses_lto(variant.template)
    compiled = _INPUT_TYPES[".ltoir" if lto else ".cubin"]
    options = [f"-arch={variant.arch}", "-verbose", "-no-cache"]
    if lto or any(label.endswith(".ltoir") for label in inputs):
        options += ["-lto", "-Xptxas=-v"]
        options += _arithmetic(variant.template)
    for option in for_nvrtc(variant.template.options):
        matches = ((re.fullmatch(pattern, option), it) for pattern, it in _PASSED_ON.items())
        options += (match.expand(it) for match, it in matches if match)
    return {
        "library": toolchain.linker,
        "tree": Tree(texts={}, folders=folders, toolchain={}),
        "options": options,
        "inputs": [
            (label, compiled if code else _INPUT_TYPES[label[label.rindex(".") :]], code)
            for label, code in inputs.items()
        ],
    }


def _arithmetic(template: Template) -> Iterator[str]:
    """Functions such as sqrtf get their code only as LTO-IR is linked."""
    for option in for_nvrtc(template.options):
        if match := re.fullmatch(r"--?(ftz|prec-div|prec-sqrt|fma)d?=(true|false)", option):
            yield f"-{match[1]}={int(match[2] == 'true')}"


def resources(log: str, symbol: str, arch: str) -> dict[str, int]:
    """Return the linker's figures for one kernel, which count what it calls too."""
    figures = r"used (\d+) registers.*?(\d+) stack, (\d+) bytes smem"
    match = re.search(rf"properties for '{re.escape(symbol)}':\n.*?{figures}", log)
    if not match:  # all was LTO-IR, so that ptxas saw the whole and its figures hold
        return {}
    registers, stack, shared = map(int, match.groups())
    reserved = _RESERVED_SHARED_BYTES if shared and arch_number(arch) == 90 else 0
    return {"registers": registers, "stack_bytes": stack, "shared_bytes": shared - reserved}

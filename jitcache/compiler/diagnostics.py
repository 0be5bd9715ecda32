"""Reads the compiler's log: resource use on success, and what to do about a failure."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..arch import arch_number
from ..errors import UsageError, did_you_mean, printable
from ..variant import Variant
from .extras import MISSING_HEADER
from .job import PRELUDE, Project, toolchain_folders
from .packages import PACKAGES
from .scan import scan
from .sources import Sources
from .toolchain import Toolchain

STRUCTS = "structs="
"""What the compiler calls the checks of a kernel's `structs`, as if they were a file."""

_MAX_ERRORS, _MAX_COLUMNS = 3, 400

_MESSAGE = re.compile(r"(?m)^\S.*\n?(?:^[ \t].*\n?)*")  # with its indented lines
_IS_ERROR = re.compile(r"(?i)(.*?: |ptxas .*?)?(catastrophic |command-line )?(error|fatal)\s*[:#]")
_REQUEST = "__nv_name_map"  # NVRTC's name for the file that holds the entry and the constants
_OF_THE_REQUEST = re.compile(rf"{_REQUEST}|/{PRELUDE}.*jitcache_probe", re.DOTALL)
_KERNEL = re.compile(rb"__global__(?:[\s\w]|__\w+__\s*\([^{;]*?\))*?\b(?!__)(\w+)\s*\(")

_HIDE = "put it between #ifndef __CUDACC_RTC__ and #endif, and launch from Python"
_ADVICE = {
    r"'(wgmma|setmaxnreg)[^\n]*not supported on \.target": (
        "wgmma and setmaxnreg need Hopper's own target: use arch sm_90a"
    ),
    r"<<<|host functions are not allowed|\bcuda(Malloc|Memcpy|DeviceSynchronize|Launch|Func)"
    r"|\b(std::(vector|string|cout|cerr)|(torch|at)::Tensor)\b|\bmain\s*\(": (
        f"a source holds device code alone. If this is host code, such as a launcher, {_HIDE}"
    ),
    r"cute/container/.*incompatible with template parameter": (
        "this CUTLASS is older than this NVRTC's libcu++: use NVRTC 12, or a later CUTLASS"
    ),
    r"thrust/(system|detail/(pointer|reference))|cub/device/": (
        "the algorithms of Thrust and CUB's device-wide ones hold host code, which NVRTC cannot "
        "take: use CUB's block and warp algorithms, or <algorithm>"
    ),
    r"Unresolved extern|extern declaration of the entity": (
        "nothing is linked to it: include the file that defines this, or name that file in a "
        "Module's link="
    ),
}


def resources(log: str, symbol: str) -> dict[str, int]:
    """Return ptxas's figures for one kernel, under the names of Cubin's fields."""
    from_the_entry = log.partition(f"Compiling entry function '{symbol}'")[2]
    report = from_the_entry.partition("Compiling entry")[0]

    def figure(pattern: str) -> int:
        match = re.search(pattern, report)
        return int(match[1]) if match else 0

    return {
        "registers": figure(r"Used (\d+) registers"),
        "stack_bytes": figure(r"(\d+) bytes stack frame"),
        "spill_bytes": figure(r"(\d+) bytes spill stores"),
        "shared_bytes": figure(r"(\d+) bytes smem"),
    }


def without_timings(log: str) -> str:
    """Drop the lines that differ between two runs of one compile."""
    return re.sub(r"(?m)^ptxas info\s*: Compile time.*\n?", "", log)


def link_failure(log: str, folders: Mapping[str, str]) -> str:
    """Return the linker's first errors, with the paths of the files that they name."""
    for name, path in folders.items():
        log = log.replace(f"/{name}/", f"{path}/")
    telling = (
        it for it in log.splitlines() if not re.match(r"info|ptxas info|ERROR \d+: finish|\s*$", it)
    )
    lines = [line[:_MAX_COLUMNS] for line in telling][: 2 * _MAX_ERRORS]
    if re.search("Undefined reference|Unresolved extern", log):
        lines.append(
            "name the file that defines it in link=, and declare it there as it is declared here; "
            "a fatbin or an object must hold relocatable code for this architecture"
        )
    return "\n".join(lines)


def lacks_arch(log: str) -> bool:
    """Whether a compile failed because this NVRTC does not have its target."""
    return "--gpu-architecture" in log or "--nv_arch" in log


class Failure(NamedTuple):
    """A failed compile. As text it is the first errors, and advice where the cause is known."""

    variant: Variant
    project: Project
    toolchain: Toolchain
    log: str
    archs: Sequence[int]  # those that this NVRTC has

    def __str__(self) -> str:
        if lacks_arch(self.log):
            return _unknown_arch(self.variant.arch, self.toolchain.version, self.archs)
        errors = [it for it in _MESSAGE.findall(self.log) if _IS_ERROR.match(it)]
        in_files = [it for it in errors if not _OF_THE_REQUEST.match(it)]
        if errors and not in_files:
            return printable(self._wrong_request(errors))
        lines = [line for error in in_files[:_MAX_ERRORS] for line in self._shortened(error)]
        if len(in_files) > _MAX_ERRORS:
            lines.append(f"... and {len(in_files) - _MAX_ERRORS} more, in CompileError.log")
        lines = lines or [self.log.strip()[:_MAX_COLUMNS] or "the source is no longer there"]
        return printable("\n".join([*lines, *self._advice("".join(in_files))]))

    def _shortened(self, error: str) -> list[str]:
        """Keep the message, its line of code, and the two ends of a chain of instantiations."""
        for name, path in (self.project.folders | toolchain_folders(self.toolchain)).items():
            error = error.replace(f"/{name}/", f"{path}/")
        lines = [it for it in error.splitlines() if it.strip() and "jitcache_probe" not in it]
        if error.startswith(STRUCTS):  # their C++ is not the user's, and would tell nothing
            return [
                re.sub(r"^.*?error: (static assertion failed with )?", "in structs: ", lines[0])
            ]
        lines = lines if len(lines) <= 6 else [*lines[:5], lines[-1]]
        lines = [re.sub(rf" at line \d+ of {_REQUEST}", "", line) for line in lines]
        return [
            line if len(line) <= _MAX_COLUMNS else f"{line[:_MAX_COLUMNS]}..." for line in lines
        ]

    def _wrong_request(self, errors: Sequence[str]) -> str:
        """The source is sound, and the fault is in the entry or in a constant."""
        of_the_entry = [it for it in errors if "jitcache_probe" not in it]
        telling = [it for it in of_the_entry if "Error in parsing" not in it] or errors
        cause = telling[0].partition("\n")[0].partition("error: ")[2]
        entries = [*map(self.variant.fill, self.variant.template.entries)]
        entry = next((it for it in entries if _names(telling[0], it)), self.variant.entry)
        if not of_the_entry:
            return f"in the constants {self.variant.constants}: {cause}"
        if "instance of overloaded function" in cause:
            return (
                f"several kernels are named {entry}: pick one by its parameters, as in "
                f'"(void (*)(float*, int)){entry}", and pass name='
            )
        if "instance of function template" in cause:
            return f"the entry {entry} does not give the template arguments that its kernel takes"
        if "non-__global__" in cause:
            return f"the entry {entry} is no __global__ function"
        undefined = re.search(r'"(\w+)"(?: is undefined|$)', cause)
        hint = did_you_mean(undefined[1], self._kernel_names()) if undefined else ""
        return f"in the entry {entry}: {cause}{hint}"

    def _kernel_names(self) -> list[str]:
        try:
            text = b"".join(file.content for file in scan(Sources(self.variant.template)))
        except (OSError, UsageError):
            return []
        return [name.decode() for name in _KERNEL.findall(text)]

    def _advice(self, errors: str) -> Iterator[str]:
        for pattern, advice in _ADVICE.items():
            if re.search(pattern, errors):
                yield advice
        if missing := MISSING_HEADER.search(errors):
            yield self._where_to_get(missing[1])

    def _where_to_get(self, header: str) -> str:
        if re.match(r"(torch|ATen|c10|pybind11|tvm|nanobind)/|Python\.h", header):
            return f"{header} is for host code: {_HIDE}"
        absent = [it for it in self.variant.template.include_dirs if not os.path.isdir(it)]
        if absent:
            return f"include_dirs names a folder that is not there: {', '.join(absent)}"
        if header.startswith(("cutlass/", "cute/")):
            return (
                f"run pip install {PACKAGES['cutlass'].wheel} and pass "
                "include_packages=['cutlass'], or add CUTLASS's include folder to include_dirs"
            )
        if header.startswith("curand"):
            return f"run pip install {PACKAGES['curand'].wheel}"
        return (
            "add its folder to include_dirs; headers are searched beside the source, there, and "
            f"among those of {self.toolchain.description}"
        )


def _names(error: str, entry: str) -> bool:
    """Whether the code that an error quotes is this entry."""
    return bool(re.search(rf"(?<![\w:]){re.escape(entry)}(?![\w<])", error.partition("\n")[2]))


def _unknown_arch(arch: str, version: tuple[int, int], archs: Sequence[int]) -> str:
    number, (major, minor) = arch_number(arch), version
    if number in archs:
        advice = f"use sm_{number}{'a' if number >= 90 else ''}"
    else:
        advice = f"use one of {', '.join(f'sm_{known}' for known in archs)}"
        if major == 12 and number > 80:
            advice += ", or NVRTC 13 (the cu13 extra, with JITCACHE_NVRTC=13)"
        elif major > 12 and number < min(archs):
            advice += ", or NVRTC 12 (JITCACHE_NVRTC=12)"
    return f"NVRTC {major}.{minor} does not support {arch}: {advice}"

"""Reads the compiler's log: resource use on success, and what to do about a failure."""

import re
from collections.abc import Sequence

from ..arch import arch_number
from ..variant import Variant
from .toolchain import Toolchain

_MESSAGE_LINES = 60


def resources(log: str, symbol: str) -> dict[str, int]:
    """Return ptxas's figures for one kernel, under the names of Cubin's fields."""
    report = log.partition(f"Compiling entry function '{symbol}'")[2].partition("Compiling entry")[
        0
    ]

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


def lacks_arch(log: str) -> bool:
    """Whether a compile failed because this NVRTC does not have its target."""
    return "--gpu-architecture" in log or "--nv_arch" in log


def explain_failure(variant: Variant, toolchain: Toolchain, log: str, archs: Sequence[int]) -> str:
    """Return the compiler's messages, with advice where the cause is a known one."""
    compiler = "NVRTC {}.{}".format(*toolchain.version)
    if lacks_arch(log):
        return _unknown_arch(variant.arch, compiler, toolchain.version[0], archs)

    lines = [line for line in log.splitlines() if line.strip() and "ptxas info" not in line]
    if len(lines) > _MESSAGE_LINES:
        first_error = next((i for i, line in enumerate(lines) if "error" in line), 0)
        lines = [*lines[first_error:][:_MESSAGE_LINES], "... (CompileError.log holds the rest)"]
    if re.search(r"'(wgmma|setmaxnreg)[^\n]*not supported on \.target", log):
        lines.append("wgmma and setmaxnreg need Hopper's own target: use arch sm_90a")
    if "__nv_name_map(" in log:
        lines.append(f"__nv_name_map stands for the entry, {variant.entry}, and the constants")
    if re.search(r"(could not|cannot) open source file", log):
        lines.append(
            "Headers are searched beside the source, in include_dirs and in those of "
            f"{toolchain.description}"
        )
    return "\n".join(lines)


def _unknown_arch(arch: str, compiler: str, major: int, archs: Sequence[int]) -> str:
    number = arch_number(arch)
    if number in archs:
        advice = f"use sm_{number}{'a' if number >= 90 else ''}"
    else:
        advice = f"use one of {', '.join(f'sm_{known}' for known in archs)}"
        if major == 12 and number > 80:
            advice += ", or NVRTC 13 (the cu13 extra, with JITCACHE_NVRTC=13)"
        elif major > 12 and number < min(archs):
            advice += ", or NVRTC 12 (JITCACHE_NVRTC=12)"
    return f"{compiler} does not support {arch}: {advice}"

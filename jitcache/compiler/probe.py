"""Asks `probe.cuh` about a kernel, and reads its answer."""

import re
import struct
from collections.abc import Iterable
from pathlib import Path

PROBE_SOURCE = Path(__file__).with_suffix(".cuh").read_text()

_KINDS = "qQd"  # the formats of `Kind`'s values


def question(entry: str, constants: Iterable[str]) -> str:
    """Return the name expression to give NVRTC."""
    values = "".join(
        f", jitcache_probe::kind(({it})), jitcache_probe::bits(({it}))" for it in constants
    )
    return f"jitcache_probe::report<decltype(jitcache_probe::describe({entry})){values}>"


def type_question(cpp_type: str, constants: Iterable[str] = ()) -> str:
    """Ask about a type, as if it were a kernel's one parameter."""
    return question(f"(void (*)({cpp_type}))0", constants)


def read_types(mangled: str) -> list[tuple[str, str]]:
    """Return each parameter's type and its base type."""
    text = b"".join(int(word).to_bytes(8, "little") for word in re.findall(r"Ly(\d+)E", mangled))
    names = [
        name.decode(errors="replace").replace("__nv_bool", "bool").replace(" *", "*")
        for name in re.findall(rb"\[with T = ([^\0]*)\]\0", text)
    ]
    bases = (re.sub(r"\b(const|volatile|__restrict__)\b ?", "", name) for name in names[1::2])
    return list(zip(names[::2], bases, strict=True))


def read_constants(mangled: str) -> list[int | float]:
    numbers = [int(value.replace("n", "-")) for value in re.findall(r"Lx(n?\d+)E", mangled)]
    return [
        struct.unpack(_KINDS[kind], struct.pack("q", bits))[0]
        for kind, bits in zip(numbers[::2], numbers[1::2], strict=True)
    ]

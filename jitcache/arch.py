"""GPU architectures: how they are spelled, and which cubins run on which device."""

import re
from functools import lru_cache

from .errors import UsageError

_SPELLING = re.compile(r"(?:sm_?)?([1-9]\d?)\.?(\d)([af]?)", re.ASCII)


# Jetson and DRIVE chips. They run only their own cubins, and no other chip runs those.
_TEGRA = {(5, 3), (6, 2), (7, 2), (8, 7), (8, 8), (10, 1)}


def parse_arch(value: object) -> str:
    """Return the `sm_90a` form of `sm_90a`, `SM90A`, `90a` or `9.0a`."""
    arch = _parse(str(value))
    if not arch:
        raise UsageError(f"{value!r} is not a GPU architecture; write it like sm_80 or sm_90a")
    return arch


@lru_cache
def _parse(text: str) -> str | None:
    match = _SPELLING.fullmatch(text.strip().lower())
    return "sm_" + "".join(match.groups()) if match else None


def arch_number(arch: str) -> int:
    """Return 90 for `sm_90a`."""
    return int(arch[3:].rstrip("af"))


@lru_cache
def stand_ins(arch: str) -> tuple[str, ...]:
    """Return this target, and then the others that run on the chip that it names, best first."""
    chip = divmod(arch_number(arch), 10)
    return tuple(dict.fromkeys((arch, *compatible_archs(*chip))))


@lru_cache
def compatible_archs(major: int, minor: int) -> tuple[str, ...]:
    """Return the targets whose cubins run on a device of this compute capability, best first.

    An `a` target runs on its own chip alone. Plain and `f` targets also run on later minors,
    except on Tegra chips, for which NVIDIA promises no binary compatibility.
    """
    archs = [f"sm_{major}{minor}a"] if major >= 9 else []
    suffixes = ("f", "") if major >= 10 else ("",)
    for older in [minor] if (major, minor) in _TEGRA else range(minor, -1, -1):
        if older == minor or (major, older) not in _TEGRA:
            archs += (f"sm_{major}{older}{suffix}" for suffix in suffixes)
    return tuple(archs)

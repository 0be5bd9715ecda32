"""GPU architectures: how they are spelled, and which cubins run on which device."""

import re
from functools import lru_cache

from .errors import UsageError

_SPELLING = re.compile(r"(?:sm_?)?([1-9]\d?)\.?(\d)([af]?)", re.ASCII)


def parse_arch(value: object) -> str:
    """Return the `sm_90a` form of `sm_90a`, `SM90A`, `90a` or `9.0a`."""
    match = _SPELLING.fullmatch(str(value).strip().lower())
    if not match:
        raise UsageError(f"{value!r} is not a GPU architecture; write it like sm_80 or sm_90a")
    return "sm_" + "".join(match.groups())


@lru_cache
def compatible_archs(major: int, minor: int) -> tuple[str, ...]:
    """Return the targets whose cubins run on a device of this compute capability, best first.

    An `a` target runs on its own chip alone. Plain and `f` targets also run on later minors.
    """
    archs = [f"sm_{major}{minor}a"] if major >= 9 else []
    suffixes = ("f", "") if major >= 10 else ("",)
    for older in range(minor, -1, -1):
        archs += (f"sm_{major}{older}{suffix}" for suffix in suffixes)
    return tuple(archs)

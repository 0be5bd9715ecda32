"""Checks that several operators share, and that need no torch."""

import math
import numbers
import operator
from collections.abc import Collection, Iterable
from typing import Any

from ..arch import arch_number
from ..dtypes import find_dtype
from ..errors import UsageError, did_you_mean

OLDEST_ARCH = 80
MOST_TOKENS = 2**30  # a kernel takes it for "no limit"

E4M3 = "float8_e4m3fn"
WIDE, NARROW = ("float16", "bfloat16"), ("int8", E4M3)


def runs_on(arch: str) -> bool:
    return arch_number(arch) >= OLDEST_ARCH


def integer(name: str, value: Any, least: int = 1, most: int = MOST_TOKENS) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not least <= operator.index(value) <= most:
        raise UsageError(f"{name} must be an integer from {least} to {most:,}, not {value!r}")
    return operator.index(value)


def positive(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 1e-30 < float(value) < 1e30:
        raise UsageError(f"{name} must be a positive number, not {value!r}")
    return float(value)


def switch(name: str, value: Any) -> bool:
    """Whether a feature is on. Its size or cap says so too."""
    if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise UsageError(f"{name} must be true, false or a positive number, not {value!r}")
    return bool(value)


def dtype_among(name: str, value: object, *choices: str) -> str:
    found = find_dtype(value)
    if not found or found.name not in choices:
        *others, last = choices
        raise UsageError(
            f"{name} must be {', '.join(others)}{' or ' * bool(others)}{last}, not {value}"
        )
    return found.name


def default_out_dtype(dtype: object) -> str:
    """The input's, or bfloat16 for a quantised one."""
    return "float16" if find_dtype(dtype) == find_dtype("float16") else "bfloat16"


def require_page_size(size: object, name: str = "the page size") -> None:
    if not isinstance(size, int) or size < 8 or size.bit_count() != 1:
        raise UsageError(f"{name} must be a power of two from 8, not {size!r}")


def require_known(given: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in given:
        if name not in known:
            hint = did_you_mean(name, known) or f"; choose from {', '.join(known) or 'none'}"
            raise UsageError(f"there is no {kind} {name}{hint}")

"""Checks of plain values, which calls and manifests share."""

import math
import numbers
import operator
from collections.abc import Collection, Iterable
from typing import Any

from ...dtypes import find_dtype
from ...errors import UsageError, did_you_mean
from .symbols import now

MAX_TOKENS = 2**30  # a kernel takes it for "no limit"

E4M3 = "float8_e4m3fn"
DTYPES_16BIT, DTYPES_8BIT = ("float16", "bfloat16"), ("int8", E4M3)


def is_number(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(now(value), kind) and not isinstance(value, bool)


def require_integer(name: str, value: Any, low: int = 1, high: int = MAX_TOKENS) -> None:
    if not is_number(value, numbers.Integral) or not low <= value <= high:
        raise UsageError(f"{name} must be an integer from {low} to {high:,}, not {value!r}")


def integer(name: str, value: Any, low: int = 1, high: int = MAX_TOKENS) -> int:
    require_integer(name, value, low, high)
    return operator.index(value)


def require_positive(name: str, value: Any) -> None:
    if not is_number(value) or not 1e-30 < value < 1e30:
        raise UsageError(f"{name} must be a positive number, not {value!r}")


def positive(name: str, value: Any) -> float:
    require_positive(name, value)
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


def unless_auto(value: Any, default: Any) -> Any:
    """A manifest says "auto" for what a call would leave out."""
    return default if value is None or (isinstance(value, str) and value == "auto") else value


def default_out_dtype(dtype: str) -> str:
    """The input's, or bfloat16 for a quantised one."""
    return "float16" if dtype == "float16" else "bfloat16"


def require_known(given: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in given:
        if name not in known:
            hint = did_you_mean(name, known) or f"; choose from {', '.join(known) or 'none'}"
            raise UsageError(f"there is no {kind} {name}{hint}")

"""Operators for serving LLMs. Calling one needs torch; building its kernels does not."""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..kernel import Kernel
from .decode import config as _decode

if TYPE_CHECKING:
    from .decode.call import decode_attention

__all__ = ["decode_attention"]

OPERATORS: dict[str, Callable[[Mapping[str, Any]], Iterable[tuple[Kernel, dict[str, Any]]]]] = {
    "decode_attention": _decode.variants,
}
"""For each operator, what turns a row of a manifest's matrix into kernels and their parameters."""

_CALLS = {"decode_attention": ".decode.call"}


def __getattr__(name: str) -> Any:
    if name not in _CALLS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(_CALLS[name], __name__), name)
    return globals()[name]

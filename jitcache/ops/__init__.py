"""Operators for serving LLMs. Calling one needs torch; building its kernels does not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .decode.call import decode_attention

__all__ = ["decode_attention"]

_CALLS = {"decode_attention": ".decode.call"}


def __getattr__(name: str) -> Any:
    if name not in _CALLS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(_CALLS[name], __name__), name)
    return globals()[name]

"""A model as one GPU serves it, and the variants of each operator that it needs."""

from dataclasses import dataclass
from typing import Any

from ..errors import UsageError


@dataclass(frozen=True)
class Model:
    dtype: str
    kv_dtype: str  # "auto" for the same as `dtype`
    heads: int  # on this GPU
    kv_heads: int
    head_dim: int
    page_size: int | None


def decode_fields(model: Model) -> dict[str, Any]:
    """The page size is passed at run time, so it is checked here and chooses nothing."""
    if model.page_size is not None and (model.page_size < 8 or model.page_size.bit_count() != 1):
        raise UsageError(f"the page size must be a power of two from 8, not {model.page_size}")
    return {
        "dtype": model.dtype,
        "kv_dtype": model.kv_dtype,
        "head_dim": model.head_dim,
        "group_size": model.heads // model.kv_heads,
    }

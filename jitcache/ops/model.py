"""A model as one GPU serves it, and the manifest rows that it needs of each operator."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .decode.config import HEAD_DIMS

Row = dict[str, Any]


@dataclass(frozen=True)
class Model:
    dtype: str
    kv_dtype: str  # "auto" for the same as `dtype`
    heads: int  # on this GPU
    kv_heads: int
    head_dim: int
    window: bool  # in some layers at least
    softcap: bool
    sinks: bool
    alibi: bool
    expert_format: str | None  # grouped_gemm's `format`; None for a model with no experts
    max_q: int | None  # drafts for each request, where it speculates
    context_parallel: bool


def decode_rows(model: Model) -> Iterator[Row]:
    if model.head_dim not in HEAD_DIMS:  # prefill serves its single tokens too
        return
    row = {
        "dtype": model.dtype,
        "kv_dtype": model.kv_dtype,
        "head_dim": model.head_dim,
        "group_size": model.heads // model.kv_heads,
        "softcap": model.softcap,
        "max_q": model.max_q,
    }
    for window in sorted({False, model.window}):
        yield row | {"window": window, "sinks": model.sinks}
        if model.context_parallel:  # the merge adds the sinks
            yield row | {"window": window, "stats": True}


def prefill_rows(model: Model) -> Iterator[Row]:
    row = {name: getattr(model, name) for name in ("dtype", "head_dim", "softcap", "alibi")}
    for kv_dtype in ("auto", model.kv_dtype):  # a first chunk may skip the cache
        yield row | {"kv_dtype": kv_dtype, "sinks": model.sinks}
        if model.context_parallel:
            yield row | {"kv_dtype": kv_dtype, "stats": True}


def gemm_rows(model: Model) -> Iterator[Row]:
    """The routed and gated projection up, and the plain one down."""
    if not model.expert_format:
        return
    inner = "e4m3" if model.expert_format == "block_fp8" else model.dtype
    quantised = "bfloat16" if model.expert_format == "nvfp4" else inner  # as it is multiplied
    for dtype in dict.fromkeys((inner, quantised)):
        row = {"dtype": dtype, "format": model.expert_format}
        yield row | {"routed": True, "gated": True, "out_dtype": inner}
        yield row | {"out_dtype": model.dtype}


def quantizer_rows(expert_format: str, model: Model) -> list[Row]:
    return [{"dtype": model.dtype}] if model.expert_format == expert_format else []


def helix_rows(model: Model) -> list[Row]:
    return [{"dtype": model.dtype}] if model.context_parallel else []


def tree_mask_rows(model: Model) -> list[Row]:
    return [{}] if model.max_q else []

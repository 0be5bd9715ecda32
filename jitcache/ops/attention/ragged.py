"""Batches of requests that differ in length, as kernels_src/common/ragged.cuh reads them."""

from dataclasses import replace
from typing import Any, NamedTuple

from ...runtime.layout import Layout
from ..host.checks import MAX_TOKENS
from ..host.specs import Spec

LENGTHS = Layout("jc::Lengths", cu_seqlens="pointer", lens="pointer", max_tokens="int32")
TOKEN_STRIDES = Layout(row="int64", token="int64", head="int64")


class Tokens(NamedTuple):
    """A ragged or a padded tensor as [rows, heads, tokens, channels]. A ragged one is one row."""

    spec: Spec
    requests: int
    lengths: dict[str, Any]  # the values of LENGTHS


def find_tokens(x: Spec, cu_seqlens: Spec | None, lens: Spec | None) -> Tokens:
    """`x` is ragged if it has `cu_seqlens`. Otherwise it is padded. Both may have `lens`."""
    if cu_seqlens:
        x.require(x.rank == 3, f"be [tokens, heads, D], as there is {cu_seqlens.name}")
        x.vary(0)
        cu_seqlens.vary(0)
        cu_seqlens.require(cu_seqlens.rank == 1 and cu_seqlens.shape[0], "be int32 [requests + 1]")
        requests = cu_seqlens.shape[0] - 1
    else:
        x.require(x.rank == 4, "be [requests, tokens, heads, D], or ragged with cumulative lengths")
        x.vary(0, 1)
        requests = x.shape[0]
    x.require_aligned_rows()
    x.require(x.shape[-3] <= MAX_TOKENS, f"have at most {MAX_TOKENS:,} tokens")
    lengths = length_fields(cu_seqlens, lens, requests, x.shape[-3])
    return Tokens(_as_padded(x).select(0, 2, 1, 3), requests, lengths)


def length_fields(
    cu_seqlens: Spec | None, lens: Spec | None, requests: int, max_tokens: int
) -> dict[str, Any]:
    """Check a batch's lengths, and return the values of LENGTHS."""
    if cu_seqlens:
        cu_seqlens.require_dense("int32", requests + 1)
    if lens:
        lens.require_dense("int32", requests)
    return {"cu_seqlens": cu_seqlens, "lens": lens, "max_tokens": max_tokens}


def token_strides(x: Spec) -> dict[str, int]:
    """Return the values of TOKEN_STRIDES for a ragged or a padded tensor."""
    return TOKEN_STRIDES.name_in_order(_as_padded(x).strides[:3])


def _as_padded(x: Spec) -> Spec:
    return x if x.rank == 4 else replace(x, shape=(1, *x.shape), strides=(0, *x.strides))

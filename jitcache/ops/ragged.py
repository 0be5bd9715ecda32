"""Batches of requests that differ in length, as kernels_src/common/ragged.cuh reads them."""

import struct
from typing import NamedTuple

import torch

from ..errors import UsageError
from .rules import MOST_TOKENS
from .tensors import Spec

LENGTHS = struct.Struct("@2Pi4x")


class Tokens(NamedTuple):
    """A ragged or a padded tensor as [rows, heads, tokens, channels]. A ragged one is one row."""

    spec: Spec
    requests: int

    @property
    def most(self) -> int:
        return self.spec.shape[2]

    @property
    def strides(self) -> tuple[int, int, int]:
        """Of a row, a token and a head."""
        row, head, token, _ = self.spec.strides
        return row, token, head


def count_requests(bounds: Spec) -> int:
    bounds.require(len(bounds.shape) == 1 and bounds.shape[0] > 0, "be int32 [requests + 1]")
    bounds.require_dense(torch.int32, *bounds.shape)
    return bounds.shape[0] - 1


def find_tokens(x: Spec, bounds: Spec | None, counts: Spec | None, alignment: int = 16) -> Tokens:
    """`x` is ragged if it has `bounds`. Otherwise it is padded, and may have `counts`."""
    if bounds and counts:
        raise UsageError(f"pass {bounds.name} for a ragged {x.name} or {counts.name}, not both")
    if bounds:
        x.require(len(x.shape) == 3, f"be [tokens, heads, D], as there is {bounds.name}")
        requests = count_requests(bounds)
        view = x._replace(shape=(1, *x.shape), strides=(0, *x.strides))
    else:
        x.require(
            len(x.shape) == 4, "be [requests, tokens, heads, D], or ragged with cumulative lengths"
        )
        requests, view = x.shape[0], x
        if counts:
            counts.require_dense(torch.int32, requests)
    x.require_aligned_rows(alignment)
    x.require(view.shape[1] <= MOST_TOKENS, f"have at most {MOST_TOKENS:,} tokens")
    return Tokens(view.select(0, 2, 1, 3), requests)

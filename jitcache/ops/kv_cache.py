"""Brings every KV cache layout to the one form that kernels_src/common/kv_cache.cuh reads."""

import math
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch

from ..errors import UsageError
from .rules import MOST_TOKENS, require_page_size
from .tensors import Spec, require_aligned
from .tiles import encode_rows

PackCache = Callable[[int, int, int, int], bytes]
"""Makes the kernels' `KvCache` from the addresses of K, V, the table and the starts."""

_PAGING, _SIZES = struct.Struct("<2q2i"), struct.Struct("<3q2i")
_KV_CACHE = struct.Struct(f"<128s 128s Q{_PAGING.size}s Q{_SIZES.size}s Q{_SIZES.size}s Q8x")


class CacheLayout(NamedTuple):
    """K and V as [pages, heads, tokens, channels]. A linear cache has a page for each request."""

    k: Spec
    v: Spec
    v_offset: int  # bytes from the address of V's tensor to V
    table: Spec | None

    @property
    def kv_heads(self) -> int:
        return self.k.shape[1]

    @property
    def head_dim(self) -> int:
        return self.k.shape[3]

    @property
    def page_tokens(self) -> int:
        return self.k.shape[2]

    @property
    def capacity(self) -> int:
        """The slots that a request can have."""
        pages = self.table.shape[-1] if self.table else 1
        return min(self.page_tokens * pages, MOST_TOKENS) if self.k.shape[0] else 0

    def group_size(self, q: Spec) -> int:
        """Return the query heads for each KV head."""
        q.require(q.shape[-1] == self.head_dim, f"have the cache's head_dim of {self.head_dim}")
        size, spare = divmod(q.shape[-2], self.kv_heads or 2**62)
        q.require(size > 0 and not spare, f"have a multiple of the cache's {self.kv_heads} heads")
        return size

    def check_starts(self, starts: Spec | None, requests: int) -> None:
        if starts:
            if self.table:
                raise UsageError("kv_starts goes with a row for each request, not a page_table")
            starts.require_dense(torch.int32, requests)

    def packer(self, tile_tokens: int) -> PackCache:
        """`tile_tokens` is 0 for a kernel that does not use TMA."""
        k, v, v_offset, table = self
        tokens, table_stride, v_table_offset = tile_tokens, 0, 0
        if table:
            tokens, table_stride = math.gcd(tokens, self.page_tokens), table.strides[0]
            if len(table.shape) == 4:
                table_stride, v_table_offset = table.stride_across_first_two(), table.strides[2]
        paging = _PAGING.pack(
            table_stride, v_table_offset, self.page_tokens.bit_length() - 1, tokens
        )
        k_sizes, v_sizes = _pack_sizes(k), _pack_sizes(v)

        @lru_cache(maxsize=256)  # for each layer
        def pack(k_at: int, v_at: int, table_at: int, starts_at: int) -> bytes:
            k_at, v_at = require_aligned(k.name, k_at), require_aligned(v.name, v_at + v_offset)
            k_map = encode_rows(k, tokens, k_at) if tile_tokens else b""
            v_map = encode_rows(v, tokens, v_at) if tile_tokens else b""
            return _KV_CACHE.pack(
                k_map, v_map, table_at, paging, k_at, k_sizes, v_at, v_sizes, starts_at
            )

        return pack


def _pack_sizes(half: Spec) -> bytes:
    strides = (stride * half.dtype.itemsize for stride in half.strides[:3])
    return _SIZES.pack(*strides, *(min(size, MOST_TOKENS) for size in half.shape[::2]))


def cache_layout(
    k: Spec, v: Spec | None, table: Spec | None, layout: str | None, requests: int
) -> CacheLayout:
    """Check a cache and its table. `v` is None where one tensor, `k`, holds both."""
    two_entries = table is not None and len(table.shape) == 4
    if layout is None and (two_entries or (table is None and v is None)):
        layout = "HND"
    if layout not in ("HND", "NHD"):
        raise UsageError(
            'layout must be "NHD" for pages of [tokens, heads, D] or "HND" for pages of '
            f"[heads, tokens, D], not {layout!r}"
        )

    v_offset = 0
    if v is not None:
        k.require(len(k.shape) == 4, "have 4 dimensions")
        v.require(v.shape[:-1] == k.shape[:-1], f"have K's shape {list(k.shape)}")
    elif two_entries:
        k.require(len(k.shape) == 4, "be a pool of 4 dimensions, as page_table has K and V entries")
        v = k
    else:
        k.require(
            len(k.shape) == 5 and k.shape[1] == 2, "be a (K, V) pair or [pages, 2, ...] in 5-D"
        )
        k.require_aligned_rows()
        v_offset = k.strides[1] * k.dtype.itemsize
        k = v = k.select(0, 2, 3, 4)
    for spec in (k, v):
        spec.require_aligned_rows()
    if layout == "NHD":
        k, v = k.select(0, 2, 1, 3), v.select(0, 2, 1, 3)

    if table is None:
        if k.shape[0] < requests:
            raise UsageError(
                f"without page_table, kv_cache needs a row for each of {requests} requests, "
                f"and has {k.shape[0]}"
            )
    else:
        _check_table(table, requests, page_tokens=k.shape[2], layout=layout)
    return CacheLayout(k, v, v_offset, table)


def _check_table(table: Spec, requests: int, page_tokens: int, layout: str) -> None:
    rows = table.shape[:-1]
    two_entries = rows[2:] == (2,) and rows[0] * rows[1] == requests
    table.require(
        table.dtype is torch.int32 and (two_entries or rows == (requests,)),
        f"be int32 [{requests}, max_pages], or [prompts, beams, 2, max_pages] of as many beams",
    )
    table.require_dense_rows()
    if two_entries:
        table.stride_across_first_two()
    require_page_size(page_tokens, f"kv_cache's page size as {layout}")

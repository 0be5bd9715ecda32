"""Brings every KV cache layout to the one form that kernels_src/common/kv_cache.cuh reads."""

import struct
from dataclasses import dataclass
from functools import lru_cache

import torch

from ..errors import UsageError
from ..runtime.tensormap import TensorMap
from .tensors import Spec

_KV_CACHE = struct.Struct("<128s128sQqqiii92x")
_MAX_TOKENS = 2**30


@dataclass(frozen=True)
class CacheLayout:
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

    def pack(
        self, k_address: int, v_address: int, table_address: int, box: tuple[int, int]
    ) -> bytes:
        """Return the kernels' `KvCache`, for copies of at most `box` tokens and channels."""
        tokens, channels = box
        capacity, table_stride, v_table_offset = self.page_tokens, 0, 0
        if self.table:
            tokens = min(tokens, self.page_tokens)
            capacity *= self.table.shape[-1]
            table_stride = self.table.strides[0]
            v_table_offset = self.table.strides[2] if len(self.table.shape) == 4 else 0
        return _KV_CACHE.pack(
            _encode(self.k, k_address, tokens, channels),
            _encode(self.v, v_address + self.v_offset, tokens, channels),
            table_address,
            table_stride,
            v_table_offset,
            min(capacity, _MAX_TOKENS),
            self.page_tokens.bit_length() - 1,
            tokens,
        )


@lru_cache(maxsize=1024)
def _encode(spec: Spec, address: int, tokens: int, channels: int) -> bytes:
    if address % 16:
        raise UsageError(f"{spec.name} must be aligned to 16 bytes")
    box = (1, 1, tokens, channels)
    return bytes(TensorMap(address, box, dtype=spec.dtype, shape=spec.shape, strides=spec.strides))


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
        v.require((v.shape, v.dtype) == (k.shape, k.dtype), f"have K's dtype and shape {k.shape}")
    elif two_entries:
        k.require(len(k.shape) == 4, "be a pool of 4 dimensions, as page_table has K and V entries")
        v = k
    else:
        k.require(
            len(k.shape) == 5 and k.shape[1] == 2, "be a (K, V) pair or [pages, 2, ...] in 5-D"
        )
        k.require_aligned_rows()
        v_offset = k.strides[1] * k.dtype.itemsize
        k = v = _select(k, (0, 2, 3, 4))
    for spec in (k, v):
        spec.require_aligned_rows()
        spec.require(0 not in spec.shape, "not be empty")
    if layout == "NHD":
        k, v = _select(k, (0, 2, 1, 3)), _select(v, (0, 2, 1, 3))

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
    table.require(
        table.dtype is torch.int32 and table.shape[:-1] in ((requests,), (requests, 1, 2)),
        f"be int32 [{requests}, max_pages] or [{requests}, 1, 2, max_pages]",
    )
    table.require_dense_rows()
    if page_tokens < 8 or page_tokens.bit_count() != 1:
        raise UsageError(
            "kv_cache's page size must be a power of two from 8, "
            f"and as {layout} it is {page_tokens}"
        )


def _select(spec: Spec, axes: tuple[int, ...]) -> Spec:
    shape, strides = (tuple(values[axis] for axis in axes) for values in (spec.shape, spec.strides))
    return spec._replace(shape=shape, strides=strides)

"""Brings every KV cache layout to the one form that kernels_src/common/kv_cache.cuh reads."""

import struct
from dataclasses import dataclass
from functools import lru_cache

import torch

from ..errors import UsageError
from ..runtime.tensormap import TensorMap
from .rules import require_page_size
from .tensors import Spec, require_aligned

_HALF = struct.Struct("<Q4q")
_KV_CACHE = struct.Struct(f"<128s 128s Qqq ii {_HALF.size}s {_HALF.size}s 16x")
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

    @property
    def capacity(self) -> int:
        """The slots that a request can have."""
        return min(self.page_tokens * (self.table.shape[-1] if self.table else 1), _MAX_TOKENS)

    def pack(
        self, k_address: int, v_address: int, table_address: int, box: tuple[int, int] | None
    ) -> bytes:
        """Return the kernels' `KvCache`. TMA copies at most `box` tokens and channels, if used."""
        halves = [(self.k, k_address), (self.v, v_address + self.v_offset)]
        tokens, channels = box or (0, 0)
        table_stride, v_table_offset = 0, 0
        if self.table:
            tokens = min(tokens, self.page_tokens)
            table_stride = self.table.strides[0]
            if len(self.table.shape) == 4:
                table_stride = self.table.stride_across_first_two()
                v_table_offset = self.table.strides[2]
        rows = [_pack_half(*half) for half in halves]
        maps = [_encode(*half, tokens, channels) if box else b"" for half in halves]
        page_shift = self.page_tokens.bit_length() - 1
        return _KV_CACHE.pack(
            *maps, table_address, table_stride, v_table_offset, page_shift, tokens, *rows
        )


def _pack_half(spec: Spec, address: int) -> bytes:
    strides = (stride * spec.dtype.itemsize for stride in spec.strides[:3])
    return _HALF.pack(require_aligned(spec.name, address), *strides, spec.shape[0])


@lru_cache(maxsize=1024)
def _encode(spec: Spec, address: int, tokens: int, channels: int) -> bytes:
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


def _select(spec: Spec, axes: tuple[int, ...]) -> Spec:
    shape, strides = (tuple(values[axis] for axis in axes) for values in (spec.shape, spec.strides))
    return spec._replace(shape=shape, strides=strides)

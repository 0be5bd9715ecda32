"""Brings every KV cache layout to the one form that kernels_src/attention/kv_cache.cuh reads."""

import math
from typing import Any, NamedTuple

from ...errors import UsageError
from ...runtime.layout import Layout
from ..host import Call
from ..host.checks import MAX_TOKENS
from ..host.specs import Spec
from ..host.structs import TENSOR_MAP, Filled
from ..host.symbols import minimum

HALF = Layout(
    address="pointer",
    **dict.fromkeys(("page_stride", "head_stride", "token_stride"), "int64"),
    pages="int32",
    page_tokens="int32",
)
KV_CACHE = Layout(
    "jc::KvCache",
    k_map=TENSOR_MAP,
    v_map=TENSOR_MAP,
    table="pointer",
    table_stride="int64",
    v_table_offset="int64",
    page_shift="int32",
    box_tokens="int32",
    k=HALF,
    v=HALF,
    starts="pointer",
)

MIN_TMA_PAGE = 8  # tokens; a kernel that takes smaller pages gathers them

PAIR = ("{}", "{}'s V")
"""What messages call the members of a (K, V) pair."""


class KvCache(NamedTuple):
    """K and V as [pages, heads, tokens, channels]. A linear cache has a page for each request."""

    k: Spec
    v: Spec
    table: Spec | None = None
    starts: Spec | None = None

    @property
    def kv_heads(self) -> int:
        return int(self.k.shape[1])

    @property
    def head_dim(self) -> int:
        return int(self.k.shape[3])

    @property
    def page_tokens(self) -> int:
        return self.k.shape[2]

    @property
    def capacity(self) -> int:
        """The slots that a request can have."""
        slots = self.table.shape[-1] * self.page_tokens if self.table else self.page_tokens
        return minimum(slots, MAX_TOKENS) if self.k.shape[0] else 0

    def group_size(self, q: Spec) -> int:
        """Return the query heads for each KV head."""
        q.require(q.shape[-1] == self.head_dim, f"have the cache's head_dim of {self.head_dim}")
        heads = int(q.shape[-2])
        q.require(
            heads and self.kv_heads and heads % self.kv_heads == 0,
            f"have a multiple of the cache's {self.kv_heads} heads",
        )
        return heads // self.kv_heads

    def fill(self, call: Call, tile_tokens: int, l2_promotion: int = 128) -> Filled:
        """Return the kernels' `KvCache`. `tile_tokens` is 0 for a kernel that does not use TMA."""
        k, v, table, starts = self
        box_tokens, table_stride, v_table_offset, page_shift = tile_tokens, 0, 0, 0
        if table:
            page = int(self.page_tokens)
            box_tokens, page_shift = math.gcd(tile_tokens, page), page.bit_length() - 1
            table_stride = table.strides[0]
            if table.rank == 4:
                table_stride, v_table_offset = table.stride_across_first_two(), table.strides[2]
        if 0 < box_tokens < MIN_TMA_PAGE:
            for half in (k, v):
                half.require(
                    half.span_bytes < 2**36 - 16, "span under 64 GiB, as its pages are small"
                )
        by_tma = tile_tokens and box_tokens >= MIN_TMA_PAGE
        return call.fill(
            KV_CACHE,
            k_map=call.tensor_map(k, box_tokens, None, l2_promotion) if by_tma else None,
            v_map=call.tensor_map(v, box_tokens, None, l2_promotion) if by_tma else None,
            table=table,
            table_stride=table_stride,
            v_table_offset=v_table_offset,
            page_shift=page_shift,
            box_tokens=box_tokens,
            k=half_fields(k),
            v=half_fields(v),
            starts=starts,
        )


def half_fields(half: Spec) -> dict[str, Any]:
    page_stride, head_stride, token_stride, _ = half.byte_strides
    return {
        "address": half,
        "page_stride": page_stride,
        "head_stride": head_stride,
        "token_stride": token_stride,
        "pages": minimum(half.shape[0], MAX_TOKENS),
        "page_tokens": minimum(half.shape[2], MAX_TOKENS),
    }


def find_cache(
    kv: Spec | tuple[Spec, Spec],
    table: Spec | None,
    starts: Spec | None,
    layout: str | None,
    requests: int,
    min_page: int = MIN_TMA_PAGE,
) -> KvCache:
    """Check a cache, with its page table or else its rows' starts."""
    if not table:
        k, v = _halves(kv, layout or (None if isinstance(kv, tuple) else "HND"), is_linear=True)
        if k.shape[0] < requests:
            raise UsageError(
                f"without page_table, kv_cache needs a row for each of {requests} requests, "
                f"and has {k.shape[0]}"
            )
        return KvCache(k, v, None, starts)

    if table.rank == 4:  # K and V entries, into pages of HND as TensorRT-LLM has them
        if not isinstance(kv, tuple):
            kv.require(kv.rank == 4, "be a pool of 4 dimensions, as page_table has K and V entries")
            kv = kv, kv
        layout = layout or "HND"
    k, v = find_pages(kv, layout, min_page)
    _check_table(table, requests)
    if starts:
        raise UsageError("kv_starts goes with a row for each request, not a page_table")
    return KvCache(k, v, table)


def find_pages(
    kv: Spec | tuple[Spec, Spec], layout: str | None, min_page: int
) -> tuple[Spec, Spec]:
    """Return a paged cache's K and V."""
    if isinstance(kv, Spec) and kv.rank == 4:  # vLLM's, whose shape is HND in any order of memory
        kv.require_aligned_rows()
        heads_outermost = kv.strides[1] > kv.strides[2] and 1 not in kv.shape[1:3]
        kv.require(
            layout != "NHD" or not heads_outermost,
            "be [pages, heads, tokens, 2 * D], with no layout; transpose one that has tokens first",
        )
        pair = kv.split_last(2)
        kv, layout = (pair.select(0, 1, 2, 4), pair.advance(3, 1).select(0, 1, 2, 4)), "HND"
    k, v = _halves(kv, layout, is_linear=False)
    require_page_size(int(k.shape[2]), f"kv_cache's page size as {layout}", min_page)
    return k, v


def is_packed(kv: Spec | tuple[Spec, Spec], table: Spec | None) -> bool:
    """Whether this is vLLM's cache, [pages, heads, tokens, 2 * D]."""
    return isinstance(kv, Spec) and kv.rank == 4 and bool(table and table.rank != 4)


def value_dim_of(kv: Spec | tuple[Spec, Spec], table: Spec | None) -> int:
    """Return V's head size from shapes alone, which have not been checked yet."""
    v = kv[-1] if isinstance(kv, tuple) else kv
    v.require(v.rank >= 3, "have heads and channels")
    return v.shape[-1] // 2 if is_packed(kv, table) else v.shape[-1]


def _halves(kv: Spec | tuple[Spec, Spec], layout: str | None, is_linear: bool) -> tuple[Spec, Spec]:
    if layout is None:
        raise UsageError(
            'layout must be "NHD" for pages of [tokens, heads, D] or "HND" for pages of '
            "[heads, tokens, D], not None"
        )
    if isinstance(kv, tuple):
        k, v = kv
        k.require(k.rank == 4, "have 4 dimensions")
    else:
        kv.require(kv.rank == 5 and kv.shape[1] == 2, "be a (K, V) pair or [pages, 2, ...] in 5-D")
        k, v = split_halves(kv)
    if is_linear:
        k.vary(0, 1 if layout == "NHD" else 2)
    v.require(
        v.rank == 4 and v.has_shape((*k.shape[:3], v.shape[3])), f"have K's shape {list(k.shape)}"
    )
    for half in (k, v):
        half.require_aligned_rows()
    return (k.select(0, 2, 1, 3), v.select(0, 2, 1, 3)) if layout == "NHD" else (k, v)


def split_halves(kv: Spec) -> tuple[Spec, Spec]:
    """Return K and V of a tensor whose second dimension holds them."""
    kv.require_aligned_rows()
    others = (0, *range(2, kv.rank))
    return kv.select(*others), kv.advance(1, 1).select(*others)


def require_page_size(size: object, name: str = "the page size", least: int = MIN_TMA_PAGE) -> None:
    if not isinstance(size, int) or size < least or size.bit_count() != 1:
        raise UsageError(f"{name} must be a power of two from {least}, not {size!r}")


def _check_table(table: Spec, requests: int) -> None:
    table.vary(0, max(table.rank - 1, 0))
    rows = table.shape[:-1]
    two_entries = rows[2:] == (2,) and rows[0] * rows[1] == requests
    table.require(
        table.dtype == "int32" and (two_entries or (len(rows) == 1 and rows[0] == requests)),
        f"be int32 [{requests}, max_pages], or [prompts, beams, 2, max_pages] of as many beams",
    )
    table.require_dense_rows()
    if two_entries:
        table.stride_across_first_two()

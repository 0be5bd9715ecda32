"""`paged_attention`: one call for an engine's step. It runs on prefill's kernel."""

from typing import Annotated, Any, TypedDict, Unpack

from ..host import Call, Operator, Result, out_dtype_of
from ..host.checks import default_out_dtype
from ..host.kinds import DType, Flag, Out, Pdl, Scale, Tensor, Tensors
from . import for_model
from .common import CacheOrder, LogitScale, Sinks, SoftCap, Stats, attention_results
from .kv_cache import PAIR, find_cache, value_dim_of
from .prefill import config
from .prefill.operands import Operands
from .prefill.plan import launch_attention
from .prefill.table import Alibi, Chunk, HeadOffset, TotalHeads, Window
from .ragged import find_tokens, length_fields


class PagedOptions(TypedDict, total=False):
    """Each means what it does to prefill. docs/paged-attention.md has them."""

    out: Out | None
    layout: CacheOrder | None
    scale: LogitScale | None
    q_scale: Scale | None
    k_scale: Scale | None
    v_scale: Scale | None
    out_scale: Scale | None
    out_dtype: DType | None
    causal: Flag | None
    window: Window | None
    chunk: Chunk | None
    softcap: SoftCap | None
    sinks: Sinks | None
    alibi: Alibi | None
    head_offset: HeadOffset | None
    total_heads: TotalHeads | None
    stats: Stats | None
    lse: Flag | None
    pdl: Pdl | None


def _results(call: Call) -> list[Result]:
    q = call.q
    q.require(q.rank == 3, "be [tokens, heads, D]")
    shape = (*q.shape[:2], value_dim_of(call.kv_cache, call.page_table))
    dtype = out_dtype_of(call, default_out_dtype(q.dtype))
    return attention_results(shape, dtype, call.stats, as_lse=call.lse)


def _plan(call: Call) -> None:
    queries = find_tokens(call.q, call.cu_seqlens, None)
    requests = queries.requests
    cache = find_cache(call.kv_cache, call.page_table, None, call.layout, requests, min_page=1)
    kv_lengths = length_fields(None, call.seq_lens, requests, cache.capacity)
    launch_attention(call, Operands(call.q, queries, cache, kv_lengths))


@Operator(
    plan=_plan,
    results=_results,
    candidates=config.candidates,
    variants=config.variants,
    required=config.REQUIRED,
    fields=config.TYPE_FIELDS,
    for_model=for_model.paged_rows,
).declare
def paged_attention(
    q: Tensor,
    kv_cache: Annotated[Tensor | tuple[Tensor, Tensor], Tensors(*PAIR)],
    cu_seqlens: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    **options: Unpack[PagedOptions],
) -> Any:
    """Attend from each request's new tokens to a paged cache that already holds them.

    Decodes, drafts, chunks and whole prompts may come in any mix and order. The call never waits
    for the GPU, and one captured CUDA graph serves any mix.

    Args:
        q: `[tokens, heads, D]`. Rows past `cu_seqlens[-1]` are padding, and are not written.
        kv_cache: A (K, V) pair or one tensor of both, with pages of any power of two tokens.
        cu_seqlens: int32 `[requests + 1]`: where each request's queries start.
        seq_lens: int32 `[requests]`, new tokens included.
        page_table: int32 `[requests, max_pages]`.
        options: `layout`, `out`, the scales and the features: see docs/paged-attention.md.

    Returns:
        The output, `[tokens, heads, V's head size]`; with `stats`, also the statistics.
    """

"""The checks and launches of decode attention and of the generation step."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from ....errors import UsageError
from ...host import Build, Call, Result, out_dtype_of
from ...host.checks import MAX_TOKENS, integer
from ...host.specs import Spec
from ...host.structs import Filled
from ...host.symbols import ceil_div, maximum, minimum
from ..common import MAX_DRAFTS, attention_results
from ..kv_cache import KvCache, find_cache, is_packed, value_dim_of
from ..rope import NO_ROPE
from .config import append_for
from .table import PACKED_QKV, PARAMS, ROTARY_PARAMS, STRIDES


class _Batch(NamedTuple):
    tokens: int
    requests: int
    max_q: int | None  # the most drafts of a request; None without speculation
    cache: KvCache


def decode_results(call: Call) -> list[Result]:
    return _results(call, call.q.shape, call.q.dtype)


def step_results(call: Call) -> list[Result]:
    qkv, kv = call.qkv, call.kv_cache
    k = kv[0] if isinstance(kv, tuple) else kv
    qkv.require(qkv.rank == 2, "be [tokens, (heads + 2 * kv_heads) * head_dim]")
    k.require(k.rank >= 4 and k.shape[-1] > 1, "have 4 or 5 dimensions")
    tokens_first = call.layout == "NHD" and not is_packed(kv, call.page_table)
    kv_heads, head_dim = k.shape[-2 if tokens_first else -3], value_dim_of(kv, call.page_table)
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    qkv.require(heads > 0, "have room for Q beside the cache's heads: is layout right?")
    return _results(call, (qkv.shape[0], heads, head_dim), qkv.dtype)


def _results(call: Call, shape: tuple[int, ...], dtype: str) -> list[Result]:
    return attention_results(shape, out_dtype_of(call, dtype), call.stats)


def plan_decode(call: Call) -> None:
    q = call.q
    q.require(q.rank == 3, "be [tokens, heads, head_dim]")
    batch = _find_batch(call, q)
    if call.rope and not call.position_shift:
        raise UsageError(
            "decode_attention takes Q and K already rotated, unless position_shift is on; "
            "generation_step rotates them"
        )
    build, out, fields = _check_attention(call, q, batch)
    q.require_aligned_rows()
    _Attention(call, build, q, out, batch, fields | {"after_append": False}).launch()


def plan_step(call: Call) -> None:
    qkv = call.qkv
    qkv.require(qkv.rank == 2, "be [tokens, (heads + 2 * kv_heads) * head_dim]")
    batch = _find_batch(call, qkv)
    heads = _count_query_heads(qkv, batch.cache)
    qkv.require_aligned_rows()
    if call.bias:
        call.bias.require_dense(qkv.dtype, qkv.shape[1])
        call.bias.require_aligned()
    for half in (batch.cache.k, batch.cache.v):
        half.require_no_overlap()
    for name in ("k_scale", "v_scale"):
        if getattr(call, name) == 0:
            raise UsageError(f"{name} must not be zero: the cache holds values divided by it")
    q = replace(qkv, shape=(batch.tokens, heads, batch.cache.head_dim))
    build, out, fields = _check_attention(call, q, batch)

    # The rotated Q waits in the output: a row's result is written after its Q has been read.
    fits_in_out = out.dtype == q.dtype and out.is_apart_from(qkv)
    rotated = out if fits_in_out else call.allocate(Result("q", q.shape, q.dtype))
    attention = _Attention(call, build, rotated, out, batch, fields | {"after_append": True})
    if batch.tokens and batch.requests:
        _launch_append(call, append_for(build), attention, batch, heads)
    attention.launch()


def _find_batch(call: Call, q: Spec) -> _Batch:
    q.vary(0)
    tokens, seq_lens, max_q = q.shape[0], call.seq_lens, _count_drafts(call)
    if max_q:
        seq_lens.vary(0)
        shape = (math.prod(seq_lens.shape),)
    elif call.indirection and seq_lens.rank == 2 and math.prod(seq_lens.shape) == tokens:
        call.indirection.vary(0)
        shape = call.indirection.shape[:2]
    else:
        shape = (tokens,)
    seq_lens.require_dense("int32", *shape)
    requests = seq_lens.shape[0] if len(shape) == 1 else math.prod(seq_lens.shape)
    drafts = max_q or 1
    call.check_shapes(requests=requests, max_q=drafts, mask_words=ceil_div(drafts, 32))
    if not call.q_lens:
        rule = f"have {drafts} tokens for each of {requests} requests, as there is no q_lens"
        q.require(tokens == requests * drafts, rule)

    cache = find_cache(call.kv_cache, call.page_table, call.kv_starts, call.layout, requests)
    k, v = cache.k, cache.v
    k.require(0 not in k.shape, "not be empty")
    v.require(v.dtype == k.dtype and v.shape[3] == k.shape[3], "have K's dtype and head size")
    return _Batch(tokens, requests, max_q, cache)


def _count_drafts(call: Call) -> int | None:
    if call.max_q is not None:
        return int(call.max_q)
    if shaped := call.mask or call.position_offsets:
        shaped.require(shaped.rank > 1, "have a row of drafts for each request")
        return integer("max_q", shaped.shape[1], 1, MAX_DRAFTS)
    if call.q_lens:
        raise UsageError("q_lens needs a mask or max_q, to bound it")
    return None


def _count_query_heads(qkv: Spec, cache: KvCache) -> int:
    all_heads, spare = divmod(int(qkv.shape[1]), cache.head_dim)
    heads = all_heads - 2 * cache.kv_heads
    qkv.require(
        heads > 0 and not spare and not heads % cache.kv_heads,
        f"hold Q, K and V for the cache's {cache.kv_heads} heads of {cache.head_dim} channels",
    )
    return heads


def _check_attention(call: Call, q: Spec, batch: _Batch) -> tuple[Build, Spec, dict[str, Any]]:
    """Return the variant, the output, and the fields of `Params` that no GPU has a say in."""
    cache = batch.cache
    group_size = cache.group_size(q)
    call.check_shapes(heads=q.shape[1])
    beams, max_length, indirection_stride = _find_beams(call.indirection, batch.requests)
    build = call.choose(
        dtype=q.dtype,
        kv_dtype=cache.k.dtype,
        out_dtype=out_dtype_of(call, q.dtype),
        head_dim=cache.head_dim,
        group_size=group_size,
        max_q=batch.max_q,
        beams=beams,
    )
    cyclic = _find_cyclic_window(call, batch)
    if call.rope:
        call.rope.require_fit(cache.head_dim)
    elif call.position_shift:
        raise UsageError("position_shift needs a rope")
    out, *stats = call.results()
    out.require_shape(out.dtype, *q.shape)
    out.require_aligned_rows()
    for spec in stats:
        spec.require_contiguous(alignment=8)

    if not call.cyclic_window:
        max_length = minimum(max_length, cache.capacity) if call.indirection else cache.capacity
    fields = {
        "scale": cache.head_dim**-0.5 if call.scale is None else call.scale,
        "requests": batch.requests,
        "max_length": max_length,
        "group_size": group_size,
        "tokens": batch.tokens,
        "max_q": batch.max_q or 1,
        "cyclic": cyclic,
        "beams": beams,
        "indirection_stride": indirection_stride,
    }
    return build, out, fields


def _find_beams(indirection: Spec | None, requests: int) -> tuple[int, int, int]:
    """Return the beams of a prompt, the length that the indirection covers, and its stride."""
    if not indirection:
        return 1, MAX_TOKENS, 0
    indirection.vary(0, 2)
    shape = indirection.shape
    indirection.require(
        indirection.dtype == "int32" and len(shape) == 3 and shape[0] * shape[1] == requests,
        f"be int32 [prompts, beams, max_length] with {requests} beams in all",
    )
    indirection.require_dense_rows()
    return int(shape[1]), shape[2], indirection.stride_across_first_two()


def _find_cyclic_window(call: Call, batch: _Batch) -> dict[str, int]:
    size, sinks, cache = call.cyclic_window, call.sink_tokens, batch.cache
    if size is None:
        if sinks:
            raise UsageError("sink_tokens needs a cyclic_window")
        return {"size": MAX_TOKENS, "sink_tokens": 0, "bubble": 0}
    integer("sink_tokens", sinks, 0, size - 1)
    bubble = -sinks % cache.page_tokens if cache.table else 0
    if size + bubble > cache.capacity:
        raise UsageError(
            f"a cyclic_window of {size} with {sinks} sink_tokens takes {size + bubble} slots, "
            f"and a request has {cache.capacity}"
        )
    if batch.max_q and batch.max_q > size - sinks:
        raise UsageError(
            f"{batch.max_q} drafts do not fit the cyclic_window's ring of {size - sinks}"
        )
    return {"size": size, "sink_tokens": sinks, "bubble": bubble}


class _Attention:
    """The attention kernel's launch, whose arguments `append` takes too."""

    def __init__(
        self, call: Call, build: Build, q: Spec, out: Spec, batch: _Batch, fields: dict[str, Any]
    ) -> None:
        self._call, self._batch, self._kernel = call, batch, call.load(build)
        constants = self._kernel.constants
        blocks_per_head = ceil_div(fields["group_size"] * fields["max_q"], build.params["rows"])
        columns = batch.cache.kv_heads * blocks_per_head
        self._grid = (columns, max(1, call.sm_count // columns))
        blocks = math.prod(self._grid)
        scratch, counters = call.scratch(blocks * constants["block_scratch"], blocks)
        self.cache = batch.cache.fill(call, constants["tile_tokens"] if constants["tma"] else 0)
        self._fields = fields | {
            "q": q,
            "q_strides": STRIDES.name_in_order(q.strides[:2]),
            "out_strides": STRIDES.name_in_order(out.strides[:2]),
            "scratch": scratch,
            "counters": counters,
            "blocks_per_head": blocks_per_head,
        }

    def params(self, with_rope: bool) -> Filled:
        if not with_rope:
            return self._call.fill(PARAMS, **self._fields)
        return self._call.fill(
            ROTARY_PARAMS, rope=bytes(self._call.rope or NO_ROPE), **self._fields
        )

    def launch(self) -> None:
        if self._batch.tokens and self._batch.requests:
            params = self.params(with_rope=bool(self._call.position_shift))
            self._call.launch(self._kernel, self.cache, params, grid=self._grid)


def _launch_append(
    call: Call, build: Build, attention: _Attention, batch: _Batch, heads: int
) -> None:
    kernel, cache = call.load(build), batch.cache
    kernel.module.prefer_max_carveout()
    all_heads, slots = heads + 2 * cache.kv_heads, batch.requests * (batch.max_q or 1)
    # As many blocks as run at once, since a second wave would hold the attention back.
    blocks_per_slot = maximum(2 * call.sm_count // slots, 1)
    fewest = 8 * kernel.constants["block"] // cache.head_dim
    heads_per_block = minimum(
        maximum(ceil_div(all_heads, blocks_per_slot), fewest),
        kernel.constants["channels"] // cache.head_dim,
    )
    qkv = call.fill(
        PACKED_QKV,
        rows=call.qkv,
        stride=call.qkv.strides[0],
        heads=heads,
        kv_heads=cache.kv_heads,
        head_dim=cache.head_dim,
        heads_per_block=heads_per_block,
    )
    grid = (slots, ceil_div(all_heads, heads_per_block))
    call.launch(kernel, attention.cache, attention.params(with_rope=True), qkv, grid=grid)

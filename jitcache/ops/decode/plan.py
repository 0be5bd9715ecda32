"""All that a decode call can decide from its options and shapes alone, done once for each set."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...runtime.function import Function
from ..kv_cache import CacheLayout, PackCache, cache_layout
from ..rope import NO_ROPE
from ..rules import require_known
from ..scratch import Scratch, shared_scratch
from ..tensors import Spec, allocator, dense, require_one_gpu, sm_count, specialize
from .config import APPEND, ATTENTION, DecodeConfig, choose_config
from .features import Extras, Features, Options, count_drafts, find_beams, find_cyclic_window

SIZES = struct.Struct("@4q 8i f 5i q")  # Params from `q_strides` to `indirection_stride`
QKV_SIZES = struct.Struct("@q 4i")  # PackedQkv from `stride` on

Allocate = Callable[[], torch.Tensor]


class Append(NamedTuple):
    function: Function
    grid: tuple[int, int]
    allocate_q: Allocate
    sizes: bytes
    rope: bytes


@dataclass(frozen=True, slots=True)
class Plan:
    function: Function
    device: int
    grid: tuple[int, int] | None  # None for a batch of no tokens
    pack_cache: PackCache
    scratch: Scratch
    allocate_out: Allocate
    allocate_stats: Allocate
    default_scale: float
    sizes: bytes
    rope: bytes  # empty unless the attention itself rotates
    append: Append | None


def plan_decode(
    key: Any,
    q: Spec,
    k: Spec,
    v: Spec | None,
    seq_lens: Spec,
    page_table: Spec | None,
    out: Spec | None = None,
    *optional: Spec | None,
) -> Plan:
    """`key` is the layout alone, or (layout, whether `q` is a step's QKV, the features' items)."""
    layout, step, items = key if optional else (key, False, ())
    require_known(dict(items), Features.__annotations__, "keyword")
    options = Options(step, **{name: value for name, value in items if value is not None})
    extras = Extras(*optional)

    qkv = q._replace(name="qkv") if step else None
    if qkv:
        qkv.require(len(qkv.shape) == 2, "be [tokens, (heads + 2 * kv_heads) * head_dim]")
    else:
        q.require(len(q.shape) == 3, "be [tokens, heads, head_dim]")
    tokens = q.shape[0]
    requests = _count_requests(seq_lens, tokens, options, extras)
    max_q = count_drafts(options, extras, requests)
    if max_q and not extras.q_lens:
        rule = f"have {max_q} tokens for each of {requests} requests, as there is no q_lens"
        (qkv or q).require(tokens == requests * max_q, rule)

    cache = cache_layout(k, v, page_table, layout, requests)
    cache.check_starts(extras.kv_starts, requests)
    cache.k.require(0 not in cache.k.shape, "not be empty")
    same = (cache.v.dtype, cache.v.shape) == (cache.k.dtype, cache.k.shape)
    cache.v.require(same, "have K's dtype and head size")
    q = _q_within(qkv, extras.bias, cache) if qkv else q
    group_size = cache.group_size(q)
    beams = find_beams(extras.indirection, requests)
    config = choose_config(
        vars(options)
        | {"dtype": q.dtype, "kv_dtype": cache.k.dtype, "head_dim": cache.head_dim}
        | {"out_dtype": options.out_dtype or (out and out.dtype), "sinks": bool(extras.sinks)}
        | {"group_size": group_size, "max_q": max_q, "beams": beams.width}
    )
    max_q = max_q or 1
    cyclic = find_cyclic_window(options, cache, max_q)
    options.check_rope(cache.head_dim)
    (qkv or q).require_aligned_rows()
    out, stats = _results(q, out, getattr(torch, config.out_dtype), extras)
    require_one_gpu(q, cache.k, cache.v, seq_lens, cache.table, out, *extras)

    function = specialize(ATTENTION, q.device, vars(config))
    constants = function.cubin.constants
    tile_tokens = constants["tile_tokens"] if constants["tma"] else 0
    blocks_per_head = -(-group_size * max_q // config.rows)
    columns = cache.kv_heads * blocks_per_head
    rows = max(1, sm_count(q.device) // columns)
    sizes = SIZES.pack(
        *q.strides[:2],
        *out.strides[:2],
        requests,
        beams.length if options.cyclic_window else min(beams.length, cache.capacity),
        group_size,
        blocks_per_head,
        step,
        tokens,
        max_q,
        options.window or 0,
        options.softcap or 0,
        *cyclic,
        bool(options.position_shift),
        beams.width,
        beams.stride,
    )
    rope = bytes(options.rope or NO_ROPE)
    return Plan(
        function,
        q.device,
        (columns, rows) if requests and tokens else None,
        cache.packer(tile_tokens),
        shared_scratch(q.device, columns * rows * constants["block_scratch"], columns * rows),
        allocator(out),
        allocator(stats),
        cache.head_dim**-0.5,
        sizes,
        rope if options.position_shift else b"",
        _plan_append(config, qkv, q, cache, requests * max_q, rope) if qkv else None,
    )


def _count_requests(seq_lens: Spec, tokens: int, options: Options, extras: Extras) -> int:
    shape: tuple[int, ...] = (tokens,)
    if options.max_q is not None or any(extras[:3]):
        shape = (math.prod(seq_lens.shape),)
    elif extras.indirection and len(seq_lens.shape) == 2 and math.prod(seq_lens.shape) == tokens:
        shape = extras.indirection.shape[:2]
    seq_lens.require_dense(torch.int32, *shape)
    return math.prod(shape)


def _q_within(qkv: Spec, bias: Spec | None, cache: CacheLayout) -> Spec:
    """Return the Q that `append` makes of a packed row."""
    tokens, width = qkv.shape
    all_heads, spare = divmod(width, cache.head_dim)
    heads = all_heads - 2 * cache.kv_heads
    qkv.require(
        heads > 0 and not spare and not heads % cache.kv_heads,
        f"hold Q, K and V for the cache's {cache.kv_heads} heads of {cache.head_dim} channels",
    )
    if bias:
        bias.require_dense(qkv.dtype, width)
    for half in (cache.k, cache.v):
        half.require_no_overlap()
    return dense("qkv", (tokens, heads, cache.head_dim), qkv.dtype, qkv.device)


def _results(q: Spec, out: Spec | None, dtype: torch.dtype, extras: Extras) -> tuple[Spec, Spec]:
    tokens, heads, _ = q.shape
    out = out or dense("out", q.shape, dtype, q.device)
    out.require_shape(dtype, *q.shape)
    out.require_aligned_rows()
    out.require_no_overlap()
    stats = extras.stats or dense("stats", (tokens, heads, 2), torch.float32, q.device)
    stats.require_dense(torch.float32, tokens, heads, 2)
    if extras.sinks:
        extras.sinks.require_dense(torch.float32, heads)
    return out, stats


def _plan_append(
    config: DecodeConfig, qkv: Spec, q: Spec, cache: CacheLayout, slots: int, rope: bytes
) -> Append:
    function = specialize(APPEND, q.device, config.for_append())
    function._module(q.device).leave_room_for_next_kernel()
    constants, heads = function.cubin.constants, q.shape[1]
    all_heads = heads + 2 * cache.kv_heads
    # As many blocks as run at once, since a second wave would hold the attention back.
    blocks = max(1, 2 * sm_count(q.device) // max(slots, 1))
    least, most = (
        size // cache.head_dim for size in (8 * constants["block"], constants["channels"])
    )
    heads_per_block = min(max(-(-all_heads // blocks), least), most)
    sizes = QKV_SIZES.pack(qkv.strides[0], heads, cache.kv_heads, cache.head_dim, heads_per_block)
    return Append(function, (slots, -(-all_heads // heads_per_block)), allocator(q), sizes, rope)

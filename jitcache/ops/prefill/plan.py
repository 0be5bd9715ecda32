"""All that a prefill call can decide from its options and shapes alone, done once for each set."""

import math
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ...errors import UsageError
from ...runtime.function import Function
from ..kv_cache import PackCache
from ..ragged import find_tokens
from ..rules import require_known
from ..scratch import Scratch, shared_scratch
from ..tensors import Spec, allocator, dense, require_one_gpu, sm_count, specialize
from ..tiles import encode_rows
from .config import ATTENTION, choose_config
from .features import Extras, Features, Options
from .inputs import Batch, Inputs, find_inputs

SIZES = struct.Struct("@3q 6i f 4i")  # Params from `out_strides` on
BLOCKS = struct.Struct("@2i")  # the end of an InputScale


class Plan(NamedTuple):
    function: Function
    device: int
    blocks: int
    encode_q: Callable[[int], bytes]
    pack_cache: PackCache
    inputs: Inputs
    scratch: Scratch
    allocate_out: Callable[[], torch.Tensor]
    allocate_stats: Callable[[], torch.Tensor]
    scale_blocks: list[bytes]
    sizes: bytes


def plan_prefill(
    key: Any, q: Spec, k: Spec | None, v: Spec | None, out: Spec | None, *optional: Spec | None
) -> Plan:
    """`key` is (layout, kv_heads, the features' items). `optional` is a Batch and Extras."""
    layout, kv_heads, items = key
    require_known(dict(items), Features.__annotations__, "keyword")
    options = Options(**{name: value for name, value in items if value is not None})
    batch, extras = Batch(*optional[: len(Batch._fields)]), Extras(*optional[len(Batch._fields) :])

    inputs = find_inputs(q, k, v, batch, layout, kv_heads)
    q, queries, cache = inputs[:3]
    rows, heads, tokens, _ = queries.spec.shape
    group_size = cache.group_size(q)
    block_sizes = options.block_sizes()
    config = choose_config(
        vars(options)
        | {"dtype": q.dtype, "kv_dtype": cache.k.dtype, "v_dtype": cache.v.dtype}
        | {"out_dtype": options.out_dtype or (out and out.dtype)}
        | {"head_dim": cache.head_dim, "value_dim": cache.v.shape[3]}
        | {"softcap": options.cap(), "sinks": bool(extras.sinks), "mask": bool(extras.mask_bits)}
        | {"block_size": math.gcd(*block_sizes[1:])}
    )

    shape, dtype = (*q.shape[:-1], config.value_dim), getattr(torch, config.out_dtype)
    out = out or dense("out", shape, dtype, q.device)
    out.require_shape(dtype, *shape)
    out.require_no_overlap()
    stats = extras.stats or dense("stats", (*shape[:-1], 2), torch.float32, q.device)
    stats.require_dense(torch.float32, *shape[:-1], 2)
    for of_heads in filter(None, (extras.sinks, extras.alibi)):
        of_heads.require_dense(torch.float32, heads)
    sizes = SIZES.pack(
        *find_tokens(out, batch.cu_seqlens, None, 4 * dtype.itemsize).strides,
        *(queries.requests, heads, group_size),
        *options.band(has_mask=bool(extras.mask_bits)),
        options.cap(),
        *options.slope_heads(heads, extras.alibi),
        *_mask_tiles(extras, inputs, batch),
    )
    scale_blocks = _scale_blocks(extras, block_sizes, inputs, batch)
    require_one_gpu(q, cache.k, cache.v, out, *optional)

    function = specialize(ATTENTION, q.device, vars(config))
    tile_q = function.cubin.constants["tile_q"]
    most_works = heads * (rows * tokens // tile_q + queries.requests) if rows * tokens else 0
    return Plan(
        function,
        q.device,
        min(most_works, sm_count(q.device)) if queries.requests else 0,
        partial(encode_rows, queries.spec, tile_q),
        cache.packer(config.tile_kv),
        inputs,
        shared_scratch(q.device, 0, 2),
        allocator(out),
        allocator(stats),
        scale_blocks,
        sizes,
    )


def _mask_tiles(extras: Extras, inputs: Inputs, batch: Batch) -> tuple[int, ...]:
    bits, rows = extras.mask_bits, extras.mask_rows
    if not bits or not rows:
        return 0, 0
    bits.require(len(bits.shape) == 3, "be int32 [rows / 64, columns / 64, 128]")
    bits.require_dense(torch.int32, *bits.shape[:2], 128)
    rows.require_dense(torch.int32, inputs.queries.requests + 1)
    if keys := _whole_lengths(inputs, batch)[1]:
        bits.require(64 * bits.shape[1] >= keys, f"have columns for {keys} keys")
    return bits.shape[:2]


def _scale_blocks(
    extras: Extras, block_sizes: tuple[int, ...], inputs: Inputs, batch: Batch
) -> list[bytes]:
    if not block_sizes:
        return [BLOCKS.pack(0, 0)] * 3
    packed = []
    heads = (inputs.q.shape[-2], inputs.cache.kv_heads, inputs.cache.kv_heads)
    queries, keys = _whole_lengths(inputs, batch)
    for scales, size, count, tokens in zip(
        extras[-3:], block_sizes, heads, (queries, keys, keys), strict=True
    ):
        if not scales:
            raise UsageError("block_size needs tensors for all of q_scale, k_scale and v_scale")
        scales.require(
            len(scales.shape) == 3 and scales.shape[2] * size >= max(tokens, 1),
            f"be [requests, heads, blocks] with a scale for each {size} tokens",
        )
        scales.require_dense(torch.float32, inputs.queries.requests, count, scales.shape[2])
        packed.append(BLOCKS.pack(size, scales.shape[2]))
    return packed


def _whole_lengths(inputs: Inputs, batch: Batch) -> tuple[int, int]:
    """Return each request's queries and keys; 0 where only the GPU knows."""
    queries = 0 if batch.cu_seqlens or batch.q_lens else inputs.queries.most
    return queries, 0 if any(batch[2:]) or inputs.kv_follows_q else inputs.cache.capacity

"""All that a decode call can decide from its tensors' shapes alone, done once for each set."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from ...errors import UsageError
from ...registry import Registry
from ...runtime.function import Function
from ..kv_cache import cache_layout
from ..tensors import RawSpec, Spec, require_one_gpu
from .config import KERNEL, choose_config


class Plan(NamedTuple):
    function: Function
    grid: tuple[int, int]
    pack_cache: Callable[[int, int, int], bytes]  # from the addresses of K, V and the table
    scratch: tuple[int, int]  # bytes and counters
    default_scale: float
    sizes: tuple[int, ...]  # the end of the kernel's Params


@lru_cache(maxsize=1024)
def plan_decode(
    registry: Registry,  # the default one, so that a change of it gives new plans
    raw_q: RawSpec,
    raw_k: RawSpec,
    raw_v: RawSpec | None,
    raw_lens: RawSpec,
    raw_table: RawSpec | None,
    raw_out: RawSpec | None,
    layout: str | None,
) -> Plan:
    q, seq_lens = Spec.named("q", raw_q), Spec.named("seq_lens", raw_lens)
    q.require(len(q.shape) == 3, "be [requests, heads, head_dim]")
    requests, heads, head_dim = q.shape
    seq_lens.require(
        seq_lens.dtype is torch.int32 and seq_lens.shape == (requests,), f"be int32 [{requests}]"
    )
    seq_lens.require_dense_rows()

    cache = cache_layout(
        Spec.named("kv_cache[0]" if raw_v else "kv_cache", raw_k),
        raw_v and Spec.named("kv_cache[1]", raw_v),
        raw_table and Spec.named("page_table", raw_table),
        layout,
        requests,
    )
    q.require(head_dim == cache.head_dim, f"have the cache's head_dim of {cache.head_dim}")
    group_size, spare = divmod(heads, cache.kv_heads)
    q.require(
        group_size > 0 and not spare, f"have a multiple of the cache's {cache.kv_heads} heads"
    )
    config = choose_config(q.dtype, cache.k.dtype, head_dim, group_size)
    q.require_aligned_rows()

    dense = (heads * head_dim, head_dim, 1)
    out = Spec.named("out", raw_out or (q.shape, dense, q.dtype, q.device))
    out.require((out.shape, out.dtype) == (q.shape, q.dtype), "have q's dtype and shape")
    out.require_aligned_rows()
    if requests:
        out.require_no_overlap()
    require_one_gpu(q, cache.k, cache.v, seq_lens, cache.table or q, out)

    gpu = torch.cuda.get_device_properties(q.device)
    if gpu.major != 9:
        raise UsageError(f"decode_attention needs a Hopper GPU (sm_90), not the {gpu.name}")
    with torch.cuda.device(q.device):
        function = KERNEL.specialize(**vars(config))

    blocks_per_head = -(-group_size // config.heads)
    columns = cache.kv_heads * blocks_per_head
    rows = max(1, gpu.multi_processor_count * config.blocks_per_sm // columns)
    constants = function.cubin.constants
    box = (config.tile_tokens, constants["box_channels"])
    return Plan(
        function,
        (columns, rows),
        lru_cache(maxsize=256)(partial(cache.pack, box=box)),  # an entry for each layer
        (columns * rows * constants["block_scratch"], columns * rows),
        head_dim**-0.5,
        (requests, group_size, blocks_per_head, *q.strides[:2], *out.strides[:2]),
    )

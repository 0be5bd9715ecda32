"""All that a decode call can decide from its tensors' shapes alone, done once for each set."""

import struct
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from ...errors import UsageError
from ...runtime.function import Function
from ..kv_cache import cache_layout
from ..scratch import Scratch, shared_scratch
from ..tensors import Spec, allocator, require_one_gpu
from .config import KERNEL, choose_config

SIZES = struct.Struct("@3i 4q")  # Params from `requests` on


class Plan(NamedTuple):
    function: Function
    device: int
    grid: tuple[int, int] | None  # None for a batch of no requests
    pack_cache: Callable[[int, int, int], bytes]  # from the addresses of K, V and the table
    scratch: Scratch
    allocate_out: Callable[[], torch.Tensor]
    default_scale: float
    sizes: bytes


def plan_decode(
    layout: str | None,
    q: Spec,
    k: Spec,
    v: Spec | None,
    seq_lens: Spec,
    page_table: Spec | None,
    out: Spec | None,
) -> Plan:
    q.require(len(q.shape) == 3, "be [requests, heads, head_dim]")
    requests, heads, head_dim = q.shape
    seq_lens.require(
        seq_lens.dtype is torch.int32 and seq_lens.shape == (requests,), f"be int32 [{requests}]"
    )
    seq_lens.require_dense_rows()

    cache = cache_layout(k, v, page_table, layout, requests)
    q.require(head_dim == cache.head_dim, f"have the cache's head_dim of {cache.head_dim}")
    group_size, spare = divmod(heads, cache.kv_heads)
    q.require(
        group_size > 0 and not spare, f"have a multiple of the cache's {cache.kv_heads} heads"
    )
    config = choose_config(q.dtype, cache.k.dtype, head_dim, group_size)
    q.require_aligned_rows()

    out = out or q._replace(name="out", strides=(heads * head_dim, head_dim, 1))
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
    rows = max(1, gpu.multi_processor_count // columns)
    constants = function.cubin.constants
    box = (config.tile_tokens, constants["box_channels"])
    sizes = (requests, group_size, blocks_per_head, *q.strides[:2], *out.strides[:2])
    return Plan(
        function,
        q.device,
        (columns, rows) if requests else None,
        lru_cache(maxsize=256)(partial(cache.pack, box=box)),  # an entry for each layer
        shared_scratch(q.device, columns * rows * constants["block_scratch"], columns * rows),
        allocator(out),
        head_dim**-0.5,
        SIZES.pack(*sizes),
    )

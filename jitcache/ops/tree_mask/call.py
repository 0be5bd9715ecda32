"""`prepare_tree_mask`."""

import struct
from typing import Any, NamedTuple

import torch

from ...errors import UsageError
from ..library import CustomOp, is_traced
from ..plans import PlanCache
from ..tensors import current_stream
from .plan import SIZES, Tiling, plan_mask

_PARAMS = struct.Struct(f"@7P {SIZES.size}s")  # kernels_src/tree_mask/expand.cu


class TreeMask(NamedTuple):
    bits: torch.Tensor  # uint32 [words]
    offsets: torch.Tensor  # int64 [requests]: each one's first word; -1 where it did not fit
    starts: torch.Tensor  # int32 [requests]: the key of each one's first column


_plans = PlanCache(plan_mask, "mask", "q_lens", "kv_lens", "first_sparse", *TreeMask._fields)


def prepare_tree_mask(
    mask: torch.Tensor,
    q_lens: torch.Tensor,
    kv_lens: torch.Tensor,
    first_sparse: torch.Tensor | None = None,
    *,
    group_size: int,
    tile_q: int,
    tile_kv: int,
    step_q: int,
    step_kv: int,
    max_kv_len: int | None = None,
    out: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None,
    pdl: bool = True,
) -> TreeMask:
    """Expand the drafts' mask into a tiled bit mask, in one launch. See docs/tree-mask.md.

    Args:
        mask: int32 `[requests, max_q, ceil(max_q / 32)]`, as `decode_attention` takes it.
        q_lens: int32 `[requests]`: the drafts of each.
        kv_lens: int32 `[requests]`, drafts included.
        first_sparse: int32 `[requests]`: the key of the first draft; by default `kv_lens - q_lens`.
        group_size: Query heads for each KV head.
        tile_q: Rows in a tile. `tile_kv` is its columns.
        step_q: Rows in a step, a multiple of `tile_q`. Likewise `step_kv`.
        max_kv_len: Sizes the result where `first_sparse` is given and `out` is not.
        out: (bits, offsets, starts) to write to, whatever they hold. Then nothing is allocated.
        pdl: Let the kernel set itself up while the one before it finishes.
    """
    if is_traced(mask):
        traced: TreeMask = _OP(
            out, mask=mask, q_lens=q_lens, kv_lens=kv_lens, first_sparse=first_sparse,
            group_size=group_size, tile_q=tile_q, tile_kv=tile_kv, step_q=step_q, step_kv=step_kv,
            max_kv_len=max_kv_len, pdl=pdl,
        )  # fmt: skip
        return traced
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 3):
        raise UsageError("out must be three tensors: the bits, the offsets and the starts")
    tensors = _plans.complete(mask, q_lens, kv_lens, first_sparse, *(out or [None] * 3))
    options = (Tiling(group_size, tile_q, tile_kv, step_q, step_kv), max_kv_len)
    function, device, grid, allocators, sizes = _plans.get(options, tensors)
    result = TreeMask(*(out or (allocate() for allocate in allocators)))
    if grid:
        params = _PARAMS.pack(*(tensor.data_ptr() for tensor in (*tensors[:4], *result)), sizes)
        stream = current_stream(device)
        function(params, grid=grid, stream=stream, device=device, pdl=pdl)
    return result


def _results(mask: torch.Tensor, **call: Any) -> list[torch.Tensor]:
    tiling = Tiling(*(call[name] for name in Tiling._fields))
    tiling.check()
    requests, max_q = mask.shape[:2]
    words = tiling.most_words(max_q, None if call["first_sparse"] is None else call["max_kv_len"])
    sizes = {torch.uint32: requests * words, torch.int64: requests, torch.int32: requests}
    return [mask.new_empty(size, dtype=dtype) for dtype, size in sizes.items()]


_OP = CustomOp(
    prepare_tree_mask,
    "Tensor mask, Tensor q_lens, Tensor kv_lens, "
    "int group_size, int tile_q, int tile_kv, int step_q, int step_kv",
    {"Tensor": "first_sparse", "SymInt": "max_kv_len", "bool": "pdl"},
    _results,
    join=TreeMask,
)

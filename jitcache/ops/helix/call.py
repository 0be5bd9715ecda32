"""`helix_merge`."""

import struct
from typing import Any

import torch

from ..library import CustomOp, is_traced
from ..plans import PlanCache, absent
from ..tensors import current_stream, pack_float_scales, pack_scales, require_aligned
from .plan import SIZES, plan_merge

_PARAMS = struct.Struct(f"@5P 16s {SIZES.size}s")  # kernels_src/helix/merge.cu

_plans = PlanCache(plan_merge, "outputs", "stats", "sinks", "out", "out_stats")
_NO_SINKS, _NO_OUT, _NO_STATS = absent(), absent(), absent()


def helix_merge(
    outputs: torch.Tensor,
    stats: torch.Tensor,
    *,
    scale: float | torch.Tensor = 1.0,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_stats: bool | torch.Tensor | None = None,
    pdl: bool = True,
) -> Any:
    """Join the attention of ranks that each saw a part of the history.

    Args:
        outputs: Each rank's normalised result: float16 or bfloat16 `[ranks, tokens, heads * D]` or
            `[ranks, tokens, heads, D]`. That of a rank with no weight may hold anything.
        stats: float32 `[ranks, tokens, heads, 2]`, as `decode_attention` returns them.
        scale: Multiplies the result: a number, or one float32 on the GPU.
        sinks: float32 `[heads]`: attention sinks, which the ranks must have left out.
        out: Where to write the result, which has the shape and dtype of one rank's.
        out_stats: True to get the merged statistics too, or a tensor to write them to.
        pdl: Let the kernel set itself up while the one before it finishes.

    Returns:
        The output; with `out_stats`, the output and the statistics.
    """
    if is_traced(outputs):
        return _OP(
            out,
            outputs=outputs,
            stats=stats,
            scale=scale,
            sinks=sinks,
            out_stats=out_stats,
            pdl=pdl,
        )
    sinks = _NO_SINKS if sinks is None else sinks
    merged = _NO_STATS if out_stats is None or isinstance(out_stats, bool) else out_stats
    function, device, blocks, allocate_out, allocate_stats, sizes = _plans.get(
        None, (outputs, stats, sinks, _NO_OUT if out is None else out, merged)
    )
    out = allocate_out() if out is None else out
    merged = allocate_stats() if out_stats is True else merged
    if blocks:
        params = _PARAMS.pack(
            require_aligned("outputs", outputs.data_ptr()),
            require_aligned("stats", stats.data_ptr(), 8),
            sinks.data_ptr(),
            require_aligned("out", out.data_ptr()),
            require_aligned("out_stats", merged.data_ptr(), 8),
            (pack_float_scales if type(scale) is float else pack_scales)(("scale",), device, scale),
            sizes,
        )
        stream = current_stream(device)
        function(params, grid=blocks, stream=stream, device=device, pdl=pdl)
    return out if merged is _NO_STATS else (out, merged)


def _results(outputs: torch.Tensor, stats: torch.Tensor, **call: Any) -> list[torch.Tensor]:
    of_ranks = [outputs, stats] if call["out_stats"] else [outputs]
    return [tensor.new_empty(tensor.shape[1:]) for tensor in of_ranks]


_OP = CustomOp(
    helix_merge,
    "Tensor outputs, Tensor stats",
    {"float|Tensor": "scale", "Tensor": "sinks", "bool": "out_stats pdl"},
    _results,
    second="out_stats",
)

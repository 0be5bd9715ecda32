"""The checks and sizes of a merge that follow from its tensors' shapes."""

import struct
from collections.abc import Callable
from typing import NamedTuple

import torch

from ...runtime.function import Function
from ..tensors import Spec, allocator, dense, require_one_gpu, specialize
from .config import MERGE, MOST_RANKS, choose_config

SIZES = struct.Struct("@9q 5I 4x")  # Params from `output_strides` on

_MOST_LANES = 8
_PIECE = 8  # channels


class Plan(NamedTuple):
    function: Function
    device: int
    blocks: int
    allocate_out: Callable[[], torch.Tensor]
    allocate_stats: Callable[[], torch.Tensor]
    sizes: bytes


def plan_merge(
    _: None,
    outputs: Spec,
    stats: Spec,
    sinks: Spec | None,
    out: Spec | None,
    out_stats: Spec | None,
) -> Plan:
    ranks, tokens, heads, head_dim = _measure(outputs, stats)
    config = choose_config(outputs.dtype, ranks)
    pieces = head_dim // _PIECE
    outputs.require(tokens * heads * pieces < 2**31, "have under 2^34 elements for each rank")
    outputs.require_aligned_rows()
    stats.require_aligned_rows(8)

    out = out or dense("out", outputs.shape[1:], outputs.dtype, outputs.device)
    out.require_shape(outputs.dtype, *outputs.shape[1:])
    out.require_aligned_rows()
    out.require_no_overlap()
    out_stats = out_stats or dense("out_stats", stats.shape[1:], torch.float32, stats.device)
    out_stats.require_dense(torch.float32, tokens, heads, 2)
    if sinks:
        sinks.require_dense(torch.float32, heads)
    require_one_gpu(outputs, stats, sinks, out, out_stats)

    function = specialize(MERGE, outputs.device, config)
    lane_shift = (min(-(-ranks // config["batch"]), _MOST_LANES) - 1).bit_length()
    blocks = -(-(tokens * heads * pieces << lane_shift) // function.cubin.constants["block"])
    flat = len(outputs.shape) == 3
    sizes = SIZES.pack(
        *outputs.strides[:2],
        head_dim if flat else outputs.strides[2],
        *stats.strides[:3],
        0,
        out.strides[0],
        head_dim if flat else out.strides[1],
        *(ranks, tokens, heads, pieces, lane_shift),
    )
    return Plan(function, outputs.device, blocks, allocator(out), allocator(out_stats), sizes)


def _measure(outputs: Spec, stats: Spec) -> tuple[int, int, int, int]:
    outputs.require(
        len(outputs.shape) in (3, 4), "be [ranks, tokens, heads * D] or [ranks, tokens, heads, D]"
    )
    ranks, tokens, *head_axes = outputs.shape
    outputs.require(1 <= ranks <= MOST_RANKS, f"have 1 to {MOST_RANKS} ranks")
    stats.require(
        len(stats.shape) == 4 and stats.shape[2] > 0, f"be float32 [{ranks}, {tokens}, heads, 2]"
    )
    heads = stats.shape[2] if len(head_axes) == 1 else head_axes[0]
    stats.require_shape(torch.float32, ranks, tokens, heads, 2)
    head_dim, spare = divmod(head_axes[-1], heads if len(head_axes) == 1 else 1)
    outputs.require(
        head_dim > 0 and not spare and not head_dim % _PIECE,
        f"have {heads} heads whose size is a multiple of {_PIECE}",
    )
    return ranks, tokens, heads, head_dim

"""The checks and sizes of a tree mask that follow from its tiling and its tensors' shapes."""

import struct
from collections.abc import Callable
from typing import NamedTuple

import torch

from ...errors import UsageError
from ...runtime.function import Function
from ..decode.config import MOST_DRAFTS
from ..rules import integer
from ..tensors import Spec, allocator, dense, require_one_gpu, specialize
from .config import EXPAND

SIZES = struct.Struct("@q i 5I")  # Params from `room` on

_MOST_STEP_BITS = 32768


class Tiling(NamedTuple):
    group_size: int
    tile_q: int
    tile_kv: int
    step_q: int
    step_kv: int

    def check(self) -> None:
        for name, value in self._asdict().items():
            integer(name, value, 1, _MOST_STEP_BITS)
        if self.step_q % self.tile_q or self.step_kv % self.tile_kv:
            raise UsageError("step_q and step_kv must be multiples of tile_q and tile_kv")
        bits = self.step_q * self.step_kv
        if bits > _MOST_STEP_BITS or bits % 32:
            raise UsageError(
                f"step_q * step_kv must be a multiple of 32 up to {_MOST_STEP_BITS:,}, not {bits:,}"
            )

    @property
    def step_words(self) -> int:
        return self.step_q * self.step_kv // 32

    def most_words(self, max_q: int, max_kv_len: int | None) -> int:
        """For one request. With no `max_kv_len`, its sparse part is its drafts alone."""
        q_steps = -(-max_q * self.group_size // self.step_q)
        reach = max_q + self.step_kv - 1 if max_kv_len is None else max_kv_len
        return q_steps * -(-reach // self.step_kv) * self.step_words


class Plan(NamedTuple):
    function: Function
    device: int
    grid: tuple[int, int] | None  # None for a batch of no requests
    allocators: list[Callable[[], torch.Tensor]]  # of the bits, the offsets and the starts
    sizes: bytes


def plan_mask(
    options: tuple[Tiling, int | None],
    mask: Spec,
    q_lens: Spec,
    kv_lens: Spec,
    first_sparse: Spec | None,
    bits: Spec | None,
    offsets: Spec | None,
    starts: Spec | None,
) -> Plan:
    tiling, max_kv_len = options
    tiling.check()
    mask.require(
        len(mask.shape) == 3 and 1 <= mask.shape[1] <= MOST_DRAFTS,
        f"be [requests, max_q, ceil(max_q / 32)] with max_q from 1 to {MOST_DRAFTS}",
    )
    (requests, max_q, _), device = mask.shape, mask.device
    mask.require_dense(torch.int32, requests, max_q, -(-max_q // 32))

    if not bits:
        if first_sparse and max_kv_len is None:
            raise UsageError("first_sparse needs out or max_kv_len, to bound the mask's size")
        limit = integer("max_kv_len", max_kv_len, 0) if first_sparse else None
        bits = dense("bits", (requests * tiling.most_words(max_q, limit),), torch.uint32, device)
    bits.require(
        bits.dtype in (torch.uint32, torch.int32) and len(bits.shape) == 1,
        "be uint32 or int32 [words]",
    )
    bits.require_dense_rows()
    offsets = offsets or dense("offsets", (requests,), torch.int64, device)
    offsets.require_dense(torch.int64, requests)
    starts = starts or dense("starts", (requests,), torch.int32, device)
    for lengths in filter(None, (q_lens, kv_lens, first_sparse, starts)):
        lengths.require_dense(torch.int32, requests)
    require_one_gpu(mask, q_lens, kv_lens, first_sparse, bits, offsets, starts)

    function = specialize(EXPAND, device, {})
    blocks = -(-tiling.step_words // function.cubin.constants["block"])
    return Plan(
        function,
        device,
        (requests, blocks) if requests else None,
        [allocator(spec) for spec in (bits, offsets, starts)],
        SIZES.pack(bits.shape[0], max_q, *tiling),
    )

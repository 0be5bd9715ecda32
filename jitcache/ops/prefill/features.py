"""What a prefill call may ask for beyond plain attention, and the rules for each."""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import torch

from ...errors import UsageError
from ..rules import MOST_TOKENS, integer, positive
from ..tensors import Spec
from .config import require_block_size
from .mask import PackedMask

Scale = float | torch.Tensor


class Features(TypedDict, total=False):
    """docs/prefill.md describes each. None is the same as leaving one out."""

    causal: bool | None
    window: int | None
    chunk: int | None
    mask: PackedMask | None

    softcap: float | None
    alibi: bool | torch.Tensor | None
    head_offset: int | None
    total_heads: int | None
    sinks: torch.Tensor | None
    stats: bool | torch.Tensor | None

    q_scale: Scale | None
    k_scale: Scale | None
    v_scale: Scale | None
    block_size: int | tuple[int, int, int] | None
    out_scale: Scale | None
    out_dtype: torch.dtype | None


class Extras(NamedTuple):
    """The optional tensors. The scales are here only where they are block scales."""

    sinks: Spec | None
    alibi: Spec | None
    stats: Spec | None
    mask_bits: Spec | None
    mask_rows: Spec | None
    q_scale: Spec | None
    k_scale: Spec | None
    v_scale: Spec | None


@dataclass(frozen=True)
class Options:
    """The features that are no tensors."""

    causal: bool | None = None
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    alibi: bool = False
    head_offset: int = 0
    total_heads: int | None = None
    stats: bool = False
    block_size: int | tuple[int, ...] | None = None
    out_dtype: torch.dtype | None = None

    def band(self, has_mask: bool) -> tuple[bool, int, int]:
        """Return the kernel's `Band`."""
        causal = not has_mask if self.causal is None else bool(self.causal)
        if not causal and (self.window, self.chunk) != (None, None):
            raise UsageError("window and chunk need causal=True")
        if self.chunk is not None and integer("chunk", self.chunk).bit_count() != 1:
            raise UsageError(f"chunk must be a power of two, not {self.chunk}")
        window = MOST_TOKENS if self.window is None else integer("window", self.window)
        return causal, window, -(self.chunk or 0)

    def cap(self) -> float:
        return positive("softcap", self.softcap) if self.softcap else 0

    def slope_heads(self, heads: int, given: Spec | None) -> tuple[int, int]:
        """Return the first head and the heads in all, for ALiBi's own slopes."""
        if (given or not self.alibi) and (self.head_offset or self.total_heads is not None):
            raise UsageError("head_offset and total_heads go with alibi=True")
        if self.head_offset and self.total_heads is None:
            raise UsageError("head_offset needs total_heads")
        total = (
            heads if self.total_heads is None else integer("total_heads", self.total_heads, heads)
        )
        return integer("head_offset", self.head_offset, 0, total - heads), total

    def block_sizes(self) -> tuple[int, ...]:
        """Of Q, K and V; none for per-tensor scales."""
        if self.block_size is None:
            return ()
        sizes = self.block_size if isinstance(self.block_size, tuple) else (self.block_size,) * 3
        if len(sizes) != 3:
            raise UsageError("block_size must be one number, or three: for Q, K and V")
        return tuple(map(require_block_size, sizes))

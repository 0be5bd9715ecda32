"""What a decode call may ask for beyond plain attention, and the rules for each."""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import torch

from ...errors import UsageError
from ..kv_cache import CacheLayout
from ..rope import Rope
from ..rules import MOST_TOKENS, integer, positive
from ..tensors import Spec
from .config import MOST_DRAFTS


class Features(TypedDict, total=False):
    """docs/decode.md describes each. None is the same as leaving one out."""

    window: int | None
    softcap: float | None
    sinks: torch.Tensor | None
    stats: bool | torch.Tensor | None
    out_dtype: torch.dtype | None
    out_scale: float | torch.Tensor | None

    cyclic_window: int | None
    sink_tokens: int | None
    position_shift: bool | None
    rope: Rope | None

    max_q: int | None
    q_lens: torch.Tensor | None
    mask: torch.Tensor | None
    position_offsets: torch.Tensor | None

    indirection: torch.Tensor | None
    kv_starts: torch.Tensor | None


class Extras(NamedTuple):
    """The optional tensors. Up to `stats` they are in the order of the kernel's `Params`."""

    q_lens: Spec | None = None
    mask: Spec | None = None
    position_offsets: Spec | None = None
    indirection: Spec | None = None
    sinks: Spec | None = None
    stats: Spec | None = None
    bias: Spec | None = None
    kv_starts: Spec | None = None


@dataclass(frozen=True)
class Options:
    """The features that are no tensors."""

    step: bool = False  # whether the call is `generation_step`
    window: int | None = None
    softcap: float | None = None
    stats: bool = False
    out_dtype: torch.dtype | None = None
    cyclic_window: int | None = None
    sink_tokens: int = 0
    position_shift: bool = False
    rope: Rope | None = None
    max_q: int | None = None

    def __post_init__(self) -> None:
        if self.window is not None:
            integer("window", self.window)
        if self.softcap:
            positive("softcap", self.softcap)
        if self.cyclic_window is not None:
            integer("cyclic_window", self.cyclic_window)
            integer("sink_tokens", self.sink_tokens, 0, self.cyclic_window - 1)
        elif self.sink_tokens:
            raise UsageError("sink_tokens needs a cyclic_window")

    def check_rope(self, head_dim: int) -> None:
        if self.rope is None:
            if self.position_shift:
                raise UsageError("position_shift needs a rope")
        elif not isinstance(self.rope, Rope):
            raise UsageError(f"rope must be a jitcache.ops.Rope, not {type(self.rope).__name__}")
        elif self.rope.dim > head_dim:
            raise UsageError(f"rope has {self.rope.dim} channels, and a head only {head_dim}")
        elif not self.step and not self.position_shift:
            raise UsageError(
                "decode_attention takes Q and K already rotated, unless position_shift is on; "
                "generation_step rotates them"
            )


def count_drafts(options: Options, extras: Extras, requests: int) -> int | None:
    """Return the most new tokens that a request may have, or None if none is speculative."""
    max_q, (q_lens, mask, offsets) = options.max_q, extras[:3]
    if max_q is None and (shaped := mask or offsets):
        shaped.require(len(shaped.shape) > 1, "have a row of drafts for each request")
        max_q = shaped.shape[1]
    if max_q is None:
        if q_lens:
            raise UsageError("q_lens needs a mask or max_q, to bound it")
        return None
    integer("max_q", max_q, 1, MOST_DRAFTS)
    if q_lens:
        q_lens.require_dense(torch.int32, requests)
    if mask:
        mask.require_dense(torch.int32, requests, max_q, -(-max_q // 32))
    if offsets:
        offsets.require_dense(torch.int32, requests, max_q)
    return max_q


class Beams(NamedTuple):
    width: int = 1
    length: int = MOST_TOKENS  # that the indirection covers
    stride: int = 0


def find_beams(indirection: Spec | None, requests: int) -> Beams:
    if not indirection:
        return Beams()
    shape = indirection.shape
    indirection.require(
        indirection.dtype is torch.int32 and len(shape) == 3 and shape[0] * shape[1] == requests,
        f"be int32 [prompts, beams, max_length] with {requests} beams in all",
    )
    indirection.require_dense_rows()
    return Beams(shape[1], shape[2], indirection.stride_across_first_two())


class CyclicWindow(NamedTuple):
    size: int = MOST_TOKENS
    sink_tokens: int = 0
    bubble: int = 0


def find_cyclic_window(options: Options, cache: CacheLayout, max_q: int) -> CyclicWindow:
    size, sinks = options.cyclic_window, options.sink_tokens
    if size is None:
        return CyclicWindow()
    bubble = -sinks % cache.page_tokens if cache.table else 0
    if size + bubble > cache.capacity:
        raise UsageError(
            f"a cyclic_window of {size} with {sinks} sink_tokens takes {size + bubble} slots, "
            f"and a request has {cache.capacity}"
        )
    if max_q > size - sinks:
        raise UsageError(f"{max_q} drafts do not fit the cyclic_window's ring of {size - sinks}")
    return CyclicWindow(size, sinks, bubble)

"""Prefill's options, and the struct that brings them to its kernel. docs/prefill.md has each.

An option fills the field of its name. None is the same as leaving one out.
"""

from typing import Annotated, Any, TypedDict

from ....errors import UsageError
from ....runtime.layout import Layout
from ...host.checks import integer
from ...host.kinds import (
    BooleanOrTensor,
    DType,
    Feature,
    Flag,
    Integer,
    Kind,
    Out,
    Pdl,
    Scale,
    Tensor,
    Tensors,
)
from ...host.structs import DIVISOR, SCALE, TENSOR_MAP
from ..common import CacheOrder, LogitScale, PerRequest, Sinks, SoftCap, Stats
from ..ragged import LENGTHS, TOKEN_STRIDES
from .packed_mask import PackedMask
from .quantize import require_block_size


class _Mask(Tensors):
    def __init__(self) -> None:
        super().__init__("{}_bits", "{}_rows")

    def check(self, name: str, value: Any) -> Any:
        if not isinstance(value, tuple) or len(value) != 2:
            raise UsageError(
                "mask must be what pack_mask returns; for the others see causal and window"
            )
        return super().check(name, value)


class _BlockSizes(Kind):
    """One number, or one each for Q, K and V. The plan sees three."""

    schema = "int[3]"

    def check(self, name: str, value: Any) -> Any:
        sizes = value if isinstance(value, tuple) else (value,) * 3
        if len(sizes) != 3:
            raise UsageError("block_size must be one number, or three: for Q, K and V")
        return tuple(require_block_size(integer(name, size)) for size in sizes)


class _Window(Integer):
    """The last so many positions, or (left, right) with -1 or None for no limit."""

    pair_schema = "int[]"

    def check(self, name: str, value: Any) -> Any:
        if not isinstance(value, tuple):
            return super().check(name, value)
        if len(value) != 2:
            raise UsageError(f"{name} must be one number or (left, right), not {value!r}")
        return tuple(integer(name, side, -1) for side in self.to_schema(value))

    def to_schema(self, value: Any) -> Any:
        is_pair = isinstance(value, (tuple, list))
        return [-1 if side is None else side for side in value] if is_pair else value


Window = Annotated[int | tuple[int | None, int | None], _Window()]
Chunk = Annotated[int, Integer()]
Alibi = Annotated[bool | Tensor, BooleanOrTensor(), Feature("Alibi")]
HeadOffset = Annotated[int, Integer(0, default=0)]
TotalHeads = Annotated[int, Integer()]


class PrefillOptions(TypedDict, total=False):
    out: Out | None
    mask: Annotated[PackedMask, _Mask(), Feature("CustomMask")] | None
    cu_seqlens: Tensor | None
    q_lens: Tensor | None
    cu_kv_seqlens: Tensor | None
    kv_lens: Tensor | None
    page_table: Tensor | None
    kv_starts: PerRequest | None
    sinks: Sinks | None
    layout: CacheOrder | None
    scale: LogitScale | None
    q_scale: Scale | None
    k_scale: Scale | None
    v_scale: Scale | None
    out_scale: Scale | None
    kv_heads: Annotated[int, Integer()] | None
    window: Window | None
    chunk: Chunk | None
    head_offset: HeadOffset | None
    total_heads: TotalHeads | None
    block_size: Annotated[int | tuple[int, int, int], _BlockSizes()] | None
    softcap: SoftCap | None
    causal: Flag | None
    stats: Stats | None
    pdl: Pdl | None
    alibi: Alibi | None
    out_dtype: DType | None
    lse: Flag | None


_INPUT_SCALE = Layout("jc::prefill::InputScale", SCALE, block_tokens="int32", head_stride="int32")

PARAMS = Layout(
    "jc::prefill::Params",
    q_map=TENSOR_MAP,
    out="pointer",
    counters="pointer",
    partials="pointer",
    q=LENGTHS,
    kv=LENGTHS,
    scale=SCALE,
    out_scale=SCALE,
    **dict.fromkeys(("q_scale", "k_scale", "v_scale"), _INPUT_SCALE),
    **dict.fromkeys(("sinks", "slopes", "stats", "mask", "mask_rows"), "pointer"),
    out_strides=TOKEN_STRIDES,
    **dict.fromkeys(("requests", "heads"), "int32"),
    **dict.fromkeys(("group_size", "pack", "tile_queries"), DIVISOR),
    **dict.fromkeys(("packs", "max_partials"), "int32"),
    band=Layout(left="int32", right="int32", chunk=DIVISOR, reach="int32"),
    softcap="float32",
    **dict.fromkeys(("head_offset", "total_heads", "mask_height", "mask_width"), "int32"),
    stats_as_lse="int32",
)

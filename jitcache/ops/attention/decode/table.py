"""Decode's options, and the struct that brings them to its kernels. docs/decode.md has each.

An option fills the field of its name. None is the same as leaving one out.
"""

from typing import Annotated, TypedDict

from ....runtime.layout import Layout
from ...host.kinds import Dense, DType, Feature, Flag, Integer, Out, Pdl, Scale, Tensor
from ...host.structs import SCALE
from ..common import MAX_DRAFTS, CacheOrder, LogitScale, PerRequest, Sinks, SoftCap, Stats
from ..rope import ROPE, Rope, RopeKind


class _Tensors(TypedDict, total=False):
    out: Out | None
    kv_starts: PerRequest | None
    sinks: Sinks | None
    q_lens: PerRequest | None
    mask: Annotated[Tensor, Dense("int32", "requests", "max_q", "mask_words")] | None
    position_offsets: Annotated[Tensor, Dense("int32", "requests", "max_q")] | None
    indirection: Tensor | None


class _StepTensors(_Tensors, total=False):
    bias: Tensor | None


class _Settings(TypedDict, total=False):
    layout: CacheOrder | None
    rope: Annotated[Rope, RopeKind()] | None
    scale: LogitScale | None
    k_scale: Scale | None
    v_scale: Scale | None
    out_scale: Scale | None
    window: Annotated[int, Integer(), Feature("Window")] | None
    cyclic_window: Annotated[int, Integer(), Feature("Cyclic")] | None
    sink_tokens: Annotated[int, Integer(0, default=0)] | None
    max_q: Annotated[int, Integer(1, MAX_DRAFTS)] | None
    softcap: SoftCap | None
    stats: Stats | None
    position_shift: Annotated[Flag, Feature("PositionShift")] | None
    pdl: Pdl | None
    out_dtype: DType | None


class DecodeOptions(_Tensors, _Settings):
    pass


class StepOptions(_StepTensors, _Settings):
    pass


STRIDES = Layout(token="int64", head="int64")

PARAMS = Layout(
    "jc::decode::Params",
    **dict.fromkeys(("q", "out", "seq_lens", "scratch", "counters"), "pointer"),
    **dict.fromkeys(("scale", "k_scale", "v_scale", "out_scale"), SCALE),
    q_strides=STRIDES,
    out_strides=STRIDES,
    **dict.fromkeys(("requests", "max_length", "group_size", "blocks_per_head"), "int32"),
    **dict.fromkeys(("after_append", "tokens", "max_q", "window"), "int32"),
    softcap="float32",
    cyclic=Layout(size="int32", sink_tokens="int32", bubble="int32"),
    position_shift="int32",
    beams="int32",
    indirection_stride="int64",
    **dict.fromkeys(("q_lens", "mask", "position_offsets", "indirection"), "pointer"),
    sinks="pointer",
    stats="pointer",
)

ROTARY_PARAMS = Layout("jc::decode::RotaryParams", PARAMS, rope=ROPE)

PACKED_QKV = Layout(
    "jc::decode::PackedQkv",
    rows="pointer",
    bias="pointer",
    stride="int64",
    **dict.fromkeys(("heads", "kv_heads", "head_dim", "heads_per_block"), "int32"),
)

"""Which variants of the decode kernels serve a model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Required, TypedDict

from ...errors import UsageError
from ...kernel import Kernel
from ..rules import E4M3, NARROW, WIDE, dtype_among, integer, switch
from ..sources import KERNELS_SRC

_CONFIG = "jc::decode::Config<{dtype}, {kv_dtype}, {out_dtype}, {head_dim}, {rows}, {features}>"

ATTENTION = Kernel(
    KERNELS_SRC / "attention/decode" / "decode.cu",
    f"jc::decode::attention<{_CONFIG}>",
    name="decode_attention",
    constants={
        "block": f"{_CONFIG}::threads",
        "smem": f"jc::decode::launch_shared_bytes<{_CONFIG}>",
        "tma": f"{_CONFIG}::tma",
        "tile_tokens": f"{_CONFIG}::tile_tokens",
        "block_scratch": f"sizeof(jc::decode::BlockScratch<{_CONFIG}>)",
    },
)

APPEND = Kernel(
    KERNELS_SRC / "attention/decode" / "append.cu",
    "jc::decode::append<{dtype}, {kv_dtype}>",
    name="append_kv",
    constants={"block": "jc::decode::append_threads", "channels": "jc::decode::append_channels"},
)

HEAD_DIMS = range(32, 257, 16)
MOST_DRAFTS = 64
MOST_BEAMS = 4

_SWITCHES = {
    "window": "Window",
    "softcap": "SoftCap",
    "sinks": "Sinks",
    "stats": "Stats",
    "cyclic_window": "Cyclic",
    "position_shift": "PositionShift",
}


class Problem(TypedDict, total=False):
    """All that chooses a variant. Batch size, lengths, layout and page size do not."""

    dtype: Required[object]
    head_dim: Required[int]
    kv_dtype: object
    out_dtype: object
    group_size: int
    max_q: int | None
    beams: int
    window: int | None
    softcap: float | None
    sinks: bool
    stats: bool
    cyclic_window: int | None
    position_shift: bool


FIELDS = tuple(Problem.__annotations__)


@dataclass(frozen=True)
class DecodeConfig:
    """The attention kernel's parameters."""

    dtype: str
    kv_dtype: str
    out_dtype: str
    head_dim: int
    rows: int  # that a block serves; a row is one query head of one new token
    features: str

    def for_append(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "kv_dtype": self.kv_dtype}


def choose_config(problem: Mapping[str, Any]) -> DecodeConfig:
    """Return the variant for a `Problem`, or raise UsageError if there is none."""
    dtype = dtype_among("q's dtype", problem.get("dtype"), *WIDE)

    def same_or(field: str, name: str, *others: str) -> str:
        value = problem.get(field)
        return dtype if value in (None, "auto") else dtype_among(name, value, dtype, *others)

    kv_dtype = same_or("kv_dtype", "the cache's dtype", *NARROW)
    out_dtype = same_or("out_dtype", "the output's dtype", E4M3)
    head_dim: Any = problem.get("head_dim")
    if head_dim not in HEAD_DIMS:
        raise UsageError(f"head_dim must be a multiple of 16 from 32 to 256, not {head_dim!r}")

    features = _features(problem)
    wanted = integer("group_size", problem.get("group_size", 1)) * (problem.get("max_q") or 1)
    roomy = "Drafts" in features and "PositionShift" not in features and head_dim <= 128
    rows = next((n for n in (8, 16, 32) if n >= wanted), 64 if roomy else 32)
    listed = f"With<{', '.join(features)}>"
    return DecodeConfig(dtype, kv_dtype, out_dtype, int(head_dim), rows, listed)


def _features(problem: Mapping[str, Any]) -> list[str]:
    features = [cpp for name, cpp in _SWITCHES.items() if switch(name, problem.get(name))]
    if "PositionShift" in features and "Cyclic" not in features:
        raise UsageError("position_shift needs a cyclic_window")
    if problem.get("max_q") is not None:
        integer("max_q", problem["max_q"], 1, MOST_DRAFTS)
        features.append("Drafts")
    if integer("the number of beams", problem.get("beams", 1), 1, MOST_BEAMS) > 1:
        if {"Cyclic", "Drafts"} & set(features):
            raise UsageError("beams go with neither a cyclic_window nor speculative tokens")
        features.append("Beams")
    return features


def variants(row: Mapping[str, Any]) -> Iterator[tuple[Kernel, dict[str, Any]]]:
    """`max_q` and `beams` are upper bounds here, and with no `group_size` any may come."""
    choose_config(row)
    configs = (
        choose_config({**row, "group_size": group_size, "max_q": max_q, "beams": beams})
        for group_size in ([row["group_size"]] if "group_size" in row else (8, 16, 32, 64))
        for max_q in (None, *range(1, (row.get("max_q") or 0) + 1))
        for beams in {1, row.get("beams", 1)}
    )
    return ((ATTENTION, vars(config)) for config in dict.fromkeys(configs))


def step_variants(row: Mapping[str, Any]) -> Iterator[tuple[Kernel, dict[str, Any]]]:
    yield from variants(row)
    yield APPEND, choose_config(row).for_append()

"""Which variants of the decode kernels serve a problem and a manifest's row."""

from collections.abc import Iterator
from typing import Any

from ....errors import UsageError
from ...host import Build, Problem, ShippedKernel
from ...host.checks import DTYPES_8BIT, DTYPES_16BIT, E4M3, dtype_among, integer, unless_auto
from ...host.shipped import AMPERE_OR_LATER, feature_list
from ..common import DECODE_HEAD_DIMS, MAX_DRAFTS

_CONFIG = "jc::decode::Config<{dtype}, {kv_dtype}, {out_dtype}, {head_dim}, {rows}, {features}>"

ATTENTION = ShippedKernel(
    "attention/decode/decode.cu",
    f"jc::decode::attention<{_CONFIG}>",
    AMPERE_OR_LATER,
    name="decode_attention",
    constants={
        "block": f"{_CONFIG}::threads",
        "smem": f"jc::decode::launch_shared_bytes<{_CONFIG}>",
        "tma": f"{_CONFIG}::tma",
        "tile_tokens": f"{_CONFIG}::tile_tokens",
        "block_scratch": f"sizeof(jc::decode::BlockScratch<{_CONFIG}>)",
    },
)

APPEND = ShippedKernel(
    "attention/decode/append.cu",
    "jc::decode::append<{dtype}, {kv_dtype}>",
    AMPERE_OR_LATER,
    name="append_kv",
    constants={"block": "jc::decode::append_threads", "channels": "jc::decode::append_channels"},
)

MAX_BEAMS = 4

# Batch size, lengths, layout and page size choose no variant.
REQUIRED = ("dtype", "head_dim")
FIELDS = ("kv_dtype", "out_dtype", "group_size", "max_q", "beams")


def candidates(problem: Problem, arch: str) -> list[Build]:
    """They differ in the rows that a block serves; a row is one query head of one new token."""
    dtype = dtype_among("q's dtype", problem.get("dtype"), *DTYPES_16BIT)
    kv_dtype, out_dtype = (unless_auto(problem.get(it), dtype) for it in ("kv_dtype", "out_dtype"))
    head_dim: Any = problem.get("head_dim")
    if head_dim not in DECODE_HEAD_DIMS:
        raise UsageError(f"head_dim must be a multiple of 16 from 32 to 256, or 512, not {head_dim!r}")
    features = _features(problem)
    if "PositionShift" in features and head_dim > 256:
        raise UsageError(f"position_shift needs a head_dim of at most 256, not {head_dim}")
    params = {
        "dtype": dtype,
        "kv_dtype": dtype_among("the cache's dtype", kv_dtype, dtype, *DTYPES_8BIT),
        "out_dtype": dtype_among("the output's dtype", out_dtype, dtype, E4M3),
        "head_dim": int(head_dim),
        "features": feature_list(features),
    }

    sizes = [8, 16, 32] if head_dim <= 256 else [8, 16]
    if "Drafts" in features and "PositionShift" not in features and head_dim <= 128:
        sizes.append(64)
    # The smallest that has all of a KV head's rows is best, since it reads K and V once.
    wanted = integer("group_size", problem.get("group_size", 1)) * (problem.get("max_q") or 1)
    sizes.sort(key=lambda rows: (rows < wanted, abs(rows - wanted)))
    return [Build(ATTENTION, params | {"rows": rows}) for rows in sizes]


def _features(problem: Problem) -> set[str]:
    features = set(problem["features"])
    if "PositionShift" in features and "Cyclic" not in features:
        raise UsageError("position_shift needs a cyclic_window")
    if problem.get("max_q") is not None:
        integer("max_q", problem["max_q"], 1, MAX_DRAFTS)
        features.add("Drafts")
    if integer("the number of beams", problem.get("beams", 1), 1, MAX_BEAMS) > 1:
        if {"Cyclic", "Drafts"} & features:
            raise UsageError("beams go with neither a cyclic_window nor speculative tokens")
        features.add("Beams")
    return features


def append_for(attention: Build) -> Build:
    return Build(APPEND, {name: attention.params[name] for name in ("dtype", "kv_dtype")})


def variants(row: Problem, arch: str) -> Iterator[Build]:
    """`max_q` and `beams` are upper bounds here, and with no `group_size` any may come."""
    candidates(row, arch)
    for group_size in [row["group_size"]] if "group_size" in row else (8, 16, 32, 64):
        for max_q in (None, *range(1, (row.get("max_q") or 0) + 1)):
            for beams in {1, row.get("beams", 1)}:
                problem = {**row, "group_size": group_size, "max_q": max_q, "beams": beams}
                yield candidates(problem, arch)[0]


def step_variants(row: Problem, arch: str) -> Iterator[Build]:
    yield from variants(row, arch)
    yield append_for(candidates(row, arch)[0])

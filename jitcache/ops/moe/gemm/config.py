"""Which variants of the grouped GEMM serve a problem, a manifest's row and a model."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ....errors import UsageError
from ...host import Build, ModelShard, Problem, ShippedKernel
from ...host.checks import (
    DTYPES_16BIT,
    E4M3,
    default_out_dtype,
    dtype_among,
    require_known,
    unless_auto,
)
from ...host.shipped import HOPPER, feature_list
from ..formats import FORMATS, format_named
from ..formats.plain import PlainFormat

_CONFIG = "jc::gemm::Config<{dtype}, {out_dtype}, {tokens}, {features}>"

GEMM = ShippedKernel(
    "moe/gemm/gemm.cu",
    f"jc::gemm::grouped<{_CONFIG}>",
    HOPPER,
    name="grouped_gemm",
    constants={
        "block": f"{_CONFIG}::threads",
        "smem": f"sizeof(jc::gemm::Shared<{_CONFIG}>)",
        "pair": f"{_CONFIG}::cluster",
        "tile_features": f"{_CONFIG}::tile_features",
    },
)

# No size chooses a variant but the tokens of an average expert, and a row gets all of those.
REQUIRED = ("dtype",)
FIELDS = ("format", "out_dtype", "orientation")


class _Tile(NamedTuple):
    tokens: int
    features: tuple[str, ...]
    max_mean: float  # the most tokens of an average expert that it is chosen for


_ON_N = [_Tile(16, ("TokensOnN",), 8), _Tile(32, ("TokensOnN",), 24), _Tile(64, ("TokensOnN",), 48)]
_WIDE_ON_N = _Tile(128, ("TokensOnN",), math.inf)
_ON_M = [_Tile(128, (), math.nextafter(192, 0)), _Tile(128, ("Paired",), math.inf)]


def candidates(problem: Problem, arch: str) -> list[Build]:
    """They differ in their tile. The problem's "mean_tokens", if it has that, picks the best."""
    weights = format_named(problem.get("format", "plain"))
    dtype = dtype_among("x's dtype", problem["dtype"], *weights.dtypes)
    out_dtype = unless_auto(problem.get("out_dtype"), default_out_dtype(dtype))
    out_dtype = dtype_among("the output's dtype", out_dtype, *DTYPES_16BIT, "float32", E4M3)

    tiles = _tiles(weights, str(problem.get("orientation") or "auto"))
    if not problem.get("paired", True):
        tiles = [it for it in tiles if "Paired" not in it.features]
    best = next(
        (it for it in tiles[:-1] if problem.get("mean_tokens", 0) <= it.max_mean), tiles[-1]
    )
    builds = []
    for tile in sorted(tiles, key=lambda it: it is not best):
        features = feature_list((*tile.features, *problem["features"], *weights.features))
        params = {"dtype": dtype, "out_dtype": out_dtype, "tokens": tile.tokens}
        builds.append(Build(GEMM, params | {"features": features}))
    return builds


def _tiles(weights: PlainFormat, orientation: str) -> list[_Tile]:
    choices = {"auto": _ON_N + _ON_M, "tokens_on_m": _ON_M, "tokens_on_n": _ON_N}
    require_known([orientation], choices, "orientation")
    if not weights.widens_weights:
        return choices[orientation]
    if orientation == "tokens_on_m":
        raise UsageError(f"{weights.name} weights are widened in registers, so need tokens_on_n")
    return [*_ON_N, _WIDE_ON_N]


def has_tokens_on_n(build: Build) -> bool:
    return "TokensOnN" in build.params["features"]


def variants(row: Problem, arch: str) -> list[Build]:
    builds = candidates(row, arch)
    return builds + format_named(row.get("format", "plain")).companions(builds[0].params["dtype"])


def model_rows(model: ModelShard) -> Iterator[Problem]:
    """The routed and gated projection up, and the plain one down."""
    if model.expert_format:
        inner, multiplied = FORMATS[model.expert_format].model_dtypes(model.dtype)
        for dtype in multiplied:
            row = {"dtype": dtype, "format": model.expert_format}
            yield row | {"routed": True, "gated": True, "out_dtype": inner}
            yield row | {"out_dtype": model.dtype}

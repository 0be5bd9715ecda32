"""Which variant of the grouped GEMM serves a layer and a batch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import UsageError
from ...kernel import Kernel
from ..rules import E4M3, WIDE, default_out_dtype, dtype_among, require_known, switch
from ..sources import KERNELS_SRC

_CONFIG = "jc::gemm::Config<{dtype}, {out_dtype}, {tokens}, {features}>"

GEMM = Kernel(
    KERNELS_SRC / "moe/gemm/gemm.cu",
    f"jc::gemm::grouped<{_CONFIG}>",
    name="grouped_gemm",
    constants={
        "block": f"{_CONFIG}::threads",
        "smem": f"sizeof(jc::gemm::Shared<{_CONFIG}>)",
        "pair": f"{_CONFIG}::cluster",
    },
)

QUANTIZE_FP8, QUANTIZE_NVFP4 = (
    Kernel(
        KERNELS_SRC / "moe/formats" / "quantize.cu",
        f"jc::gemm::{entry}",
        constants={"block": "jc::gemm::quantize_threads"},
    )
    for entry in ("quantize_fp8<{dtype}, {block_rows}>", "quantize_nvfp4<{dtype}>")
)

ARRANGE = Kernel(
    KERNELS_SRC / "moe/formats" / "arrange.cu",
    "jc::gemm::arrange<{dtype}, {from_nvfp4}>",
    name="arrange_tokens",
    constants={"block": "jc::gemm::arrange_threads"},
)

MOST_EXPERTS = 512
FIELDS = ("dtype", "format", "out_dtype", "gated", "routed", "orientation")

_FORMATS = {"plain": [], "block_fp8": ["BlockScales"], "nvfp4": ["Nvfp4"]}
# Tiles with the tokens on N, and the most tokens of an average expert that each is chosen for.
_NARROW_TILES = {16: 8, 32: 24, 64: 48}
_PAIRED_FROM = 192  # a pair of blocks has 256 tokens


@dataclass(frozen=True)
class GemmConfig:
    """The kernel's parameters. No size is among them."""

    dtype: str
    out_dtype: str
    tokens: int  # of a tile
    features: str


def choose_config(problem: Mapping[str, Any], mean_tokens: float) -> GemmConfig:
    """Return the variant for a manifest's row and the tokens of an average expert."""
    kind, orientation = problem.get("format", "plain"), problem.get("orientation") or "auto"
    require_known([str(kind)], _FORMATS, "format")
    require_known([str(orientation)], ("auto", "tokens_on_m", "tokens_on_n"), "orientation")
    dtypes = {"plain": (*WIDE, E4M3), "block_fp8": (E4M3,), "nvfp4": WIDE}[kind]
    dtype = dtype_among("x's dtype", problem["dtype"], *dtypes)
    out_dtype = problem.get("out_dtype")
    if out_dtype in (None, "auto"):
        out_dtype = default_out_dtype(dtype)
    out_dtype = dtype_among("the output's dtype", out_dtype, *WIDE, "float32", E4M3)

    if kind == "nvfp4" and orientation == "tokens_on_m":
        raise UsageError("NVFP4 weights are widened in registers, so they need tokens_on_n")
    tokens = next((n for n, most in _NARROW_TILES.items() if mean_tokens <= most), 128)
    if orientation == "tokens_on_n" or kind == "nvfp4" or (orientation == "auto" and tokens < 128):
        tokens, features = tokens if kind == "nvfp4" else min(tokens, 64), ["TokensOnN"]
    else:
        tokens, features = 128, ["Paired"] if mean_tokens >= _PAIRED_FROM else []
    features += (name.title() for name in ("routed", "gated") if switch(name, problem.get(name)))
    return GemmConfig(dtype, out_dtype, tokens, f"With<{', '.join(features + _FORMATS[kind])}>")


def variants(row: Mapping[str, Any]) -> Iterator[tuple[Kernel, dict[str, Any]]]:
    means = (*_NARROW_TILES.values(), _PAIRED_FROM - 1, _PAIRED_FROM)
    for config in dict.fromkeys(choose_config(row, mean) for mean in means):
        yield GEMM, vars(config)
    if row.get("format") == "nvfp4":
        yield ARRANGE, (plain := choose_arranger(row["dtype"], False))
        if plain["dtype"] == "bfloat16":  # what NVFP4 tokens are multiplied as
            yield ARRANGE, choose_arranger(row["dtype"], True)


def choose_arranger(dtype: object, from_nvfp4: bool) -> dict[str, Any]:
    return choose_quantizer(dtype) | {"from_nvfp4": from_nvfp4}


def choose_quantizer(dtype: object) -> dict[str, Any]:
    return {"dtype": dtype_among("x's dtype", dtype, *WIDE)}


def fp8_variants(row: Mapping[str, Any]) -> Iterator[tuple[Kernel, dict[str, Any]]]:
    return ((QUANTIZE_FP8, choose_quantizer(row["dtype"]) | {"block_rows": n}) for n in (1, 128))


def nvfp4_variants(row: Mapping[str, Any]) -> Iterator[tuple[Kernel, dict[str, Any]]]:
    yield QUANTIZE_NVFP4, choose_quantizer(row["dtype"])

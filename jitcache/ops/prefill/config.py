"""Which variant of the prefill kernel serves a model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import UsageError
from ...kernel import Kernel
from ..rules import E4M3, NARROW, WIDE, default_out_dtype, dtype_among, switch
from ..sources import KERNELS_SRC

_CONFIG = (
    "jc::prefill::Config<{dtype}, {k_dtype}, {v_dtype}, {out_dtype}, {head_dim}, {value_dim}, "
    "{consumers}, {tile_kv}, {features}>"
)

ATTENTION = Kernel(
    KERNELS_SRC / "attention/prefill" / "prefill.cu",
    f"jc::prefill::attention<{_CONFIG}>",
    name="prefill_attention",
    constants={
        "block": f"{_CONFIG}::threads",
        "smem": f"sizeof(jc::prefill::Shared<{_CONFIG}>)",
        "tile_q": f"{_CONFIG}::tile_q",
    },
)

PACK_MASK = Kernel(
    KERNELS_SRC / "attention/prefill" / "pack_mask.cu",
    "jc::prefill::pack_mask",
    constants={"block": "jc::warpgroup_threads"},
)

QUANTIZE = Kernel(
    KERNELS_SRC / "attention/prefill" / "quantize.cu",
    "jc::prefill::quantize<{dtype}, {out_dtype}>",
    name="quantize_blocks",
    constants={"block": "jc::prefill::quantize_threads"},
)

BLOCK_SIZES = (64, 128, 192, 256)

_SWITCHES = {
    "softcap": "SoftCap",
    "alibi": "Alibi",
    "sinks": "Sinks",
    "stats": "Stats",
    "mask": "CustomMask",
}
FIELDS = (
    *("dtype", "kv_dtype", "v_dtype", "out_dtype", "head_dim", "value_dim", "block_size"),
    *_SWITCHES,
)


@dataclass(frozen=True)
class PrefillConfig:
    """The kernel's parameters. Lengths, layouts, heads and masks of one interval are not."""

    dtype: str
    k_dtype: str
    v_dtype: str
    out_dtype: str
    head_dim: int
    value_dim: int
    consumers: int  # warpgroups, of 64 queries each
    tile_kv: int
    features: str


def choose_config(problem: Mapping[str, Any]) -> PrefillConfig:
    """Return the variant for a manifest's row, or raise UsageError if there is none."""

    def given(field: str, default: Any) -> Any:
        return default if problem.get(field) in (None, "auto") else problem[field]

    dtype = dtype_among("q's dtype", problem["dtype"], *WIDE, *NARROW)
    wide = dtype in WIDE
    k_dtype = dtype_among("K's dtype", given("kv_dtype", dtype), dtype, *(NARROW if wide else ()))
    v_dtype = dtype_among("V's dtype", given("v_dtype", k_dtype), *([k_dtype] if wide else NARROW))
    out_dtype = given("out_dtype", default_out_dtype(dtype))
    out_dtype = dtype_among("the output's dtype", out_dtype, *WIDE, *NARROW)
    head_dim, value_dim = problem["head_dim"], given("value_dim", problem["head_dim"])
    for name, size in (("head_dim", head_dim), ("V's head size", value_dim)):
        if size not in range(32, 257, 8):
            raise UsageError(f"{name} must be a multiple of 8 from 32 to 256, not {size!r}")

    features = [cpp for name, cpp in _SWITCHES.items() if switch(name, problem.get(name))]
    widths = [128, 64] if "CustomMask" in features or v_dtype in NARROW else [128, 96, 80, 64]
    two_sums = not wide and v_dtype == E4M3 and 96 < value_dim <= 128  # they leave few registers
    if two_sums and {"SoftCap", "Alibi", "CustomMask"} & set(features):
        widths = [64]
    if block_size := problem.get("block_size"):
        if wide:
            raise UsageError("block scales go with int8 or float8_e4m3fn for all of Q, K and V")
        features.append("BlockScales")
        widths = widths if require_block_size(block_size) % 128 == 0 else [64]
    tile_kv = next((n for n in widths if _fits(n, head_dim, value_dim, k_dtype != dtype)), 64)
    # With small heads the softmax is the limit, and needs more warps.
    lean = wide and k_dtype == dtype and not features and max(head_dim, value_dim) <= 64
    return PrefillConfig(
        *(dtype, k_dtype, v_dtype, out_dtype, int(head_dim), int(value_dim)),
        consumers=3 if lean else 2,
        tile_kv=tile_kv,
        features=f"With<{', '.join(features)}>",
    )


def _fits(tile_kv: int, head_dim: int, value_dim: int, widened: bool) -> bool:
    """Whether the sums fit in registers, and Q with two tiles of K and V in shared memory."""
    q_row, v_row = (2 * (size + -size % 64) for size in (head_dim, value_dim))
    copies = sum(size + -size % 128 for size in (head_dim, value_dim)) if widened else 0
    shared_bytes = 128 * q_row + tile_kv * (2 * (q_row + v_row) + copies)
    return 3 * tile_kv // 4 + value_dim // 2 <= 188 and shared_bytes <= 226 * 1024


def require_block_size(size: Any) -> int:
    if size not in BLOCK_SIZES:
        raise UsageError(f"block_size must be 64, 128, 192 or 256, not {size!r}")
    return int(size)


def choose_quantizer(dtype: object, out_dtype: object) -> dict[str, Any]:
    return {
        "dtype": dtype_among("x's dtype", dtype, *WIDE),
        "out_dtype": dtype_among("the quantised dtype", out_dtype, *NARROW),
    }


def variants(row: Mapping[str, Any]) -> Iterator[tuple[Kernel, dict[str, Any]]]:
    yield ATTENTION, vars(choose_config(row))
    if row.get("mask"):
        yield PACK_MASK, {}


def quantizer_variants(row: Mapping[str, Any]) -> Iterator[tuple[Kernel, dict[str, Any]]]:
    yield QUANTIZE, choose_quantizer(row["dtype"], row["out_dtype"])

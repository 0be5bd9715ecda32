"""Which variant of the prefill kernel serves a problem and a manifest's row."""

from collections.abc import Iterator

from ....errors import UsageError
from ...host import Build, Problem, ShippedKernel
from ...host.checks import (
    DTYPES_8BIT,
    DTYPES_16BIT,
    E4M3,
    default_out_dtype,
    dtype_among,
    unless_auto,
)
from ...host.shipped import HOPPER, feature_list
from .packed_mask import PACK_MASK
from .quantize import require_block_size

_CONFIG = (
    "jc::prefill::Config<{dtype}, {k_dtype}, {v_dtype}, {out_dtype}, {head_dim}, {value_dim}, "
    "{consumers}, {tile_kv}, {features}>"
)

ATTENTION = ShippedKernel(
    "attention/prefill/prefill.cu",
    f"jc::prefill::attention<{_CONFIG}>",
    HOPPER,
    name="prefill_attention",
    constants={
        "block": f"{_CONFIG}::threads",
        "smem": f"sizeof(jc::prefill::Shared<{_CONFIG}>)",
        "tile_q": f"{_CONFIG}::tile_q",
        "partial_bytes": f"sizeof(jc::prefill::PartialRow<{_CONFIG}>)",
    },
)

# Lengths, layouts, heads, and the causal, window and chunk masks choose no variant.
REQUIRED = ("dtype", "head_dim")
TYPE_FIELDS = ("kv_dtype", "v_dtype", "out_dtype", "value_dim")
FIELDS = (*TYPE_FIELDS, "block_size")


def candidates(problem: Problem, arch: str) -> list[Build]:
    """They differ in the keys of a tile, and the widest that fits is best."""
    dtypes = _dtypes(problem)
    dtype, k_dtype, v_dtype = dtypes["dtype"], dtypes["k_dtype"], dtypes["v_dtype"]
    head_dim = problem["head_dim"]
    value_dim = unless_auto(problem.get("value_dim"), head_dim)
    for name, size in (("head_dim", head_dim), ("V's head size", value_dim)):
        if size not in range(32, 257, 8) and not head_dim == value_dim == 512:
            raise UsageError(
                f"{name} must be a multiple of 8 from 32 to 256, or 512 for both, not {size!r}"
            )

    features, all_8bit = set(problem["features"]), dtype in DTYPES_8BIT
    widths = [128] if "CustomMask" in features or v_dtype in DTYPES_8BIT else [128, 96, 80]
    # e4m3 weights take a second set of accumulators, which leaves no registers for these features.
    two_sets = all_8bit and v_dtype == E4M3 and 96 < value_dim <= 128
    if two_sets and {"SoftCap", "Alibi", "CustomMask"} & features:
        widths = []
    if block_size := problem.get("block_size"):
        if not all_8bit:
            raise UsageError("block scales go with int8 or float8_e4m3fn for all of Q, K and V")
        features.add("BlockScales")
        widths = widths if require_block_size(block_size) % 128 == 0 else []
    widths = [it for it in widths if _fits(it, head_dim, value_dim, widened=k_dtype != dtype)]

    # With small heads the softmax is the limit, and needs more warps.
    plain = not all_8bit and k_dtype == dtype and not features
    params = dtypes | {
        "head_dim": int(head_dim),
        "value_dim": int(value_dim),
        "consumers": 3 if plain and max(head_dim, value_dim) <= 64 else 2,
        "features": feature_list(features),
    }
    narrowest = 64 if head_dim <= 256 else 32
    return [Build(ATTENTION, params | {"tile_kv": width}) for width in (*widths, narrowest)]


def _dtypes(problem: Problem) -> dict[str, str]:
    dtype = dtype_among("q's dtype", problem["dtype"], *DTYPES_16BIT, *DTYPES_8BIT)
    k_choices = (dtype,) if dtype in DTYPES_8BIT else (dtype, *DTYPES_8BIT)
    k_dtype = dtype_among("K's dtype", unless_auto(problem.get("kv_dtype"), dtype), *k_choices)
    v_choices = DTYPES_8BIT if dtype in DTYPES_8BIT else (k_dtype,)
    v_dtype = dtype_among("V's dtype", unless_auto(problem.get("v_dtype"), k_dtype), *v_choices)
    out_dtype = unless_auto(problem.get("out_dtype"), default_out_dtype(dtype))
    out_dtype = dtype_among("the output's dtype", out_dtype, *DTYPES_16BIT, *DTYPES_8BIT)
    return {"dtype": dtype, "k_dtype": k_dtype, "v_dtype": v_dtype, "out_dtype": out_dtype}


def _fits(tile_kv: int, head_dim: int, value_dim: int, widened: bool) -> bool:
    """Whether the accumulators fit in registers, and Q with two KV tiles in shared memory."""
    q_row, v_row = (2 * (size + -size % 64) for size in (head_dim, value_dim))
    copies = sum(size + -size % 128 for size in (head_dim, value_dim)) if widened else 0
    shared_bytes = 128 * q_row + tile_kv * (2 * (q_row + v_row) + copies)
    return 3 * tile_kv // 4 + value_dim // 2 <= 188 and shared_bytes <= 226 * 1024


def variants(row: Problem, arch: str) -> Iterator[Build]:
    yield candidates(row, arch)[0]
    if "CustomMask" in row["features"]:
        yield Build(PACK_MASK, {})

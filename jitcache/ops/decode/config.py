"""Which variant of the decode kernel serves a model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...dtypes import find_dtype
from ...errors import UsageError
from ...kernel import Kernel
from ..sources import KERNELS_SRC

_CONFIG = "jc::decode::Config<{dtype}, {kv_dtype}, {head_dim}, {heads}, {tile_tokens}, {stages}>"

KERNEL = Kernel(
    KERNELS_SRC / "decode" / "decode.cu",
    f"jc::decode::attention<{_CONFIG}>",
    name="decode_attention",
    constants={
        "block": f"{_CONFIG}::threads",
        "smem": f"sizeof(jc::decode::Shared<{_CONFIG}>)",
        "box_channels": f"{_CONFIG}::Tile::slab_columns",
        "block_scratch": f"sizeof(jc::decode::BlockScratch<{_CONFIG}>)",
    },
)

_HEADS_PER_BLOCK = (8, 16, 32)
# Enough in flight to saturate memory. More is slower: it leaves the next kernel no room to start.
_RING_BYTES = 96 * 1024
_FIELDS = ("dtype", "kv_dtype", "head_dim", "group_size")


@dataclass(frozen=True)
class DecodeConfig:
    """The kernel's parameters. Batch size, lengths, layout and page size are not among them."""

    dtype: str
    kv_dtype: str
    head_dim: int
    heads: int  # query heads that a block serves
    tile_tokens: int
    stages: int


def choose_config(dtype: object, kv_dtype: object, head_dim: int, group_size: int) -> DecodeConfig:
    """Return the variant for a model, or raise UsageError if there is none."""
    activation, cached = find_dtype(dtype), find_dtype(kv_dtype)
    if not activation or activation.name not in ("float16", "bfloat16"):
        raise UsageError(f"q's dtype must be float16 or bfloat16, not {dtype}")
    if not cached or cached.name not in (activation.name, "float8_e4m3fn"):
        raise UsageError(
            f"the cache's dtype must be q's ({activation.name}) or float8_e4m3fn, not {kv_dtype}"
        )
    if head_dim not in range(32, 257, 16):
        raise UsageError(f"head_dim must be a multiple of 16 from 32 to 256, not {head_dim!r}")
    if type(group_size) is not int or group_size < 1:
        raise UsageError(f"group_size must be a positive integer, not {group_size!r}")

    heads = next((n for n in _HEADS_PER_BLOCK if n >= group_size), _HEADS_PER_BLOCK[-1])
    row_bytes = head_dim * cached.size
    row_bytes += -row_bytes % (128 if row_bytes > 64 else 64)  # as it lies in shared memory
    tile_tokens = 128 if row_bytes <= 128 else 64
    stages = max(2, _RING_BYTES // (2 * tile_tokens * row_bytes))
    return DecodeConfig(activation.name, cached.name, head_dim, heads, tile_tokens, stages)


def variants(fields: Mapping[str, Any]) -> Iterator[tuple[Kernel, dict[str, Any]]]:
    """Yield every variant that a manifest's row can need."""
    if unknown := fields.keys() - _FIELDS:
        raise UsageError(f"decode_attention has no field {min(unknown)}; its fields: {_FIELDS}")
    if missing := {"dtype", "head_dim"} - fields.keys():
        raise UsageError(f"decode_attention needs the field {min(missing)}")
    dtype, kv_dtype = fields["dtype"], fields.get("kv_dtype", "auto")
    for group_size in [fields["group_size"]] if "group_size" in fields else _HEADS_PER_BLOCK:
        cached = dtype if kv_dtype == "auto" else kv_dtype
        yield KERNEL, vars(choose_config(dtype, cached, fields["head_dim"], group_size))

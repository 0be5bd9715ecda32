"""Which variants of the latent attention kernel serve a problem and a manifest's row."""

from ...host import Build, Problem, ShippedKernel
from ...host.shipped import HOPPER
from .cache import find_types

TILE_ROWS, TILE_KEYS = 64, 64

ATTENTION = ShippedKernel(
    "attention/latent/latent.cu",
    "jc::latent::attention<jc::latent::Config<{dtype}, {kv_dtype}, {cluster}>>",
    HOPPER,
    name="latent_attention",
    constants={
        "block": "jc::latent::threads",
        "smem": "sizeof(jc::latent::Shared)",
        "partial_bytes": "sizeof(jc::latent::BlockPartials<{dtype}>)",
        "split_bytes": "sizeof(jc::latent::Split)",
    },
)


def candidates(problem: Problem, arch: str) -> list[Build]:
    """Over a 16-bit cache, a pair of blocks can share its copies. `paired` says that this pays."""
    types = find_types(problem, "q")
    if types["kv_dtype"] != types["dtype"]:
        return [Build(ATTENTION, types | {"cluster": 1})]
    clusters = (2, 1) if problem.get("paired") else (1, 2)
    return [Build(ATTENTION, types | {"cluster": cluster}) for cluster in clusters]

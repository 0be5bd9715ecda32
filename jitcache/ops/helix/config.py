"""The merge has two variants for each dtype: for few ranks, and for many."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...kernel import Kernel
from ..rules import WIDE, dtype_among
from ..sources import KERNELS_SRC

MOST_RANKS = 256

MERGE = Kernel(
    KERNELS_SRC / "attention/helix.cu",
    "jc::helix::merge<{dtype}, {batch}>",
    name="helix_merge",
    constants={"block": "jc::helix::threads"},
)


def choose_config(dtype: object, ranks: int) -> dict[str, Any]:
    """`batch` is the ranks that one thread reads at once."""
    dtype = dtype_among("the outputs' dtype", dtype, *WIDE)
    return {"dtype": dtype, "batch": 4 if ranks <= 16 else 16}


def variants(row: Mapping[str, Any]) -> Iterator[tuple[Kernel, dict[str, Any]]]:
    return ((MERGE, choose_config(row["dtype"], ranks)) for ranks in (1, MOST_RANKS))

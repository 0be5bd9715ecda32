"""The merge has one variant for each dtype."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...kernel import Kernel
from ..rules import dtype_among
from ..sources import KERNELS_SRC

MERGE = Kernel(
    KERNELS_SRC / "helix" / "merge.cu",
    "jc::helix::merge<{dtype}>",
    name="helix_merge",
    constants={"block": "jc::helix::threads", "batch": "jc::helix::batch"},
)


def choose_config(dtype: object) -> dict[str, Any]:
    return {"dtype": dtype_among("the outputs' dtype", dtype, "float16", "bfloat16")}


def variants(row: Mapping[str, Any]) -> Iterator[tuple[Kernel, dict[str, Any]]]:
    yield MERGE, choose_config(row["dtype"])

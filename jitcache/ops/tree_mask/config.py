"""One kernel serves every mask."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...kernel import Kernel
from ..sources import KERNELS_SRC

EXPAND = Kernel(
    KERNELS_SRC / "attention/tree_mask.cu",
    "jc::tree_mask::expand",
    name="prepare_tree_mask",
    constants={"block": "jc::tree_mask::threads"},
)


def variants(_: Mapping[str, Any]) -> Iterator[tuple[Kernel, dict[str, Any]]]:
    yield EXPAND, {}

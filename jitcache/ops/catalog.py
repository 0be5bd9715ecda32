"""What the build step needs to know of the operators."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from ..kernel import Kernel
from .decode import config as decode
from .helix import config as helix
from .model import Model, Row, decode_rows, helix_rows, tree_mask_rows
from .tree_mask import config as tree_mask

DEFAULT_ARCH = "sm_90a"


class Operator(NamedTuple):
    fields: Collection[str]  # of a manifest's matrix
    required: Collection[str]
    variants: Callable[[Row], Iterable[tuple[Kernel, dict[str, Any]]]]  # all that one row can need
    for_model: Callable[[Model], Iterable[Row]]


_SHAPE = ("dtype", "head_dim")

OPERATORS = {
    "decode_attention": Operator(decode.FIELDS, _SHAPE, decode.variants, decode_rows),
    "generation_step": Operator(decode.FIELDS, _SHAPE, decode.step_variants, decode_rows),
    "helix_merge": Operator(["dtype"], ["dtype"], helix.variants, helix_rows),
    "prepare_tree_mask": Operator([], [], tree_mask.variants, tree_mask_rows),
}

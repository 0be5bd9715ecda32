"""What the build step needs to know of the operators."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

from ..kernel import Kernel
from . import model
from .decode import config as decode
from .gemm import config as gemm
from .helix import config as helix
from .model import Model, Row
from .prefill import config as prefill
from .rules import runs_on
from .sources import is_shipped, needs_hopper
from .tree_mask import config as tree_mask

DEFAULT_ARCH = "sm_90a"


class Operator(NamedTuple):
    fields: Collection[str]  # of a manifest's matrix
    required: Collection[str]
    variants: Callable[[Row], Iterable[tuple[Kernel, dict[str, Any]]]]  # all that one row can need
    for_model: Callable[[Model], Iterable[Row]] = lambda _: ()


_DTYPE, _SHAPE, _TYPES = ("dtype",), ("dtype", "head_dim"), ("dtype", "out_dtype")

OPERATORS = {
    "decode_attention": Operator(decode.FIELDS, _SHAPE, decode.variants),
    "generation_step": Operator(decode.FIELDS, _SHAPE, decode.step_variants, model.decode_rows),
    "helix_merge": Operator(_DTYPE, _DTYPE, helix.variants, model.helix_rows),
    "prepare_tree_mask": Operator((), (), tree_mask.variants, model.tree_mask_rows),
    "prefill_attention": Operator(prefill.FIELDS, _SHAPE, prefill.variants, model.prefill_rows),
    "quantize_blocks": Operator(_TYPES, _TYPES, prefill.quantizer_variants),
    "grouped_gemm": Operator(gemm.FIELDS, _DTYPE, gemm.variants, model.gemm_rows),
    "quantize_fp8": Operator(
        _DTYPE, _DTYPE, gemm.fp8_variants, partial(model.quantizer_rows, "block_fp8")
    ),
    "quantize_nvfp4": Operator(
        _DTYPE, _DTYPE, gemm.nvfp4_variants, partial(model.quantizer_rows, "nvfp4")
    ),
}


def lacks_target(source: str, arch: str) -> bool:
    """Whether `source` is an operator's, and cannot be built for `arch`."""
    if needs_hopper(source):
        return arch != DEFAULT_ARCH
    return is_shipped(source) and not runs_on(arch)

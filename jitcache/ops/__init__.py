"""Operators for serving LLMs. Calling one needs torch; building its kernels does not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .decode.call import decode_attention as decode_attention
    from .decode.call import generation_step as generation_step
    from .decode.dispatch import should_use as should_use
    from .decode.dispatch import supports as supports
    from .gemm.call import grouped_gemm as grouped_gemm
    from .gemm.formats import BlockFp8 as BlockFp8
    from .gemm.formats import Nvfp4 as Nvfp4
    from .gemm.quantize import quantize_fp8 as quantize_fp8
    from .gemm.quantize import quantize_nvfp4 as quantize_nvfp4
    from .helix.call import helix_merge as helix_merge
    from .huggingface import register_transformers as register_transformers
    from .prefill.call import prefill_attention as prefill_attention
    from .prefill.mask import pack_mask as pack_mask
    from .prefill.quantize import quantize_blocks as quantize_blocks
    from .rope import Rope as Rope
    from .tree_mask.call import prepare_tree_mask as prepare_tree_mask

_MODULES = {
    "decode_attention": ".decode.call",
    "generation_step": ".decode.call",
    "should_use": ".decode.dispatch",
    "supports": ".decode.dispatch",
    "grouped_gemm": ".gemm.call",
    "BlockFp8": ".gemm.formats",
    "Nvfp4": ".gemm.formats",
    "quantize_fp8": ".gemm.quantize",
    "quantize_nvfp4": ".gemm.quantize",
    "helix_merge": ".helix.call",
    "prefill_attention": ".prefill.call",
    "pack_mask": ".prefill.mask",
    "quantize_blocks": ".prefill.quantize",
    "Rope": ".rope",
    "register_transformers": ".huggingface",
    "prepare_tree_mask": ".tree_mask.call",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(_MODULES[name], __name__), name)
    return globals()[name]

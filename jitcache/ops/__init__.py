"""Operators for serving LLMs. Calling one needs torch; building its kernels does not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .decode.call import decode_attention, generation_step
    from .decode.dispatch import should_use, supports
    from .helix.call import helix_merge
    from .prefill.call import prefill_attention
    from .prefill.mask import pack_mask
    from .prefill.quantize import quantize_blocks
    from .rope import Rope
    from .tree_mask.call import prepare_tree_mask

__all__ = [
    "Rope",
    "decode_attention",
    "generation_step",
    "helix_merge",
    "pack_mask",
    "prefill_attention",
    "prepare_tree_mask",
    "quantize_blocks",
    "should_use",
    "supports",
]

_MODULES = {
    "Rope": ".rope",
    "decode_attention": ".decode.call",
    "generation_step": ".decode.call",
    "helix_merge": ".helix.call",
    "pack_mask": ".prefill.mask",
    "prefill_attention": ".prefill.call",
    "prepare_tree_mask": ".tree_mask.call",
    "quantize_blocks": ".prefill.quantize",
    "should_use": ".decode.dispatch",
    "supports": ".decode.dispatch",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(_MODULES[name], __name__), name)
    return globals()[name]

"""Operators for serving LLMs. Calling one needs torch; building its kernels does not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..integrations.transformers import register_transformers as register_transformers
    from .attention.append import append_kv as append_kv
    from .attention.decode import decode_attention as decode_attention
    from .attention.decode import generation_step as generation_step
    from .attention.decode.dispatch import should_use as should_use
    from .attention.decode.dispatch import supports as supports
    from .attention.helix import helix_merge as helix_merge
    from .attention.latent import latent_attention as latent_attention
    from .attention.latent.append import append_latent as append_latent
    from .attention.paged import paged_attention as paged_attention
    from .attention.prefill import prefill_attention as prefill_attention
    from .attention.prefill.packed_mask import pack_mask as pack_mask
    from .attention.prefill.quantize import quantize_blocks as quantize_blocks
    from .attention.rope import Rope as Rope
    from .attention.tree_mask import prepare_tree_mask as prepare_tree_mask
    from .moe.checkpoints.weights import convert_weights as convert_weights
    from .moe.formats.block_fp8 import BlockFp8 as BlockFp8
    from .moe.formats.block_fp8 import quantize_fp8 as quantize_fp8
    from .moe.formats.channel_fp8 import ChannelFp8 as ChannelFp8
    from .moe.formats.int4 import Int4 as Int4
    from .moe.formats.mxfp4 import Mxfp4 as Mxfp4
    from .moe.formats.nvfp4 import Nvfp4 as Nvfp4
    from .moe.formats.nvfp4 import quantize_nvfp4 as quantize_nvfp4
    from .moe.gemm import grouped_gemm as grouped_gemm
    from .moe.layer import moe as moe
    from .moe.route import route as route

# `moe` is an operator here. Python binds a subpackage to its name only when it first loads it.
import_module(".moe", __name__)
del globals()["moe"]

# The catalogue has the operators themselves.
_OTHERS = {
    "convert_weights": ".moe.checkpoints.weights",
    "register_transformers": "..integrations.transformers",
    "should_use": ".attention.decode.dispatch",
    "supports": ".attention.decode.dispatch",
    "Rope": ".attention.rope",
    "BlockFp8": ".moe.formats.block_fp8",
    "ChannelFp8": ".moe.formats.channel_fp8",
    "Int4": ".moe.formats.int4",
    "Mxfp4": ".moe.formats.mxfp4",
    "Nvfp4": ".moe.formats.nvfp4",
}


def __getattr__(name: str) -> Any:
    if name in _OTHERS:
        globals()[name] = getattr(import_module(_OTHERS[name], __name__), name)
        return globals()[name]
    operators = import_module(".catalog", __name__).OPERATORS
    if name == "__all__":
        return [*operators, *_OTHERS]
    if name not in operators:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals().update((own, it.function) for own, it in operators.items())
    return globals()[name]

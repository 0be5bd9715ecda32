"""jitcache's operators in Hugging Face transformers. See docs/transformers.md."""

import torch

from .attention import attend
from .batching import admit_to_batching
from .masking import make_mask
from .refusals import guard_models, refused_keywords

NAME = "jitcache"


def register_transformers() -> None:
    """Let transformers models take `attn_implementation="jitcache"`. See docs/transformers.md."""
    from transformers import AttentionInterface, AttentionMaskInterface

    if NAME in AttentionInterface():
        return
    torch.compiler.assume_constant_result(refused_keywords)  # no decorator: it imports Dynamo
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)
    guard_models(NAME)
    admit_to_batching(NAME)

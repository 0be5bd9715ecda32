"""jitcache's operators in Hugging Face transformers. See docs/transformers.md."""

from . import attention

NAME = "jitcache"


def register_transformers() -> None:
    """Let transformers models take `attn_implementation="jitcache"`. See docs/transformers.md."""
    attention.register(NAME)

"""What the code of a model family knows, and its config does not say. Keys are `model_type`s.

tests/integrations/transformers holds these against the installed transformers.
"""

from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]


def _sizes(hidden_size: int, heads: int, **more: Any) -> Fields:
    return {"hidden_size": hidden_size, "num_attention_heads": heads, **more}


DEFAULTS: dict[str, Fields] = {
    "clip_text_model": _sizes(512, 8),
    "clip_vision_model": _sizes(768, 12),
    "gemma": _sizes(3072, 16, num_key_value_heads=16, head_dim=256),
    "gemma2": _sizes(2304, 8, num_key_value_heads=4, head_dim=256, attn_logit_softcapping=50.0),
    "gemma3_text": _sizes(2304, 8, num_key_value_heads=4, head_dim=256, sliding_window=4096),
    "llama": _sizes(4096, 32),
    "mistral": _sizes(4096, 32, num_key_value_heads=8, sliding_window=4096),
    "siglip_text_model": _sizes(768, 12),
    "siglip_vision_model": _sizes(768, 12),
}
"""Older releases of transformers left a family's own values out of a config within another."""

WITH_SINKS = {
    *("flint", "gpt_oss", "granite_swa", "granitemoe_swa", "hy_v4", "hy_v4_vl_text"),
    "openai_privacy_filter",
}
WITH_ALIBI = {"bloom", "step1"}

ENCODERS = {
    *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra"),
    *("modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta"),
}
"""Their attention is bidirectional, and keeps no cache."""

WITH_IMAGE_BLOCKS = {"bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2"}
"""In vLLM, an image's tokens see each other both ways."""

WITHOUT_ATTENTION: set[str] = set()
"""Towers for which transformers' attention implementation is never called."""

REFUSED_IN_TRANSFORMERS: dict[str, str] = {}

OTHER_LAYERS: dict[str, Callable[[Fields], list[Fields]]] = {
    "mimo_v2_flash": lambda it: [
        {},
        {"num_key_value_heads": 2 * it["num_key_value_heads"], "attention_sinks": True},
    ],
}
"""For each kind of layer, the fields that it has in place of the config's."""

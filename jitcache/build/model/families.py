"""What the code of a model family knows, and its config does not say. Keys are `model_type`s.

The tests' sweep over all architectures holds these tables against transformers.
"""

from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]

RELEASE = "5.27"  # of transformers. Older ones have attention code of their own in more families.


def _names(text: str) -> set[str]:
    return set(text.split())


def _sizes(hidden_size: int, heads: int, **more: Any) -> Fields:
    return {"hidden_size": hidden_size, "num_attention_heads": heads, **more}


_HEADS_OF_64 = _names("""
    gemma4_vision gpt_oss kosmos_2_5_vision_model muse_spark_text openai_privacy_filter
    param2moe qwen2_5_omni_dit sarvam_moe voxtral_realtime_encoder
""")
_HEADS_OF_128 = _names("""
    afmoe bailing_hybrid beam canary_decoder cohere2_moe cohere_asr_v2_decoder cosmos3_edge_text
    cwm dia_decoder dia_encoder ernie4_5 flint glm glm4 helium higgs_audio_v2 hrm_text hy_v3
    internlm3 iquestcoder kolibri1 kolibri1_1 laguna lara_mini lfm3 llama4_text mellum
    minicpm5_moe minimax_m2 minimax_m3_vl_text ministral3 molmo2_text molmo3_text
    muse_glimmer_assistant muse_glimmer_text nemotron_h paddleocr_vl_text qwen2_5_omni_talker
    qwen3 qwen3_omni_moe_talker_code_predictor qwen3_vl_text seed_oss solar_open step3p5 zaya
""")
_HEADS_OF_256 = _names("""
    diffusion_gemma_text dory embedding_gemma2_text gemma gemma2 gemma3_text gemma3n_text
    gemma4_text gemma4_unified_text qwen3_5_moe_text qwen3_5_text qwen3_next qwen4_exp_text
    t5_gemma_module vaultgemma
""")
_HEAD_DIMS = {
    **dict.fromkeys(_HEADS_OF_64, 64),
    **dict.fromkeys(_HEADS_OF_128, 128),
    **dict.fromkeys(_HEADS_OF_256, 256),
    "mimo_v2_flash": 192,
}

# Older releases of transformers left a family's own values out of a config within another.
_SIZES = {
    "clip_text_model": _sizes(512, 8),
    "clip_vision_model": _sizes(768, 12),
    "gemma": _sizes(3072, 16, num_key_value_heads=16),
    "gemma2": _sizes(2304, 8, num_key_value_heads=4, attn_logit_softcapping=50.0),
    "gemma3_text": _sizes(2304, 8, num_key_value_heads=4, sliding_window=4096),
    "llama": _sizes(4096, 32),
    "mistral": _sizes(4096, 32, num_key_value_heads=8, sliding_window=4096),
    "siglip_text_model": _sizes(768, 12),
    "siglip_vision_model": _sizes(768, 12),
}


def defaults(family: str) -> Fields:
    """Return the values that transformers takes for fields that a config leaves out."""
    return _SIZES.get(family, {}) | {"head_dim": _HEAD_DIMS.get(family)}


def _gemma4_layers(fields: Fields) -> list[Fields]:
    said = fields.keys() & {"global_head_dim", "per_layer_config"}
    return [{}] if said else [{}, {"head_dim": 512}]


LAYERS: dict[str, Callable[[Fields], list[Fields]]] = {
    "clipseg": lambda it: [{"hidden_size": it["reduce_dim"]}],
    "gemma4_text": _gemma4_layers,
    "gemma4_unified_text": _gemma4_layers,
    "mimo_v2_flash": lambda it: [
        {},
        {"num_key_value_heads": 2 * it["num_key_value_heads"], "attention_sinks": True},
    ],
    "mobilebert": lambda it: [
        {"hidden_size": it["intra_bottleneck_size"]} if it.get("use_bottleneck", True) else {}
    ],
}
"""For each kind of layer, the fields that it has in place of the config's."""

WITH_SINKS = _names("""
    flint gpt_oss granite_swa granitemoe_swa hy_v4 hy_v4_vl_text openai_privacy_filter
""")
WITH_ALIBI = {"bloom", "step1"}

ENCODERS = _names("""
    albert bert camembert deberta deberta-v2 distilbert electra modernbert mpnet nomic_bert
    roberta xlm-roberta
""")
"""Their attention is bidirectional, and keeps no cache."""

WITH_IMAGE_BLOCKS = {"bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2"}
"""In vLLM, an image's tokens see each other both ways."""

WITHOUT_ATTENTION = _names("""
    align_vision_model falcon_mamba florence_vision fnet gemma3n_vision mamba mamba2
    timm_wrapper xlstm
""")
"""They never call the attention implementation, and need nothing of it."""

_OWN_ATTENTION = _names("""
    big_bird bigbird_pegasus blip bloom convbert cpmant deberta deberta-v2 deepseek_ocr2
    deepseek_v4 deepseek_vl_hybrid doge flaubert fsmt funnel gemma4_audio git got_ocr2 gpt_neo
    gpt_neox_japanese granite_speech granite_speech_plus ibert kosmos-2 led longformer luke
    megatron-bert mpnet mpt mra mvp nllb-moe nystromformer openai-gpt perceiver pp_chart2table
    prophetnet reformer rembert roformer rwkv speecht5 squeezebert t5gemma2 tapas trocr
    unlimited_ocr xglm xlm xlnet yoso
""")
_POSITION_BIAS = _names("""
    inkling2_loop_text inkling2_text inkling_text longt5 mt5 parakeet_encoder pix2struct
    pop2piano switch_transformers t5 udop umt5
""")
_SPARSE = _names("""
    axk2 deepseek_v32 dots3_note_text glm5_next_text glm_moe_dsa hy_v4 hy_v4_vl_text
    mistral_large4_text qwen4_moe_text qwen4_text
""")
REFUSED_IN_TRANSFORMERS = {
    **dict.fromkeys(_OWN_ATTENTION, "its own attention code"),
    **dict.fromkeys(_POSITION_BIAS, "a position bias"),
    **dict.fromkeys(_SPARSE, "sparse attention"),
}

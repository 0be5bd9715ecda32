"""Builds any architecture small, from the default values of its config."""

import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM")
TASKS += ("MASKED_LM", "CAUSAL_LM", "ZERO_SHOT_IMAGE_CLASSIFICATION")

ARCHITECTURES = {}
"""By `model_type`: the name of its class, for the first of the tasks that it has."""
for task in TASKS:
    ARCHITECTURES = dict(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")) | ARCHITECTURES

VOCABULARY, HEADS, WINDOW, MAX_PARAMETERS = 200, 4, 8, 70_000_000

_WIDTH = r"hidden_size|d_model|n_embd|embed_dim|dim|emb_dim"
_HEADS = r"(\w+_)?attention_heads|n_heads?|num_heads"
_LAYERS = r"(\w+_)?(hidden|encoder|decoder)_layers|n_layers?|num_layers|depth|num_global_layers"
_EXPERT_COUNT = r"(moe_)?(num|n)_(local_|routed_)?experts"
_TOP_K = r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts"
_SIZES = {
    r"\w*(intermediate|ffn|ffn_hidden|mlp|ff|expert)_(size|dim)\w*|d_ff|n_inner|dff": 64,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": WINDOW,
    rf"{_EXPERT_COUNT}|(q|kv)_lora_rank": 16,
    rf"{_TOP_K}|zero_expert_num": 2,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"linear_num_(key_|value_)?heads|(attn|expert)_layer_period|full_attention_interval": 2,
    r"(attn|expert)_layer_offset|\w*sparse_step|moe_layer_(freq|interval)": 1,
    r"(mamba|ssm)_(d_state|state_size|chunk_size)|chunk_size": 16,
}
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": "auto"}

# What the defaults of a family leave unset, or what cannot be shrunk by rule.
_FIXES = {
    **dict.fromkeys(("deepseek_v2", "dots1"), _EXPERTS),
    **{family: {"head_dim": 64} for family in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{
        family: {"head_dim": 128, "rope_parameters": _MROPE}
        for family in ("glm4v_text", "glm4v_moe_text")
    },
    **{family: {"vocabulary_map": {"<image>": 199}} for family in ("chameleon", "emu3")},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "gemma3n_text": {"intermediate_size": 64},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "per_layer_config": {layer: {"head_dim": 512} for layer in (1, 3)},
        "num_kv_shared_layers": 2,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2},
    "moonshine": {"hidden_size": 144, "pad_head_dim_to_multiple_of": 8},
    "nemotron": {"num_key_value_heads": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
}


def small_config(family, all_experts=False):
    """Heads keep their size, so each part of a model keeps its own variants.

    In 16 bits, a near tie in a router changes a token's result by far more than attention's error.
    With `all_experts` every token goes to every expert, and there is no choice to flip.
    """
    towers = {"vision_config": {}, "audio_config": {}} if family == "gemma4" else {}
    default = transformers.CONFIG_MAPPING[family](**towers)
    fields = default.to_dict()
    widths = {}
    _shrink(fields, widths)
    _rewire(fields, widths)
    if all_experts:
        _route_to_all(fields)
    return type(default).from_dict(fields)


def _shrink(fields, widths):
    """Shrink a config and those within it, and note in `widths` what each width became."""
    for inner in fields.values():
        if isinstance(inner, dict) and all(isinstance(key, str) for key in inner):
            _shrink(inner, widths)
    numbers = {key: value for key, value in fields.items() if type(value) is int}
    heads = [key for key in numbers if re.fullmatch(_HEADS, key)]
    for key, value in numbers.items():
        if key in heads:
            fields[key] = min(value, HEADS)
        elif re.fullmatch(r"(\w+_)?(key_value|kv)_heads|kv_n_heads", key) and heads:
            fields[key] = min(value, HEADS if value == numbers[heads[0]] else 2)
        elif re.fullmatch(_WIDTH, key) and heads:
            head_size = max(32, value // numbers[heads[0]] // 8 * 8)
            fields[key] = widths[value] = min(numbers[heads[0]], HEADS) * head_size
        elif re.search(r"token_(id|index)$|_index$", key) and value >= VOCABULARY:
            fields[key] = VOCABULARY - 1 - value % 47
        for pattern, size in _SIZES.items():
            if re.fullmatch(pattern, key):
                fields[key] = min(value, size)
    for key, value in fields.items():
        if key.endswith("token_id") and isinstance(value, list):
            fields[key] = [it % VOCABULARY for it in value]
    for key in numbers:
        if re.fullmatch(_LAYERS, key):
            _keep_few_layers(fields, key)
    if {"image_size", "patch_size"} <= numbers.keys():
        fields["image_size"] = min(numbers["image_size"], 12 * numbers["patch_size"])
    fields |= _FIXES.get(fields.get("model_type"), {})


def _keep_few_layers(fields, count_key):
    """Keep the first layer of each kind, or else two."""
    count = fields[count_key]
    lists = [key for key, it in fields.items() if isinstance(it, list) and len(it) == count > 2]
    kinds = [tuple(str(fields[key][i]) for key in lists) for i in range(count)]
    kept = sorted({*sorted(map(kinds.index, set(kinds)))[:5], *range(min(2, count))})
    fields[count_key] = len(kept)
    for key in lists:
        fields[key] = [fields[key][i] for i in kept]
    if changes := fields.get("per_layer_config"):
        changes = {int(layer): it for layer, it in changes.items()}
        fields["per_layer_config"] = {n: changes[i] for n, i in enumerate(kept) if i in changes}
    if fields.get("num_kv_shared_layers"):
        fields["num_kv_shared_layers"] = 0
    for key, value in fields.items():
        if re.search("layer_ind|index_layers", key) and isinstance(value, list):
            fields[key] = [len(kept) - 1]


def _rewire(fields, widths):
    """A size that was another part's width, as a projection's is, follows it."""
    for key, value in fields.items():
        if isinstance(value, dict):
            _rewire(value, widths)
        elif type(value) is int and re.search(r"_(size|dim)$", str(key)) and value > 512:
            fields[key] = value if re.fullmatch(_WIDTH, key) else widths.get(value, value)


def _route_to_all(fields):
    counts = [it for key, it in fields.items() if re.fullmatch(_EXPERT_COUNT, str(key)) and it]
    for key, value in fields.items():
        if isinstance(value, dict):
            _route_to_all(value)
        elif counts and re.fullmatch(_TOP_K, str(key)):
            fields[key] = counts[0]


def build(family, config, attention):
    """Weights are large enough, and gates open enough, for attention to show in the results."""
    name = ARCHITECTURES[family]
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])
    with torch.device("meta"):
        outline = model_class._from_config(copy.deepcopy(config), attn_implementation="eager")
    if (size := outline.num_parameters()) > MAX_PARAMETERS:
        raise MemoryError(f"it has {size:,} parameters")
    torch.manual_seed(0)
    model = model_class._from_config(
        copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32
    )
    for weight in model.requires_grad_(False).parameters():
        if weight.dim() == 2:
            weight.normal_(std=max(weight.shape) ** -0.5)
        elif weight.is_floating_point() and weight.abs().max() < 1e-3:
            weight.normal_(std=0.2)
    return model.eval()

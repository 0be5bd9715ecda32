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

VOCABULARY, HEADS, WINDOW, MAX_PARAMETERS = 200, 4, 8, 60_000_000

_WIDTH = r"hidden_size|d_model|n_embd|embed_dim|dim|emb_dim"
_HEADS = r"(\w+_)?attention_heads|n_heads?|num_heads"
_LAYERS = r"(\w+_)?(hidden|encoder|decoder)_layers|n_layers?|num_layers|depth|num_global_layers"
_SIZES = {
    r"\w*(intermediate|ffn|ffn_hidden|mlp|ff|expert)_(size|dim)\w*|d_ff|n_inner|dff": 64,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": WINDOW,
    r"(moe_)?(num|n)_(local_|routed_)?experts|(q|kv)_lora_rank": 16,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|zero_expert_num": 2,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"linear_num_(key_|value_)?heads": 2,
}


def small_config(family):
    """Heads keep their size, so each part of a model keeps its own variants."""
    default = transformers.CONFIG_MAPPING[family]()
    fields = default.to_dict()
    widths = {}
    _shrink(fields, widths)
    _rewire(fields, widths)
    return type(default).from_dict(fields)


def _shrink(fields, widths):
    """Shrink a config and those within it, and note in `widths` what each width became."""
    for inner in fields.values():
        if isinstance(inner, dict) and all(isinstance(key, str) for key in inner):
            _shrink(inner, widths)
    numbers = {key: value for key, value in fields.items() if type(value) is int}
    heads = [key for key in numbers if re.fullmatch(_HEADS, key)]
    factor = max(1, numbers[heads[0]] / HEADS) if heads else 1
    for key, value in numbers.items():
        if key in heads:
            fields[key] = min(value, HEADS)
        elif re.fullmatch(r"(\w+_)?(key_value|kv)_heads|kv_n_heads", key) and heads:
            fields[key] = min(value, HEADS if value == numbers[heads[0]] else 2)
        elif re.fullmatch(_WIDTH, key) and heads:
            fields[key] = widths[value] = HEADS * round(value / factor / HEADS)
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
        if re.search("layer_ind|attn_layer|attention_layers", key) and isinstance(value, list):
            fields[key] = [len(kept) - 1]


def _rewire(fields, widths):
    """A size that was another part's width, as a projection's is, follows it."""
    for key, value in fields.items():
        if isinstance(value, dict):
            _rewire(value, widths)
        elif type(value) is int and re.search(r"_(size|dim)$", str(key)) and value > 512:
            fields[key] = value if re.fullmatch(_WIDTH, key) else widths.get(value, value)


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

"""Small models whose results hang on their attention, and what transformers makes of them."""

import copy
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from support.latent_cases import decode, encode

VOCABULARY = 128
FP8_SCALES = 0.05, 0.4  # of K and V

_SHARPENED = ("q_proj", "q_b_proj", "k_proj", "query_key")
_COMMON = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "dtype": "bfloat16"}
_ROTARY = _COMMON | {"hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 4096}
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}
_WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _ROTARY | _WINDOWS | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256}
# Every token takes all experts, or a rounding error could change its route.
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}
_SHARED_AND_ROUTED = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
_SHARED_AND_ROUTED |= {"shared_expert_intermediate_size": 128}
_CHUNKS = {"attention_chunk_size": 64, "no_rope_layers": [1, 0], "use_qk_norm": False}
_NO_EXPERTS = {"moe_layers": [], "interleave_moe_layer_step": 0, "intermediate_size_mlp": 256}
_LATENT = _ROTARY | {"num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 256}
_LATENT |= {"num_nextn_predict_layers": 1}
_LATENT |= {"first_k_dense_replace": 3}  # so there are no experts, even in a layer for MTP
_GEMMA4 = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCABULARY}
# vLLM 0.26 reads Gemma 4's head sizes where transformers kept them at the time.
GEMMA4_OPTIONS = {
    "hf_overrides": {"allow_global_per_layer_attribute_access": True, "global_head_dim": 512}
}

MODELS = {
    "llama": _ROTARY | _HEADS | {"head_dim": 128},
    "llama4_text": _ROTARY | _HEADS | _CHUNKS | _NO_EXPERTS | {"head_dim": 64},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 144},
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 64},
    "gemma4_text": _GEMMA | _GEMMA4,  # its full layer has heads of 512
    "deepseek_v3": _LATENT,
    "glm_moe_dsa": _LATENT | {"index_topk": 512},
    "gpt_oss": _ROTARY | _HEADS | _WINDOWS | _EXPERTS | {"head_dim": 64},
    "qwen2_moe": _ROTARY | _HEADS | _SHARED_AND_ROUTED | {"hidden_size": 512},
    "bloom": _COMMON | {"hidden_size": 384, "n_head": 6, "dtype": "float16"},
}


def make_model(family, folder, **changes):
    """Write config.json and weights.pt into the folder, and return the model in its 16 bits.

    vLLM's own random weights are so small that every softmax is flat. With these, the logits of
    attention have a spread of about 2.
    """
    config = AutoConfig.for_model(family, **MODELS[family] | changes)
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(config, **plain).eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.requires_grad_(False).named_parameters():
        if name.endswith("sinks"):
            weight.normal_(4, 2, generator=generator)
        elif family == "gemma4_text" and "q_norm" in name:  # its logits have no other scale
            weight.fill_(2 * len(weight) ** -0.5)
        elif weight.dim() > 1:
            gain = 1.5 if any(it in name for it in _SHARPENED) else 1
            weight.normal_(0, gain * config.hidden_size**-0.5, generator=generator)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    torch.save(dict(model.named_parameters()), folder / "weights.pt")
    return model


def add_mtp_layer(folder):
    """Give a latent model the layer for multi-token prediction, which transformers leaves out."""
    weights = torch.load(folder / "weights.pt")
    last, norm = "model.layers.1.", weights["model.norm.weight"]
    layer = {name.removeprefix(last): it for name, it in weights.items() if name.startswith(last)}
    layer |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")}
    layer["eh_proj.weight"] = torch.eye(len(norm), dtype=norm.dtype).repeat(1, 2)
    weights |= {f"model.layers.2.{name}": it for name, it in layer.items()}
    torch.save(weights, folder / "weights.pt")


class _Fp8Cache(DynamicCache):
    def update(self, keys, values, *others, **keywords):
        rounded = (
            ((x.float() / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)
            for x, scale in zip((keys, values), FP8_SCALES, strict=True)
        )
        return super().update(*rounded, *others, **keywords)


def _with_rounded_latents(model, dtype):
    """Return a copy that rounds its latent tokens as a cache of this dtype does."""

    def expand_kv(expand, *parts):
        scale = 1.0 if dtype == torch.uint8 else FP8_SCALES[0]
        tokens = decode(encode(torch.cat(parts, -1), dtype, scale), scale)
        return expand(*tokens.to(model.dtype).split([512, 64], -1))

    model = copy.deepcopy(model)
    for layer in model.model.layers:
        layer.self_attn.expand_kv = partial(expand_kv, layer.self_attn.expand_kv)
    return model


def log_probabilities(model, answers, kv_cache_dtype="auto"):
    """Return a row for each generated token, given the tokens that the engine really chose."""
    rows, fp8_cache = [], kv_cache_dtype != "auto"
    if fp8_cache and hasattr(model.config, "kv_lora_rank"):
        dtype = {"fp8": torch.float8_e4m3fn, "fp8_ds_mla": torch.uint8}[kv_cache_dtype]
        model, fp8_cache = _with_rounded_latents(model, dtype), False
    for prompt, generated, *_ in answers:
        tokens = torch.tensor([prompt + generated[:-1]], device=model.device)
        cache = {"past_key_values": _Fp8Cache()} if fp8_cache else {}
        logits = model(tokens, **cache).logits
        rows.append(logits[0, len(prompt) - 1 :].float().log_softmax(-1))
    return torch.cat(rows).cpu()


def row_errors(rows, others):
    """The root mean square of each row's differences."""
    return (torch.as_tensor(rows) - torch.as_tensor(others)).square().mean(-1).sqrt()


def assert_within_twice(errors, usual):
    for statistic in (torch.mean, torch.max):
        found, unit = float(statistic(errors)), float(statistic(usual))
        print(f"{statistic.__name__} error {found:.4f}, where {unit:.4f} is usual")
        assert found <= 2 * unit


def errors_in_16_bits(model, *inputs):
    """Return each row's error in transformers, and the rows in float32 that it is against."""
    exact = log_probabilities(copy.deepcopy(model).float(), *inputs)
    return row_errors(log_probabilities(model, *inputs), exact), exact


def implementation_for(config):
    if hasattr(config, "index_topk"):
        return "JitcacheSparseAttention"
    return "JitcacheLatentAttention" if hasattr(config, "kv_lora_rank") else "JitcacheAttention"


def assert_served_well(model, served, options):
    """Allow twice the error that transformers has in 16 bits, against itself in float32.

    Return that error of transformers, for each row.
    """
    assert served.implementations == {implementation_for(model.config)}
    assert any(answer.cached for answer in served.answers)
    if "speculative_config" in options:
        assert served.counters["vllm:spec_decode_num_draft_tokens"] > 0
    plain, exact = errors_in_16_bits(model, served.answers, options.get("kv_cache_dtype", "auto"))
    rows = [row for answer in served.answers for row in answer.log_probabilities]
    assert_within_twice(row_errors(rows, exact), plain)
    return plain

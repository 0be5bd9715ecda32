"""Small models whose results hang on their attention, and what transformers makes of them."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

VOCABULARY = 128
FP8_SCALES = 0.05, 0.4  # of K and V

_COMMON = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "dtype": "bfloat16"}
_ROTARY = _COMMON | {"hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 4096}
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}
_WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _ROTARY | _WINDOWS | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256}
# Every token takes all experts, or a rounding error could change its route.
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}
_CHUNKS = {"attention_chunk_size": 64, "no_rope_layers": [1, 0], "use_qk_norm": False}
_NO_EXPERTS = {"moe_layers": [], "interleave_moe_layer_step": 0, "intermediate_size_mlp": 256}

MODELS = {
    "llama": _ROTARY | _HEADS | {"head_dim": 128},
    "llama4_text": _ROTARY | _HEADS | _CHUNKS | _NO_EXPERTS | {"head_dim": 64},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 144},
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 64},
    "gpt_oss": _ROTARY | _HEADS | _WINDOWS | _EXPERTS | {"head_dim": 64},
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
        elif weight.dim() > 1:
            gain = 1.5 if any(it in name for it in ("q_proj", "k_proj", "query_key")) else 1
            weight.normal_(0, gain * config.hidden_size**-0.5, generator=generator)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    torch.save(dict(model.named_parameters()), folder / "weights.pt")
    return model


class _Fp8Cache(DynamicCache):
    def update(self, keys, values, *others, **keywords):
        rounded = (
            ((x.float() / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)
            for x, scale in zip((keys, values), FP8_SCALES, strict=True)
        )
        return super().update(*rounded, *others, **keywords)


def log_probabilities(model, answers, fp8_cache=False):
    """Return a row for each generated token, given the tokens that the engine really chose."""
    rows = []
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


def assert_served_well(model, served, options):
    """Allow twice the error that transformers has in 16 bits, against itself in float32.

    Return that error of transformers, for each row.
    """
    assert served.implementations == {"JitcacheAttention"}
    assert any(answer.cached for answer in served.answers)
    if "speculative_config" in options:
        assert served.counters["vllm:spec_decode_num_draft_tokens"] > 0
    inputs = served.answers, options.get("kv_cache_dtype") == "fp8"
    exact = log_probabilities(copy.deepcopy(model).float(), *inputs)
    plain = row_errors(log_probabilities(model, *inputs), exact)
    rows = [row for answer in served.answers for row in answer.log_probabilities]
    assert_within_twice(row_errors(rows, exact), plain)
    return plain

"""A few small language models, and the rule by which their results are judged."""

import copy

import torch
import transformers

from jitcache.ops import register_transformers

SIZES = {"vocab_size": 97, "hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08}
FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "gemma2": {"head_dim": 128, "sliding_window": 24, "attn_logit_softcapping": 2.0},
}


def make_model(family, device="cuda", dtype=torch.bfloat16, **more):
    register_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family], **more)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="jitcache", dtype=dtype
    )
    return model.to(device).eval()


def eager(model, dtype):
    model = copy.deepcopy(model).to(dtype)
    model.set_attn_implementation("eager")
    return model


def assert_within_16_bit_error(ours, plain, exact):
    assert (ours - exact).abs().max() <= 2 * (plain - exact).abs().max()

"""`prebuild --model`: from a Hugging Face config to the operators' variants."""

import json

import pytest

from jitcache import UsageError
from jitcache.build import model
from jitcache.build.model import Serving, model_variants
from jitcache.ops.catalog import OPERATORS
from jitcache.store.bundle import Bundle

BF16 = {"torch_dtype": "bfloat16"}
LLAMA = {**BF16, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
FALCON = {**BF16, "hidden_size": 4544, "num_attention_heads": 71, "multi_query": True}
GEMMA = {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16}


@pytest.mark.parametrize(
    ("config", "tp", "shape"),
    [
        (LLAMA, 1, (32, 8, 128)),
        (LLAMA, 4, (8, 2, 128)),
        (LLAMA, 16, (2, 1, 128)),
        (LLAMA | {"head_dim": 64}, 1, (32, 8, 64)),
        (LLAMA | {"head_dim": None, "num_key_value_heads": None}, 2, (16, 16, 128)),
        ({"dtype": "bfloat16", "n_head": 12, "n_embd": 768}, 1, (12, 12, 64)),
        (FALCON | {"num_kv_heads": 71}, 1, (71, 1, 64)),
        (LLAMA | {"multi_query": True, "new_decoder_architecture": True}, 1, (32, 8, 128)),
        (
            {**BF16, "n_heads": 48, "d_model": 6144, "attn_config": {"kv_n_heads": 8}},
            1,
            (48, 8, 128),
        ),
        ({**BF16, "hidden_size": 1, "text_config": GEMMA}, 1, (16, 16, 256)),
    ],
)
def test_shapes(config, tp, shape, write):
    parsed = model._parse(write("config.json", json.dumps(config)))
    (found,) = model._models(parsed, Serving(tp=[tp]))
    (layer,) = found.attention
    assert (found.dtype, layer.heads, layer.kv_heads, layer.head_dim) == ("bfloat16", *shape)


@pytest.mark.parametrize(
    ("config", "serving", "message"),
    [
        (LLAMA, Serving(tp=[3]), "--tp 3 does not divide its 32 heads"),
        (LLAMA, Serving(page_sizes=[24]), "power of two from 8, not 24"),
        (LLAMA, Serving(kv_dtypes=["e5m2"]), "cache's dtype"),
        (LLAMA | {"torch_dtype": "float32"}, Serving(), "--dtype float16"),
        (LLAMA | {"kv_lora_rank": 512}, Serving(), "latent attention"),
        (LLAMA | {"num_key_value_heads": 5}, Serving(), "not a multiple"),
        (LLAMA | {"num_key_value_heads": 0}, Serving(), "num_key_value_heads: .*greater than 0"),
        (LLAMA | {"hidden_size": 4097}, Serving(), "needs head_dim"),
        (BF16, Serving(), "num_attention_heads: Field required"),
        ([], Serving(), "no JSON object"),
    ],
)
def test_bad_models(config, serving, message, write):
    with pytest.raises(UsageError, match=rf"config\.json.*{message}"):
        model_variants(write("config.json", json.dumps(config)), serving)


@pytest.mark.parametrize(
    ("change", "serving", "expected"),
    [
        ({"sliding_window": 4096, "use_sliding_window": False}, Serving(), {"8 With<>"}),
        (
            {"sliding_window": 4096, "attn_logit_softcapping": 50.0},
            Serving(),
            {"8 With<SoftCap>", "8 With<Window, SoftCap>"},
        ),
        (
            {"model_type": "gpt_oss"},
            Serving(context_parallel=True),
            {"8 With<Sinks>", "8 With<Stats>", "helix_merge"},
        ),
        (
            {},
            Serving(max_q=4),
            {"8 With<>", "8 With<Drafts>", "16 With<Drafts>", "prepare_tree_mask"},
        ),
    ],
)
def test_features(change, serving, expected, write):
    variants = model_variants(write("config.json", json.dumps(LLAMA | change)), serving)
    names = {
        "{rows} {features}".format(**it.params) if "rows" in it.params else it.template.name
        for it in variants
    }
    assert names == {"append_kv", "append_to_slots", "prefill_attention", *expected}


@pytest.mark.parametrize(
    ("quantization", "features", "others"),
    [
        ({}, "", set()),
        ({"weight_block_size": [128, 128]}, ", BlockScales", {"quantize_fp8"}),
        ({"quant_algo": "NVFP4"}, ", Nvfp4", {"quantize_nvfp4", "arrange_tokens"}),
    ],
)
def test_experts(quantization, features, others, write):
    config = LLAMA | {"num_experts": 128, "quantization_config": quantization}
    variants = model_variants(write("config.json", json.dumps(config)), Serving())
    gemms = {it.params["features"] for it in variants if it.template.name == "grouped_gemm"}
    assert {f"With<TokensOnN{features}>", f"With<TokensOnN, Routed, Gated{features}>"} <= gemms
    attention = {"decode_attention", "append_kv", "append_to_slots", "prefill_attention"}
    assert {it.template.name for it in variants} == {"grouped_gemm", *attention, *others}


def test_a_float16_model_can_quantise_its_tokens_to_nvfp4(write):
    config = LLAMA | {"num_experts": 8, "quantization_config": {"quant_algo": "NVFP4"}}
    variants = model_variants(write("config.json", json.dumps(config)), Serving(dtypes=["float16"]))
    types = {(it.params["dtype"], it.params.get("out_dtype")) for it in variants}
    assert ("bfloat16", "float16") in types and any(it.params.get("from_nvfp4") for it in variants)


def test_heads_that_decode_cannot_serve_get_prefill(write):
    variants = model_variants(write("config.json", json.dumps(LLAMA | {"head_dim": 72})), Serving())
    assert {it.template.name for it in variants} == {"append_to_slots", "prefill_attention"}


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8", "fp8_e4m3"])
def test_an_engines_variants_do_not_depend_on_tensor_parallelism(kv_dtype, write):
    path, found = write("config.json", json.dumps(LLAMA | {"model_type": "gpt_oss"})), []
    for tp in (1, 2, 32):
        variants = model_variants(path, Serving(tp=[tp], kv_dtypes=[kv_dtype]))
        names = ("append_to_slots", "prefill_attention")
        found.append([it.params for it in variants if it.template.name in names])
    assert found[0] == found[1] == found[2]
    problem = {"dtype": "bfloat16", "kv_dtype": kv_dtype, "head_dim": 128, "sinks": True}
    for name in ("append_kv", "paged_attention"):
        assert OPERATORS[name].choose(problem, "sm_90a").params in found[0]


def test_prebuild_gives_the_variants_that_a_call_chooses(command, write):
    write("llama/config.json", json.dumps(LLAMA))
    options = ["--tp", 2, "--kv-dtype", "auto", "--kv-dtype", "FP8", "--page-size", 16]
    command("prebuild", "--model", "llama", *options, "--bundle", "k.bundle")
    built = [(cubin.params, cubin.arch) for cubin in Bundle("k.bundle") if "decode" in cubin.name]
    for kv_dtype in ("bfloat16", "e4m3"):
        problem = {"dtype": "bfloat16", "kv_dtype": kv_dtype, "head_dim": 128, "group_size": 4}
        assert (OPERATORS["decode_attention"].choose(problem, "sm_90a").params, "sm_90a") in built
    command("prebuild", "--model", "llama", *options, "--bundle", "k.bundle", "--check")
    assert "try sm_90a" in command("prebuild", "--model", "llama", "--arch", 75, expect=2)
    assert "go with --model" in command("prebuild", "k.toml", "--tp", 2, expect=2)

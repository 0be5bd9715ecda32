"""`prebuild --model`: from a Hugging Face config to the operators' variants."""

import json

import pytest

from jitcache import UsageError
from jitcache.build.model import Serving, _pieces, families, model_variants, plan_model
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
        ({**BF16, "hidden_size": 1, "text_config": GEMMA}, 1, (16, 4, 256)),
    ],
)
def test_shapes(config, tp, shape, tmp_path):
    shards = [shard for _, shard, _ in _pieces(config, tmp_path, Serving(tp=[tp]))]
    found = {(it.dtype, x.heads, x.kv_heads, x.head_dim) for it in shards for x in it.attention}
    assert found == {("bfloat16", *shape)}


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
        (LLAMA | {"per_layer_config": [1]}, Serving(), "missing or malformed"),
        (LLAMA, Serving(engines=["sglang"]), "--engine must be one of transformers, vllm"),
        (LLAMA, Serving(kv_dtypes=["fp8"], engines=["transformers"]), "do not go with"),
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
    serving = serving._replace(engines=["direct"])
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
    layer = {"route", "moe_dispatch", "grouped_gemm", "moe_combine"}
    names = {it.template.name for it in variants}
    assert names == {*layer, "pack_mask", *attention, *others}


def test_a_float16_model_can_quantise_its_tokens_to_nvfp4(write):
    config = LLAMA | {"num_experts": 8, "quantization_config": {"quant_algo": "NVFP4"}}
    variants = model_variants(write("config.json", json.dumps(config)), Serving(dtypes=["float16"]))
    types = {(it.params.get("dtype"), it.params.get("out_dtype")) for it in variants}
    assert ("bfloat16", "float16") in types and any(it.params.get("from_nvfp4") for it in variants)


def test_heads_that_decode_cannot_serve_get_prefill(write):
    variants = model_variants(write("config.json", json.dumps(LLAMA | {"head_dim": 72})), Serving())
    names = {it.template.name for it in variants}
    assert names == {"append_to_slots", "prefill_attention", "pack_mask"}


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8", "fp8_e4m3"])
def test_an_engines_variants_do_not_depend_on_tensor_parallelism(kv_dtype, write):
    config = LLAMA | {"model_type": "gpt_oss", "head_dim": 128}
    path, found = write("config.json", json.dumps(config)), []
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


def attention_of(config, engine, write):
    """Return the plan, and the (K size, V size, features) of its prefill variants."""
    plan = plan_model(write("config.json", json.dumps(config)), Serving(engines=[engine]))
    params = [it.params for it in plan.variants if it.template.name == "prefill_attention"]
    return plan, {(it["head_dim"], it["value_dim"], it["features"][5:-1]) for it in params}


MIMO = LLAMA | {"head_dim": 192, "v_head_dim": 128, "add_swa_attention_sink_bias": True}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
TOWER = {"hidden_size": 1152, "num_heads": 16}
WHISPER = {**BF16, "d_model": 1280, "encoder_attention_heads": 20, "decoder_attention_heads": 10}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (MIMO, {(192, 128, ""), (192, 128, "Sinks")}),
        (LLAMA | LATENT, {(192, 128, "")}),
        (LLAMA | {"head_dim": 256, "global_head_dim": 512}, {(256, 256, ""), (512, 512, "")}),
        (LLAMA | {"per_layer_config": {"05": {"head_dim": 64}}}, {(128, 128, ""), (64, 64, "")}),
        ({**BF16, "text_config": LLAMA, "vision_config": TOWER}, {(128, 128, ""), (72, 72, "")}),
        (WHISPER, {(64, 64, ""), (128, 128, "")}),
        ({**BF16, "text_config": {"model_type": "llama"}}, {(128, 128, "")}),
        (LLAMA | {"model_type": "qwen3", "hidden_size": 1024}, {(128, 128, "")}),
    ],
)
def test_each_kind_of_layer_is_built_with_and_without_a_dense_mask(config, expected, write):
    plan, found = attention_of(config, "transformers", write)
    masked = {(*sizes, f"{it}, CustomMask".removeprefix(", ")) for *sizes, it in expected}
    assert found == expected | masked and not plan.gaps


def test_vllm_needs_no_tower_and_no_mask(write):
    plan, found = attention_of({**LLAMA, "vision_config": TOWER}, "vllm", write)
    assert found == {(128, 128, "")} and plan.complete


@pytest.mark.parametrize(
    ("config", "engine", "part", "reason"),
    [
        (MIMO, "vllm", "attention", "V heads of 128"),
        (LLAMA | {"model_type": "bert"}, "vllm", "attention", "no encoder attention"),
        (WHISPER | {"is_encoder_decoder": True}, "vllm", "attention", "no cross attention"),
        (LLAMA | {"model_type": "gemma3"}, "vllm", "attention", "image tokens"),
        (LLAMA | {"rswa_window": 128}, "vllm", "attention", "R-SWA"),
        (LLAMA | {"canvas_length": 256}, "vllm", "attention", "diffusion"),
        (LLAMA | {"model_type": "doge"}, "transformers", "attention", "its own attention code"),
        (LLAMA | {"head_dim": 20}, "direct", "attention", "not 20"),
        (LLAMA | {"vision_config": {}}, "transformers", "vision_config", "num_attention_heads"),
        (
            LLAMA | {"vision_config": TOWER | {"num_heads": 64}},
            "transformers",
            "vision_config",
            "18",
        ),
        (LLAMA | {"num_experts": 8, "hidden_act": "tanh"}, "direct", "experts", "'tanh'"),
    ],
)
def test_what_is_not_served_is_named(config, engine, part, reason, write):
    plan, _ = attention_of(config, engine, write)
    assert not plan.complete
    assert (plan.gaps[0].engine, plan.gaps[0].part) == (engine, part)
    assert reason in plan.gaps[0].reason


def test_an_engine_keeps_the_experts_that_are_not_served(write):
    quantized = {"num_experts": 8, "quantization_config": {"quant_method": "hqq"}}
    plan, found = attention_of(LLAMA | quantized, "vllm", write)
    assert plan.complete and found and [gap.part for gap in plan.gaps] == ["experts"]
    assert {it.template.name for it in plan.variants} == {"prefill_attention", "append_to_slots"}


def test_a_side_file_may_ask_for_an_fp8_cache(write):
    fields = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    write("hf_quant_config.json", json.dumps({"quantization": fields}))
    plan, _ = attention_of(LLAMA, "vllm", write)
    caches = {it.params["kv_dtype"] for it in plan.variants if "kv_dtype" in it.params}
    assert caches == {"bfloat16", "float8_e4m3fn"}


def test_the_command_fails_for_what_is_missing_unless_that_is_allowed(command, write):
    write("config.json", json.dumps(LLAMA | {"model_type": "bert"}))
    prebuild = ("prebuild", "--model", "config.json", "--engine", "vllm")
    reason = "the backend has no encoder attention"
    missing = {"model": "config.json", "engine": "vllm", "part": "attention", "reason": reason}
    assert command(*prebuild, "--json", expect=1)["missing"] == [missing]
    assert command(*prebuild, "--json", "--check", expect=1)["missing"] == [missing]
    assert reason in command(*prebuild, "--allow-missing")


def test_a_hub_name_and_no_torch(python, write, tmp_path):
    revision, repository = "0" * 40, "hub/models--org--tiny"
    write(f"{repository}/refs/main", revision)
    write(f"{repository}/snapshots/{revision}/config.json", json.dumps(LLAMA))
    script = """
import sys, pathlib
from jitcache.build.model import Serving, model_variants
print(len(model_variants(pathlib.Path(sys.argv[1]), Serving(engines=["vllm"]))))
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    offline = {"HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 1}
    assert python("-c", script, "org/tiny", **offline).stdout == "2\n"
    error = python("-c", script, "org/other", expect=1, **offline).stderr
    assert "no file or folder org/other, and the hub did not give it" in error


def test_the_defaults_of_families_are_transformers_own():
    from transformers import CONFIG_MAPPING

    for family in CONFIG_MAPPING:
        for name, value in families.defaults(family).items():
            assert value is None or getattr(CONFIG_MAPPING[family], name) == value, (family, name)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


@pytest.mark.parametrize(
    ("change", "served", "reason"),
    [
        ({"expert_swiglu_limit_list": [0, 0]}, None, None),
        ({"swiglu_limits_shared": [0, 16]}, None, None),
        ({"swiglu_limits": [0, 7]}, None, "swiglu_limits"),
        ({"quantization_config": {"quant_method": "hqq", "ignore": ["layers.0"]}}, None, "hqq"),
        ({"quantization_config": GPTQ | {"dynamic": {r".*\.0\.": {"bits": 8}}}}, GPTQ, "bits 8"),
        ({"quantization_config": GPTQ | {"dynamic": {r".*\.0\.": {"sym": False}}}}, GPTQ, "sym"),
    ],
)
def test_expert_layers_that_are_refused_leave_the_others_built(change, served, reason, write):
    def plan(fields):
        path = write("config.json", json.dumps(LLAMA | {"num_experts": 8} | fields))
        return plan_model(path, Serving(engines=["vllm"]))

    mixed, uniform = plan(change), plan({"quantization_config": served})
    assert [*map(str, mixed.variants)] == [*map(str, uniform.variants)]
    assert [reason in gap.reason for gap in mixed.gaps] == ([True] if reason else [])


@pytest.mark.parametrize(
    ("config", "serving", "archs", "complete"),
    [
        (LLAMA, Serving(max_q=1000), [], False),
        (LLAMA, Serving(kv_dtypes=["fp8_ds_mla"]), [], False),
        (LLAMA | LATENT, Serving(kv_dtypes=["int8"]), [], False),
        (LLAMA, Serving(kv_dtypes=["int8"]), [], True),
        (LLAMA, Serving(kv_dtypes=["AUTO"], engines=["transformers"]), [], True),
        (LLAMA | LATENT, Serving(page_sizes=[1]), [], True),
        (LLAMA, Serving(page_sizes=[1], engines=["vllm"]), [], True),
        (LLAMA, Serving(engines=["vllm"]), ["sm_80"], False),
        (LLAMA, Serving(engines=["vllm"]), ["sm_80", "sm_90a"], True),
        (LLAMA, Serving(), ["sm_80"], True),
    ],
)
def test_a_model_is_complete_only_as_it_is_deployed(config, serving, archs, complete, write):
    assert plan_model(write("config.json", json.dumps(config)), serving, archs).complete == complete


def test_a_model_with_no_attention_says_so(command, write):
    write("config.json", json.dumps(BF16 | {"model_type": "mamba"}))
    assert "no layer of the model" in command("prebuild", "--model", "config.json", expect=2)

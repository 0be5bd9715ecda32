"""A config's experts are read as they are stored, or else refused by the key's name."""

import json

import pytest

from jitcache import UsageError
from jitcache.ops.moe.checkpoints.config import ModelExperts, read_experts

QWEN = {"model_type": "qwen3_moe", "num_experts": 128, "num_hidden_layers": 4}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
INT4_WEIGHTS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
FP8_WEIGHTS = {"type": "float", "num_bits": 8, "strategy": "channel"}
FP4_WEIGHTS = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def compressed(weights, **others):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    groups |= {f"group_{i}": it for i, it in enumerate(others.pop("groups", ()), 1)}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | others


def mixed(**layers):
    listed = {f"model.layers.{n}.{name}": it for n in range(4) for name, it in layers.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}


@pytest.fixture
def formats(tmp_path):
    def read(quantization=None, engine="direct", **fields):
        config = QWEN | {"quantization_config": quantization} | fields
        return " ".join(it.format for it in read_experts(config, tmp_path, engine))

    return read


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (None, "plain"),
        (FP8, "channel_fp8"),
        (FP8 | {"weight_block_size": [128, 128], "fmt": "e4m3"}, "block_fp8"),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["*.mlp.router"]}, "mxfp4"),
        (AWQ | {"modules_to_not_convert": ["gate", "mlp.gate"]}, "int4_zero_points"),
        (GPTQ, "int4"),
        (GPTQ | {"sym": False}, "int4_zero_points"),
        (GPTQ | {"group_size": -1, "desc_act": True}, "int4"),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}, "+:.*shared_expert.*": {"bits": 8}}}, "int4"),
        (GPTQ | {"dynamic": {r"-:.*\.0\..*": {}}}, "int4 plain"),
        (NVFP4, "nvfp4"),
        (NVFP4 | {"quant_algo": "FP8"}, "channel_fp8"),
        (NVFP4 | {"quant_algo": None}, "plain"),
        (
            mixed(self_attn={"quant_algo": "MXFP8"}, **{"mlp.experts": {"quant_algo": "NVFP4"}}),
            "nvfp4",
        ),
        (compressed(INT4_WEIGHTS), "int4"),
        (compressed(INT4_WEIGHTS | {"symmetric": False, "actorder": "weight"}), "int4_zero_points"),
        (compressed(FP8_WEIGHTS), "channel_fp8"),
        (
            compressed(FP8_WEIGHTS | {"strategy": "block", "block_structure": [128, 128]}),
            "block_fp8",
        ),
        (compressed(FP4_WEIGHTS), "nvfp4"),
        (compressed(FP4_WEIGHTS | {"group_size": 32}), "mxfp4"),
        (
            compressed(
                FP8_WEIGHTS, groups=[{"targets": ["re:.*experts.*"], "weights": FP4_WEIGHTS}]
            ),
            "nvfp4",
        ),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": FP8_WEIGHTS}, "plain"),
    ],
)
def test_formats(quantization, expected, formats):
    assert formats(quantization) == expected


@pytest.mark.parametrize(
    ("ignored", "expected"),
    [
        (["lm_head", "re:.*mlp.gate$", "re:.*shared_experts.*", "mtp*", "re:.*self_attn"], "nvfp4"),
        (["model.layers.1.mlp.gate", "model.layers.2.mlp.shared_experts.up_proj"], "nvfp4"),
        (["model.vision_tower.layers.1.mlp", "model.layers.12"], "nvfp4"),
        (["model.layers.0*"], "nvfp4"),  # which is dense
        (["model.layers.4*"], "nvfp4 plain"),  # which predicts a further token
        (["model.layers.2"], "nvfp4 plain"),
        (["model.layers.2.block_sparse_moe.experts.7.w1"], "nvfp4 plain"),
        ([r"re:.*layers\.[12]\..*"], "nvfp4 plain"),
        (["re:.*experts.*"], "plain"),
        (["mlp.experts"], "plain"),
    ],
)
def test_layers_that_are_left_in_16_bits(ignored, expected, formats):
    layers = {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
    assert formats(NVFP4 | {"ignore": ignored}, **layers) == expected


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "nvfp4"),
        ("quantize_config.json", {"bits": 4, "group_size": 64}, "int4"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128}, "int4_zero_points"),
    ],
)
def test_side_files(name, fields, expected, formats, write):
    write(name, json.dumps(fields))
    assert formats() == expected and formats(FP8) == "channel_fp8"
    write(name, b"{\xff")
    with pytest.raises(UsageError, match=f"cannot read {name}"):
        formats()


def test_transformers_hands_over_fp8_or_16_bits(formats):
    assert formats(FP8, "transformers") == "channel_fp8"
    assert formats({"quant_method": "mxfp4"}, "transformers") == "plain"


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"bits": 4}, "has no quant_method"),
        ("fp8", "quantization_config must be a JSON object"),
        (FP8 | {"weight_block_size": [64, 64]}, r"weight_block_size \[64, 64\]: only \[128, 128\]"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"ignored_layers": "lm_head"}, "ignored_layers must be a list"),
        (FP8 | {"ignored_layers": ["re:("]}, "no regular expression"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        (AWQ | {"group_size": 16}, "group_size 16"),
        (GPTQ | {"bits": 8}, "bits 8"),
        (GPTQ | {"desc_act": True}, "desc_act True"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"dynamic": {"+:.*experts.*": {"bits": 3}}}, "bits 3"),
        (NVFP4 | {"quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
        (compressed(INT4_WEIGHTS | {"num_bits": 8}), "num_bits 8"),
        (compressed(INT4_WEIGHTS | {"actorder": "group"}), "actorder 'group'"),
        (compressed(FP8_WEIGHTS | {"strategy": "group"}), "strategy 'group'"),
        (compressed(FP8_WEIGHTS, sparsity_config={"format": "sparse-bitmask"}), "sparse-bitmask"),
        (compressed(FP4_WEIGHTS, transform_config={"config_groups": {}}), "transform_config"),
    ],
)
def test_formats_that_are_refused(quantization, message, formats):
    with pytest.raises(UsageError, match=message):
        formats(quantization)


@pytest.mark.parametrize(
    ("config", "count", "activation"),
    [
        ({"num_local_experts": 8, "hidden_act": "silu"}, 8, "silu"),
        ({"moe_num_experts": [64, 32]}, 64, "silu"),
        ({"num_experts": 8, "hidden_activation": "gelu_pytorch_tanh"}, 8, "gelu_tanh"),
        ({"n_routed_experts": 128, "mlp_hidden_act": "relu2", "hidden_act": "silu"}, 128, "relu2"),
        ({"model_type": "gpt_oss", "num_local_experts": 32, "hidden_act": "silu"}, 32, "gpt_oss"),
        ({"num_experts": 8, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}, 8, "gpt_oss"),
    ],
)
def test_activations(config, count, activation, tmp_path):
    assert read_experts(config, tmp_path) == [ModelExperts(count, "plain", activation)]


@pytest.mark.parametrize(
    "fields",
    [
        {"hidden_act": "gelu"},
        {"swiglu_limit": 10.0},
        {"swiglu_limit": 6.0, "model_type": "gpt_oss"},
        {"swiglu_limits": [0, 7]},
        {"mlp_gate_softcap": 4.0},
        {"expert_dtype": "fp4"},
        {"num_experts": "many"},
    ],
)
def test_other_fields_that_are_refused(fields, formats):
    with pytest.raises(UsageError, match=next(iter(fields))):
        formats(**fields)


def test_a_dense_model_has_none_whatever_its_format(formats):
    assert not formats({"quant_method": "bitsandbytes"}, num_experts=None, hidden_act="gelu")

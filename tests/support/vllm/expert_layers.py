"""One of vLLM's expert layers on its own, loaded from a random checkpoint in each format."""

import itertools
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.v1.worker.workspace import init_workspace_manager

from jitcache import ops
from jitcache.integrations.vllm import register

EXPERTS, HIDDEN, INNER = 8, 512, 256
TOP_K = 4  # vLLM's own router for gpt-oss needs a power of two
E4M3 = torch.float8_e4m3fn
_layer_numbers = itertools.count()  # vLLM wants each name once


def _words(*shape):
    return torch.randint(-(2**31), 2**31, (EXPERTS, *shape)).int()


def _bytes(*shape, low=0, high=256):
    return torch.randint(low, high, (EXPERTS, *shape), dtype=torch.uint8)


def _around(size, *shape, dtype=torch.float32):
    return (size * (0.5 + torch.rand(EXPERTS, *shape))).to(dtype)


def _e4m3(rows, k):
    return torch.randn(EXPERTS, rows, k).to(E4M3)


def _int4_scales(*shape):
    return _around(0.01, *shape, dtype=torch.bfloat16)


def _whole(size):
    """NVFP4's global scale, which the gate and the up projection share."""
    return size * torch.linspace(0.5, 1.5, EXPERTS)


def _compressed(packing, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": {"0": group}}


def _compressed_int4(rows, k):
    shapes = torch.tensor([rows, k]).expand(EXPERTS, 2)
    scales = _int4_scales(rows, k // 64)
    return {"weight_packed": _words(rows, k // 8), "weight_scale": scales, "weight_shape": shapes}


class Format(NamedTuple):
    kind: str  # the name of our type
    config: dict | None
    tensors: object  # of a projection's rows and K


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_FP8_ARGS = {"type": "float", "num_bits": 8}
_INT4_ARGS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}
_FP4_ARGS = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_INT4 = {"bits": 4, "group_size": 128}

FORMATS = {
    "bfloat16": Format(
        "Parameter", None, lambda f, k: {"weight": (torch.randn(EXPERTS, f, k) / 20).bfloat16()}
    ),
    "FP8 by block": Format(
        "BlockFp8",
        _FP8 | {"weight_block_size": [128, 128]},
        lambda f, k: {"weight": _e4m3(f, k), "weight_scale_inv": _around(0.05, f // 128, k // 128)},
    ),
    "FP8 by tensor": Format(
        "ChannelFp8", _FP8, lambda f, k: {"weight": _e4m3(f, k), "weight_scale": _around(0.05)}
    ),
    "compressed FP8": Format(
        "ChannelFp8",
        _compressed(
            "float-quantized",
            _FP8_ARGS | {"strategy": "channel"},
            _FP8_ARGS | {"strategy": "token", "dynamic": True},
        ),
        lambda f, k: {"weight": _e4m3(f, k), "weight_scale": _around(0.05, f, 1)},
    ),
    "compressed INT4": Format("Int4", _compressed("pack-quantized", _INT4_ARGS), _compressed_int4),
    "compressed INT4, zero points": Format(
        "Int4",
        _compressed("pack-quantized", _INT4_ARGS | {"symmetric": False}),
        lambda f, k: _compressed_int4(f, k) | {"weight_zero_point": _words(f // 8, k // 64)},
    ),
    "compressed NVFP4": Format(
        "Nvfp4",
        _compressed("nvfp4-pack-quantized", _FP4_ARGS),
        lambda f, k: {
            "weight_packed": _bytes(f, k // 2),
            "weight_scale": _around(100, f, k // 16, dtype=E4M3),
            "weight_global_scale": _whole(6000),
        },
    ),
    "compressed MXFP4": Format(
        "Mxfp4",
        _compressed("mxfp4-pack-quantized", _FP4_ARGS | {"strategy": "group", "group_size": 32}),
        lambda f, k: {
            "weight_packed": _bytes(f, k // 2),
            "weight_scale": _bytes(f, k // 32, low=120, high=123),
        },
    ),
    "ModelOpt's NVFP4": Format(
        "Nvfp4",
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
        lambda f, k: {
            "weight": _bytes(f, k // 2),
            "weight_scale": _around(100, f, k // 16, dtype=E4M3),
            "weight_scale_2": _whole(1 / 6000),
            "input_scale": _whole(1),
        },
    ),
    "AWQ": Format(
        "Int4",
        _INT4 | {"quant_method": "awq", "zero_point": True},
        lambda f, k: {
            "qweight": _words(k, f // 8),
            "qzeros": _words(k // 128, f // 8),
            "scales": _int4_scales(k // 128, f),
        },
    ),
    "GPTQ": Format(
        "Int4",
        _INT4 | {"quant_method": "gptq", "sym": True, "desc_act": False},
        lambda f, k: {
            "qweight": _words(k // 8, f),
            "qzeros": _words(k // 128, f // 8).fill_(0x77777777),
            "scales": _int4_scales(k // 128, f),
        },
    ),
    "gpt-oss's MXFP4": Format(
        "Mxfp4",
        {"quant_method": "mxfp4"},
        lambda f, k: {"blocks": _bytes(f, k // 2), "scales": _bytes(f, k // 32, low=121, high=125)},
    ),
}
_VLLM_NAMES = {
    "modelopt": "modelopt_fp4",
    "mxfp4": "gpt_oss_mxfp4",
    "awq": "auto_awq",
    "gptq": "auto_gptq",
}


class Checkpoint:
    """`layer` is the same weights and options as the reference takes them."""

    def __init__(self, name, seed=0):
        torch.manual_seed(seed)
        _, self.config, tensors = FORMATS[name]
        self.method = self.config and self.config["quant_method"]
        self.is_gpt_oss = self.method == "mxfp4"  # whose gate and up rows alternate in one tensor
        ups = {"w1": 2 * INNER} if self.is_gpt_oss else {"w1": INNER, "w3": INNER}
        self.parts = {shard: tensors(rows, HIDDEN) for shard, rows in ups.items()}
        self.parts["w2"] = tensors(HIDDEN, INNER)
        *up, down = self.parts.values()
        self.layer = {"w_up": self._converted(*up), "w_down": self._converted(down)}
        if self.is_gpt_oss:
            self.layer["activation"] = "gpt_oss"
            self.layer["up_bias"] = torch.randn(EXPERTS, 2 * INNER).bfloat16()
            self.layer["down_bias"] = torch.randn(EXPERTS, HIDDEN).bfloat16()

    def _converted(self, *parts):
        if self.method:
            return ops.convert_weights(self.method, *parts)
        return torch.cat([it["weight"] for it in parts], 1)

    def make_layer(self, device, **options):
        """Return vLLM's runner, with the checkpoint loaded and not yet processed."""
        kind = self.method and get_quantization_config(_VLLM_NAMES.get(self.method, self.method))
        own = {"activation": "swigluoai", "has_bias": True} if self.is_gpt_oss else {}
        factory = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
        with torch.device(device):
            runner = factory(
                *(EXPERTS, TOP_K, HIDDEN, INNER),
                params_dtype=torch.bfloat16,
                quant_config=kind and kind.from_config(self.config),
                prefix=f"model.layers.{next(_layer_numbers)}.mlp.experts",
                **own | options,
            )
        record_metadata_for_reloading(runner)
        self.load(runner)
        return runner

    def load(self, runner):
        (self._load_gpt_oss if self.is_gpt_oss else self._load)(runner.routed_experts)

    def _load(self, layer):
        for shard, tensors in self.parts.items():
            for own, stacked in tensors.items():
                name = f"{'w2' if shard == 'w2' else 'w13'}_{own}"
                for expert, tensor in enumerate(stacked):
                    parameter = getattr(layer, name)
                    parameter.weight_loader(parameter, tensor, name, shard, expert)

    def _load_gpt_oss(self, layer):
        for prefix, shard, bias in (("w13", "w1", "up_bias"), ("w2", "w2", "down_bias")):
            own = {"weight": self.parts[shard]["blocks"], "bias": self.layer[bias]}
            for name, tensor in (own | {"weight_scale": self.parts[shard]["scales"]}).items():
                layer.weight_loader(getattr(layer, f"{prefix}_{name}"), tensor, name, None, None)


def process(runner):
    runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)
    return runner


@contextmanager
def one_worker(device, folder):
    """What a layer expects of the engine around it. Its one rank meets itself through a file."""
    config = VllmConfig()
    with set_current_vllm_config(config), ExitStack() as stack:
        stack.callback(op_registry_oot.pop, "MoERunner", None)
        stack.callback(destroy_distributed_environment)
        stack.callback(destroy_model_parallel)
        register()
        init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
        initialize_model_parallel(1, 1)
        init_workspace_manager(torch.device(device))
        with set_forward_context(None, config):
            yield config

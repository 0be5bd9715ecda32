"""Reads a model's experts from its Hugging Face config."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ....errors import UsageError
from ...host.checks import integer
from ...host.model import Engine, ModelExperts
from .quantization import formats_of, read_quantization

__all__ = ["ModelExperts", "RefusedLayers", "read_experts"]

_COUNT = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ACTIVATION = ("mlp_hidden_act", "hidden_activation", "hidden_act")
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
    "relu2": "relu2",
}
# What a family has where its config names no activation. For the others it is SiLU.
_FAMILY_ACTIVATION = {
    "nemotron_h": "relu2",
    "gemma4_text": "gelu_pytorch_tanh",
    "diffusion_gemma_text": "gelu_pytorch_tanh",
}
_ENOUGH_LAYERS = 128  # for a config that does not count them
_GPT_OSS = {"swiglu_limit": 7, "swiglu_alpha": 1.702}
_ALTERS_THE_ACTIVATION = re.compile(r"(expert_)?swiglu_(?!.*shared).*|mlp_\w+_softcap")


class RefusedLayers(UsageError):
    """An engine decides layer by layer, so it still runs the kinds in `served` on `moe`."""

    def __init__(self, message: str, served: Sequence[ModelExperts] = ()) -> None:
        super().__init__(message)
        self.served = served


def read_experts(
    config: Mapping[str, Any], folder: Path, engine: Engine = "direct"
) -> list[ModelExperts]:
    """Return a model's kinds of expert layer: none if it is dense, several if formats are mixed.

    Biases, the gate's order and the routing rule choose no variant, and so are not among them.

    Args:
        config: The language model's fields, with the whole model's `quantization_config`.
        folder: Where the checkpoint's side files are, such as hf_quant_config.json.
        engine: transformers hands over FP8 weights as they are, and any others in 16 bits.

    Raises:
        UsageError: Names the key whose value no operator serves. Where that may hold for some
            layers only, it is a `RefusedLayers`.
    """
    count = _integer(config, *_COUNT)
    if count <= 1 or config.get("enable_moe_block") is False:
        return []
    activation, refusals = _activation(config)
    quantization = read_quantization(config, folder)
    if engine == "transformers" and quantization.get("quant_method") != "fp8":
        quantization = {}
    if (stored := config.get("expert_dtype")) not in (None, "fp8"):
        raise UsageError(f"no operator serves experts with expert_dtype {stored!r}")
    first = _integer(config, "first_k_dense_replace")
    layers = _integer(config, "num_hidden_layers") or _ENOUGH_LAYERS
    layers += _integer(config, "num_nextn_predict_layers")
    formats, of_formats = formats_of(quantization, range(first, max(layers, first + 1)))
    refusals += sorted(of_formats)
    is_vllm_gptq = engine == "vllm" and quantization.get("quant_method") == "gptq"
    if is_vllm_gptq and "int4_zero_points" in formats:
        formats.remove("int4_zero_points")
        refusals.append("the plugin serves GPTQ only with sym")
    served = [ModelExperts(count, it, activation) for it in sorted(formats)]
    if refusals:
        raise RefusedLayers("; ".join(refusals), served)
    return served


def _integer(config: Mapping[str, Any], *names: str) -> int:
    """Return the first that is given, or 0. Of a list, one for each layer or modality, the most."""
    for name in names:
        if (value := config.get(name)) is not None:
            values = value if isinstance(value, list) and value else [value]
            return max(integer(name, it, 0, 2**14) for it in values)
    return 0


def _activation(config: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Return its name, and the reasons for which some layers' own activation is refused."""
    family = str(config.get("model_type"))
    changes = {
        key: it for key, it in config.items() if it and _ALTERS_THE_ACTIVATION.fullmatch(key)
    }
    is_gpt_oss = family == "gpt_oss" or "swiglu_alpha" in changes
    refusals = []
    for key, value in changes.items():
        if isinstance(value, list):  # for each layer, with 0 where it changes nothing
            if any(value):
                refusals.append(f"no operator serves the experts for which {key} is not 0")
        elif not is_gpt_oss or value != _GPT_OSS.get(key):
            raise UsageError(f"no operator serves experts with {key} {value!r}")
    if is_gpt_oss:
        return "gpt_oss", refusals
    key = next((it for it in _ACTIVATION if config.get(it) is not None), "")
    name = str(config[key]) if key else _FAMILY_ACTIVATION.get(family, "silu")
    if name not in _ACTIVATIONS:
        raise UsageError(f"no operator serves experts with {key} {name!r}")
    return _ACTIVATIONS[name], refusals

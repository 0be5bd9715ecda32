"""Converts the parameters that vLLM has loaded a layer's experts into."""

from collections.abc import Callable
from typing import Any

import torch

from ...errors import UsageError
from ...ops import convert_weights

_PROJECTIONS = ("w13", "w2")  # the gate's rows and then the up projection's; the down projection

# vLLM's methods whose parameters are a checkpoint's tensors, stacked and under the same names.
_QUANT_METHODS = {
    "UnquantizedFusedMoEMethod": None,
    "Fp8MoEMethod": "fp8",
    "GptOssMxfp4MoEMethod": "mxfp4",
    "ModelOptFp8MoEMethod": "modelopt",
    "ModelOptNvFp4FusedMoE": "modelopt",
    "AutoAWQMoEMethod": "awq",
    "AutoGPTQMoEMethod": "gptq",
    "CompressedTensorsW8A8Fp8MoEMethod": "compressed-tensors",
    "CompressedTensorsW4A4Nvfp4MoEMethod": "compressed-tensors",
    "CompressedTensorsW4A4Mxfp4MoEMethod": "compressed-tensors",
    "CompressedTensorsWNA16MoEMethod": "compressed-tensors",
    "CompressedTensorsWNA16MarlinMoEMethod": "compressed-tensors",
}
_RENAMED = {"mxfp4": {"weight": "blocks", "weight_scale": "scales"}}
# vLLM makes these whether or not the checkpoint fills them. Its config says what they would.
_UNRELIABLE = ("weight_shape", "g_idx", "weight_g_idx", "g_idx_sort_indices")
_SYMMETRIC_GPTQ_ZEROS = 0x77777777


class ExpertWeights:
    """Making it leaves the layer as it is, so that vLLM's own kernels can still have it."""

    def __init__(self, method: Any, layer: Any) -> None:
        name = type(method).__name__
        if name not in _QUANT_METHODS:
            raise UsageError(f"no operator serves the weights of {name}")
        self._quant_method = _QUANT_METHODS[name]
        _check_format(method, self._quant_method)
        self.converted = tuple(self._convert(layer, it) for it in _PROJECTIONS)
        self.device = next(layer.parameters()).device

    def move_into(self, layer: Any) -> Callable[[Any], list[Any]]:
        """Make them the layer's parameters, which vLLM may move or reload. Return their reader."""
        if self._quant_method is None:
            return lambda layer: [layer.w13_weight, layer.w2_weight]
        for prefix, weights in zip(_PROJECTIONS, self.converted, strict=True):
            for name in _parameters(layer, prefix):
                delattr(layer, f"{prefix}_{name}")
            for name, tensor in weights._asdict().items():
                parameter = None if tensor is None else torch.nn.Parameter(tensor, False)
                layer.register_parameter(f"{prefix}_{name}", parameter)
        kind = type(self.converted[0])
        names = [[f"{prefix}_{field}" for field in kind._fields] for prefix in _PROJECTIONS]
        return lambda layer: [kind(*[getattr(layer, it) for it in own]) for own in names]

    def _convert(self, layer: Any, prefix: str) -> Any:
        parameters = _parameters(layer, prefix)
        if self._quant_method is None:
            if parameters.keys() != {"weight"}:
                raise UsageError(f"16-bit weights have no use for {', '.join(parameters)}")
            return parameters["weight"]
        renamed = _RENAMED.get(self._quant_method, {})
        tensors = {
            renamed.get(name, name): _as_in_the_checkpoint(it, self._quant_method)
            for name, it in parameters.items()
            if name not in _UNRELIABLE
        }
        if self._quant_method == "gptq":  # vLLM 0.26 rounds them to floats
            zeros = tensors["qzeros"]
            tensors["qzeros"] = torch.full_like(zeros, _SYMMETRIC_GPTQ_ZEROS, dtype=torch.int32)
        for name in tensors.keys() & {"weight_scale_2", "weight_global_scale"}:
            # vLLM's kernels read only the gate's, so its loaders need not fill the other.
            if tensors[name].dim() == 2 and (tensors[name] != tensors[name][:, :1]).any():
                raise UsageError(f"the gate and the up projection differ in {name}")
        return convert_weights(self._quant_method, tensors)


def _parameters(layer: Any, prefix: str) -> dict[str, Any]:
    """Return a projection's parameters but for its bias, without the prefix."""
    named = (it for it in layer.named_parameters(recurse=False) if it[0].startswith(f"{prefix}_"))
    return {name.partition("_")[2]: it for name, it in named if name != f"{prefix}_bias"}


def _as_in_the_checkpoint(parameter: Any, quant_method: str) -> torch.Tensor:
    """vLLM 0.26 transposes the INT4 of compressed-tensors while it loads."""
    tensor: torch.Tensor = parameter.data
    transposed = quant_method == "compressed-tensors" and getattr(parameter, "is_transposed", False)
    return tensor.mT if transposed else tensor


def _check_format(method: Any, quant_method: str | None) -> None:
    """Refuse what the tensors alone do not show."""
    sizes = method.moe
    padded = (sizes.hidden_dim, sizes.intermediate_size_per_partition)
    unpadded = (sizes.hidden_dim_unpadded, sizes.intermediate_size_per_partition_unpadded)
    if padded != unpadded and quant_method != "mxfp4":  # whose padding is zeros
        raise UsageError(f"vLLM has padded the experts' sizes from {unpadded} to {padded}")
    if quant_method == "gptq":
        config = method.quant_config
        if config.weight_bits != 4 or not config.is_sym or getattr(config, "desc_act", False):
            raise UsageError("the plugin serves GPTQ with 4 bits, sym and no desc_act")
    elif "WNA16" in type(method).__name__:
        weights = method.weight_quant
        if weights.num_bits != 4 or weights.actorder in ("group", "dynamic"):
            raise UsageError("the plugin serves integer weights of 4 bits, with no actorder groups")

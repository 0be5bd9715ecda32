"""Runs vLLM's mixture-of-experts layers on `moe`. See docs/experts.md.

vLLM's "method" for a layer's format still makes its parameters and loads the checkpoint into them,
and vLLM's router still chooses the experts. Ours takes over where that method would repack the
weights for its own kernels, and hands back to it if the operator refuses the layer.
"""

from functools import cache
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ... import ops
from ...errors import UsageError
from ..experts import report_fallback, try_layer
from .expert_weights import ExpertWeights

_ACTIVATIONS = {
    "silu": {"activation": "silu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "relu2_no_mul": {"activation": "relu2"},
    "swigluoai": {"activation": "gpt_oss"},
    "swigluoai_uninterleave": {"activation": "gpt_oss", "gate": "first"},
}
_GPT_OSS = {"swiglu_limit": 7, "swiglu_alpha": 1.702, "swiglu_beta": 1}


class JitcacheMoERunner(MoERunner):
    """vLLM makes one of these in place of each of its own runners."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        method = self.routed_experts.quant_method
        method.__class__ = _with_our_kernels(method.__class__)


@cache
def _with_our_kernels(method: type) -> type:
    """It keeps the name, by which vLLM's loaders know the checkpoint's layout."""
    return type(method.__name__, (OurKernels, method), {"vllm_class": method})


class OurKernels(FusedMoEMethodBase):
    """Goes before one of vLLM's methods, in a subclass of both."""

    vllm_class: type

    is_monolithic = False  # so vLLM routes, and calls `apply`
    supports_pre_processed_weights = False

    def process_weights_after_loading(self, layer: Any) -> None:
        try:
            _check_deployment(self.moe)
            self._options = _activation(layer)
            self._options["weight_on_input"] = layer.apply_router_weight_on_input
            weights = ExpertWeights(self, layer)
            x = torch.zeros(1, self.moe.hidden_dim, dtype=self.moe.in_dtype, device=weights.device)
            try_layer(x, weights.converted, self.moe.experts_per_token, **self._keywords(layer))
        except UsageError as error:
            report_fallback(str(error))
            self.__class__ = self.vllm_class
            self.process_weights_after_loading(layer)
        else:
            self._weights_of = weights.move_into(layer)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,  # the runner runs those itself
        shared_experts_input: Any = None,
    ) -> Any:
        up, down = self._weights_of(layer)
        weights, experts = topk_weights.contiguous(), topk_ids.contiguous()
        return ops.moe(x, up, down, weights, experts, **self._keywords(layer))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        """With one, vLLM 0.26 would put its own kernels back."""

    def _keywords(self, layer: Any) -> dict[str, Any]:
        return self._options | {
            "up_bias": getattr(layer, "w13_bias", None),
            "down_bias": getattr(layer, "w2_bias", None),
            "expert_map": layer.expert_map,
        }


def _check_deployment(config: Any) -> None:
    """Each of these needs vLLM's own kernels, or the exchange of tokens that is built into them."""
    parallel = config.moe_parallel_config
    used = {
        "LoRA": config.is_lora_enabled,
        "data parallelism": parallel.dp_size > 1,
        "sequence or context parallelism": parallel.is_sequence_parallel or parallel.pcp_size > 1,
        "expert load balancing": parallel.enable_eplb,
        "batch invariance": envs.VLLM_BATCH_INVARIANT,
    }
    for name, is_used in used.items():
        if is_used:
            raise UsageError(f"the plugin's experts do not serve {name}")


def _activation(layer: Any) -> dict[str, Any]:
    name = layer.activation.value
    if name not in _ACTIVATIONS:
        raise UsageError(f"no operator has the activation {name}")
    for key, usual in _GPT_OSS.items():
        # vLLM has gpt-oss's numbers as the defaults of its own activation, and of no other.
        allowed = {"swigluoai": (None, usual), "swigluoai_uninterleave": (usual,)}.get(
            name, (None,)
        )
        if (value := getattr(layer, key)) not in allowed:
            raise UsageError(f"no operator has the activation {name} with {key} {value}")
    return dict(_ACTIVATIONS[name])

"""Lets vLLM make its expert layers on the CPU platform as it would on a Hopper GPU."""

from importlib import import_module
from importlib.util import find_spec

from support import moe_reference

_LAYERS = "vllm.model_executor.layers"
_COMPRESSED = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_METHODS = [
    "fused_moe.unquantized_fused_moe_method",
    *(f"quantization.{it}" for it in ("fp8", "mxfp4", "modelopt", "auto_awq", "auto_gptq")),
    *(f"{_COMPRESSED}{it}" for it in ("", "_w8a8_fp8", "_w4a4_nvfp4", "_w4a4_mxfp4")),
    *(f"{_COMPRESSED}{it}" for it in ("_wna16", "_wna16_marlin")),
]
# Each function that chooses among vLLM's own kernels; its module and enum; and Hopper's choice.
_CHOICES = {
    "select_unquantized_moe_backend": ("unquantized", "UnquantizedMoeBackend", "TRITON"),
    "select_fp8_moe_backend": ("fp8", "Fp8MoeBackend", "TRITON"),
    "select_mxfp4_moe_backend": ("mxfp4", "Mxfp4MoeBackend", "MARLIN"),
    "select_nvfp4_moe_backend": ("nvfp4", "NvFp4MoeBackend", "MARLIN"),
    "select_wna16_moe_backend": ("int_wna16", "WNA16MoEBackend", "MARLIN"),
}


def pose_as_a_gpu(patch):
    """None of those kernels is here. Nor is that of the router, for which the reference stands."""
    fakes = {"marlin_make_workspace_new": None}
    for function, (module, enum, member) in _CHOICES.items():
        backends = getattr(import_module(f"{_LAYERS}.fused_moe.oracle.{module}"), enum)
        fakes[function] = backends[member], None
    for name in (f"{_LAYERS}.{it}" for it in _METHODS):
        for function, result in fakes.items() if find_spec(name) else ():
            if hasattr(module := import_module(name), function):
                patch.setattr(module, function, lambda *_, result=result, **__: result)
    patch.setattr(f"{_LAYERS}.fused_moe.router.base_router.BaseRouter._select_experts", _select)


def _select(router, hidden_states, router_logits, *_, **__):
    weights, experts = moe_reference.route(
        router_logits, router.top_k, renormalize=router.renormalize
    )
    return weights.float(), experts

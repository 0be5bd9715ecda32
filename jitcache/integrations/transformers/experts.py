"""The experts implementation "jitcache". The model's own router has chosen the experts."""

from typing import Any, NamedTuple

import torch

from ... import ops
from ...errors import UsageError
from ...ops import BlockFp8, ChannelFp8
from ...ops.moe.formats.block_fp8 import BLOCK
from ..experts import report_fallback, try_layer
from .activations import find_activation
from .no_backward import without_backward

_FALLBACK = "grouped_mm"


class _Verdict(NamedTuple):
    conditions: tuple[Any, ...]
    activation: dict[str, str]  # `moe`'s keywords; none for a layer that is left to transformers


def register_experts(name: str) -> None:
    """FP8 checkpoints have a module and a table of implementations of their own."""
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    for table in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
        table.register(name, _forward_or(table[_FALLBACK]))


def _forward_or(fallback: Any) -> Any:
    judge = torch.compiler.disable(_judge)  # no decorator: it imports Dynamo

    def forward(
        module: Any,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
    ) -> Any:
        call = module, hidden_states.dtype, top_k_index.shape[-1]
        if not hasattr(module, "_jitcache") or module._jitcache.conditions != _conditions(*call):
            judge(*call)
        if not (activation := module._jitcache.activation):
            return fallback(module, hidden_states, top_k_index, top_k_weights)
        return _run(module, hidden_states, top_k_index, top_k_weights, activation)

    return forward


def _run(
    module: Any,
    hidden_states: torch.Tensor,
    experts: torch.Tensor,
    weights: torch.Tensor,
    activation: dict[str, Any],
) -> torch.Tensor:
    x = hidden_states.detach().to(_compute_dtype(module, hidden_states.dtype)).contiguous()
    factors = weights.detach() if weights.dtype == x.dtype else weights.detach().float()
    up, down = _weights(module)
    options = {**_biases(module), **activation}
    out = ops.moe(x, up, down, factors.contiguous(), experts.contiguous(), **options)
    if torch.is_grad_enabled():
        out = without_backward(out, hidden_states, weights, *module.parameters())
    return out.to(hidden_states.dtype)


def _conditions(module: Any, dtype: torch.dtype, top_k: int) -> tuple[Any, ...]:
    down = module.down_proj
    return dtype, top_k, down.dtype, down.device, down.stride()


def _judge(module: Any, dtype: torch.dtype, top_k: int) -> None:
    """Leave a verdict with the module, which holds until its weights are moved or cast."""
    try:
        activation = _check(module, _compute_dtype(module, dtype), top_k)
    except UsageError as error:
        report_fallback(str(error))
        activation = {}
    module._jitcache = _Verdict(_conditions(module, dtype, top_k), activation)


def _check(module: Any, dtype: torch.dtype, top_k: int) -> dict[str, str]:
    if getattr(module, "has_post_expert_norm", False):
        raise UsageError("no operator has a norm after each expert")
    if (block := getattr(module, "block_size", None)) and list(block) != [BLOCK, BLOCK]:
        raise UsageError(f"no operator serves FP8 in blocks of {list(block)}")
    activation = find_activation(module)
    if module.is_transposed:
        for name in _projections(module):
            _store_transposed(getattr(module, name))
    down = module.down_proj
    x = torch.zeros(
        1, down.shape[2 if module.is_transposed else 1], dtype=dtype, device=down.device
    )
    try_layer(x, _weights(module), top_k, **_biases(module), **activation)
    return activation


def _store_transposed(weight: torch.Tensor) -> None:
    """Make K contiguous in `[experts, K, F]`. The shape and the values stay as they are."""
    with torch.inference_mode(weight.is_inference()):
        weight.data = weight.data.mT.contiguous().mT


def _projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _compute_dtype(module: Any, given: torch.dtype) -> torch.dtype:
    """Under autocast a norm hands float32 to 16-bit weights."""
    stored: torch.dtype = module.down_proj.dtype
    return given if stored.itemsize == 1 else stored


def _weights(module: Any) -> tuple[Any, Any]:
    up, down = _projections(module)
    return _weight(module, up), _weight(module, down)


def _weight(module: Any, name: str) -> Any:
    values = getattr(module, name).detach()
    if values.dtype.itemsize > 1:
        return values.mT if module.is_transposed else values
    scales = getattr(module, f"{name}_scale_inv").detach().float()
    if module.block_size:
        return BlockFp8(values, scales)
    parts = scales.flatten(1)  # one, or one each for the gate and the up projection
    return ChannelFp8(values, parts.repeat_interleave(values.shape[1] // parts.shape[1], 1))


def _biases(module: Any) -> dict[str, Any]:
    if not module.has_bias:
        return {}
    up, down = (getattr(module, f"{name}_bias").detach() for name in _projections(module))
    return {"up_bias": up, "down_bias": down}

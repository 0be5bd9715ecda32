"""One expert layer with random weights, as we and as vLLM's kernels compute it from the logits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from jitcache import ops

Forward = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_INT4_GROUP = 128


class Model(NamedTuple):
    experts: int
    hidden: int
    inner: int
    top_k: int
    format: str  # "bf16", "fp8", "int4", or "mxfp4", which comes with gpt-oss's biases and gate


class Layer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.up = self._weights(2 * model.inner, model.hidden)
        self.down = self._weights(model.hidden, model.inner)
        self.options: dict[str, Any] = {}
        if model.format == "mxfp4":
            self.options = {
                "activation": "gpt_oss",
                "up_bias": normal(model.experts, 2 * model.inner),
                "down_bias": normal(model.experts, model.hidden),
            }

    def _weights(self, rows: int, k: int) -> Any:
        experts, format = self.model.experts, self.model.format
        if format in ("bf16", "fp8"):
            w = normal(experts, rows, k).div_(k**0.5)
            return ops.quantize_fp8(w) if format == "fp8" else w
        integers = partial(torch.randint, dtype=torch.uint8, device="cuda")
        codes = integers(256, (experts, rows, k // 2))
        if format == "mxfp4":
            return ops.Mxfp4.from_checkpoint(codes, integers(118, 121, (experts, rows, k // 32)))
        scales = normal(experts, rows, k // _INT4_GROUP).uniform_(0.1, 0.3) / k**0.5
        return ops.Int4.from_checkpoint(codes.view(torch.int32), scales)

    def ours(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        weights, experts = ops.route(logits, self.model.top_k)
        return ops.moe(x, self.up, self.down, weights, experts, **self.options)

    def peer(self) -> tuple[Forward, int]:
        """Return vLLM's layer for this format, and the width that it needs x padded to."""
        from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

        is_4_bit = self.model.format in ("int4", "mxfp4")
        experts, width = self._marlin() if is_4_bit else (self._triton(), self.model.hidden)

        def forward(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            weights, chosen, _ = fused_topk(x, logits, self.model.top_k, renormalize=True)
            return experts(x, topk_weights=weights, topk_ids=chosen)[:, : self.model.hidden]

        return forward, width

    def _triton(self) -> Callable[..., torch.Tensor]:
        from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

        if self.model.format == "bf16":
            return partial(fused_experts, w1=self.up, w2=self.down)
        config = fp8_w8a8_moe_quant_config(self.up.scales, self.down.scales, block_shape=[128, 128])
        return partial(fused_experts, w1=self.up.values, w2=self.down.values, quant_config=config)

    def _marlin(self) -> tuple[Callable[..., torch.Tensor], int]:
        """The sizes are rounded up as vLLM rounds gpt-oss's."""
        from vllm.model_executor.layers.fused_moe.activation import MoEActivation
        from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
        from vllm.model_executor.layers.quantization.utils import marlin_utils
        from vllm.scalar_type import scalar_types

        hidden, inner = -(-self.model.hidden // 256) * 256, -(-self.model.inner // 128) * 128
        w1, w1_scale, bias1 = _for_marlin(self.up, self.options.get("up_bias"), 2 * inner, hidden)
        w2, w2_scale, bias2 = _for_marlin(self.down, self.options.get("down_bias"), hidden, inner)
        is_gpt_oss = self.model.format == "mxfp4"
        layer = partial(
            fused_marlin_moe, w1=w1, w2=w2, bias1=bias1, bias2=bias2, w1_scale=w1_scale,
            w2_scale=w2_scale, workspace=marlin_utils.marlin_make_workspace_new(w1.device, 4),
            quant_type_id=(scalar_types.float4_e2m1f if is_gpt_oss else scalar_types.uint4b8).id,
            activation=MoEActivation.SWIGLUOAI if is_gpt_oss else MoEActivation.SILU,
        )  # fmt: skip
        return layer, hidden


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _for_marlin(w: Any, bias: torch.Tensor | None, rows: int, k: int) -> tuple[Any, Any, Any]:
    """Return the values, scales and bias, padded by zeros and repacked by vLLM's own functions."""
    from vllm._custom_ops import gptq_marlin_moe_repack
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4

    def padded_columns(tensor: torch.Tensor, columns: int, value: int = 0) -> torch.Tensor:
        spare = (0, columns - tensor.shape[2], 0, rows - tensor.shape[1])
        return pad(tensor, spare, value=value).mT.contiguous()

    words = padded_columns(w.values.view(torch.int32), k // 8)
    values = gptq_marlin_moe_repack(words, words.new_empty(len(words), 0), k, rows, 4)
    if isinstance(w, ops.Int4):
        scales = padded_columns(w.scales, k // _INT4_GROUP)
        return values, marlin_utils.marlin_moe_permute_scales(scales, k, rows, _INT4_GROUP), None
    scales = padded_columns(w.scales, k // 32, value=120).view(torch.float8_e8m0fnu).bfloat16()
    scales = marlin_utils.marlin_moe_permute_scales(scales, k, rows, 32)
    scales = marlin_utils_fp4.mxfp4_marlin_process_scales(scales.flatten(0, 1)).view(scales.shape)
    assert bias is not None
    return values, scales, marlin_utils.marlin_permute_bias(pad(bias, (0, rows - bias.shape[1])))

"""One layer's attention: `append_kv`, and then `paged_attention`."""

from functools import cached_property
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl

from ...ops import append_kv, paged_attention
from .metadata import Step
from .refusals import check_layer, refuse

FP8_CACHES = ("fp8", "fp8_e4m3")
_E4M3 = torch.float8_e4m3fn


class JitcacheAttention(AttentionImpl):
    """Both kernels use dependent launch (PDL), which is their default.

    That is safe, since each waits for the kernel before it to end before it reads any tensor.
    """

    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **extras: Any,
    ) -> None:
        check_layer(attn_type, extras)
        # vLLM reads these. Its transformers backend also sets the scale, after this has run.
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.sinks = None if sinks is None else _in_float32(sinks)

        self._slopes, self._window, self._softcap = alibi_slopes, sliding_window, logits_soft_cap
        self._is_fp8 = kv_cache_dtype in FP8_CACHES
        self._owns_cache = kv_sharing_target_layer_name is None

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The inputs are [tokens, heads, D], and may end in rows that only pad a CUDA graph."""
        if output_scale is not None or output_block_scale is not None:
            refuse("a quantised output")
        step = attn_metadata
        if step is None:  # vLLM is measuring memory or capturing the layers in between
            return output.zero_()

        if self._owns_cache and key is not None and value is not None:
            slots = get_forward_context().slot_mapping.get(layer.layer_name)
            if slots is not None:
                self.do_kv_cache_update(layer, key, value, kv_cache, slots)

        options = self._options if step.causal else self._bidirectional_options
        if self._is_fp8:
            if query.dtype is _E4M3:
                refuse("a model that quantises its own queries")
            kv_cache = kv_cache.view(_E4M3)  # vLLM allocates it as uint8
            options = {**options, "k_scale": layer._k_scale, "v_scale": layer._v_scale}
        paged_attention(
            query,
            kv_cache,
            step.cu_seqlens,
            step.seq_lens,
            step.page_table,
            out=output,
            scale=self.scale,
            **options,
        )
        return output

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        """Some draft models call this themselves. A padding row has the slot -1, or none."""
        tokens = slot_mapping.shape[0]
        if tokens != key.shape[0]:
            key, value = key[:tokens], value[:tokens]
        if self._is_fp8:
            pages = kv_cache.view(_E4M3)
            append_kv(
                key, value, pages, slot_mapping, k_scale=layer._k_scale, v_scale=layer._v_scale
            )
        else:
            append_kv(key, value, kv_cache, slot_mapping)

    @cached_property
    def _options(self) -> dict[str, Any]:
        """Only those in use, since each costs a call some time.

        The slopes reach the GPU here, in the warm-up. Beside the weights they would be in memory
        that vLLM's sleep mode discards, and that no reload restores.
        """
        options = {"window": self._window, "softcap": self._softcap or None, "sinks": self.sinks}
        if self._slopes is not None:
            device = current_platform.device_type
            options["alibi"] = torch.as_tensor(self._slopes, dtype=torch.float32, device=device)
        return {name: value for name, value in options.items() if value is not None}

    @cached_property
    def _bidirectional_options(self) -> dict[str, Any]:
        if self._slopes is not None:
            refuse("ALiBi without the causal rule")
        reach = -1 if self._window is None else self._window - 1
        return self._options | {"causal": False, "window": (reach, reach)}


def _in_float32(sinks: torch.Tensor) -> torch.Tensor:
    """Widen the model's own parameter before it is loaded: a copy would miss later reloads."""
    if sinks.dtype != torch.float32:
        if not isinstance(sinks, torch.nn.Parameter):
            refuse(f"{sinks.dtype} sinks that are not a parameter of the model")
        sinks.data = sinks.data.float()
    return sinks

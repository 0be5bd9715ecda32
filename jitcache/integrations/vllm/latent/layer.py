"""One dense latent layer: `append_latent`, `latent_attention`, and prefill for its prompts."""

from functools import cached_property
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import MLAAttentionImpl

from ....ops import append_latent, latent_attention
from ..layer import FP8_CACHES
from ..refusals import check_latent_sizes, check_layer, refuse
from .prompts import attend_prompts


class JitcacheLatentAttention(MLAAttentionImpl):
    supports_dcp = supports_pcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        attn_type: str,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        **extras: Any,
    ) -> None:
        check_layer(attn_type, extras)
        check_latent_sizes(num_heads, kv_lora_rank, qk_rope_head_dim, qk_head_dim, v_head_dim)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self._is_fp8 = kv_cache_dtype in FP8_CACHES  # fp8_ds_mla has its scales in each token

    @cached_property
    def layer(self) -> Any:
        """vLLM's layer, which has the up-projections in 16 bits, and does not pass itself."""
        layers = get_forward_context().no_compile_layers.values()
        return next(it for it in layers if getattr(it, "impl", None) is self)

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor | None,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        """A padding row has the slot -1, or none."""
        if slot_mapping is None or kv_cache.numel() == 0:  # vLLM is measuring memory
            return
        tokens = slot_mapping.shape[0]
        if self._is_fp8:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)  # vLLM allocates it as uint8
        latent, rotated = kv_c_normed[:tokens], k_pe.flatten(1)[:tokens]
        kv_scale = k_scale if self._is_fp8 else 1.0
        append_latent(latent, rotated, kv_cache, slot_mapping, kv_scale=kv_scale)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, None]:
        """`q` is a pair of its absorbed and its rotated channels, which stay where they are."""
        keys = self.find_keys(attn_metadata)
        kv_scale = layer._k_scale if self._is_fp8 else 1.0
        out = latent_attention(q, kv_c_and_k_pe_cache, scale=self.scale, kv_scale=kv_scale, **keys)
        return out, None

    def find_keys(self, step: Any) -> dict[str, Any]:
        """The arguments that tell `latent_attention` which tokens each query sees."""
        decode = step.decode
        return {
            "cu_seqlens": decode.cu_seqlens,
            "seq_lens": decode.seq_lens,
            "page_table": decode.page_table,
        }

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Any,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        if output_scale is not None:
            refuse("a quantised output")
        out = output.unflatten(1, (self.num_heads, -1))
        attend_prompts(self.layer, attn_metadata.prefill.groups, q, kv_c_and_k_pe_cache, out)

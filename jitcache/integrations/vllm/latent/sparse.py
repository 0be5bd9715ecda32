"""Sparse latent attention: each query sees the positions that vLLM's indexer chose for it."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index

from .layer import JitcacheLatentAttention
from .metadata import LatentStep, LatentStepBuilder


@dataclass
class SparseStep(LatentStep):
    request_of_token: torch.Tensor

    # vLLM's layer reads these. By them, all that the builder left as prompts is served as prompts.
    prefill_max_seq_len = topk_tokens = 0
    shardq = None


class SparseStepBuilder(LatentStepBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        max_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._request_of_token = torch.empty(max_tokens, dtype=torch.int32, device=device)
        # Up to this length the indexer chooses every token, so a prompt's attention is dense.
        self._max_dense_length = vllm_config.model_config.hf_text_config.index_topk
        if self._layer.prefill_backend is None or vllm_config.attention_config.sparse_mla_force_mqa:
            self._max_dense_length = 0

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> SparseStep:
        step = super().build(common_prefix_len, common_attn_metadata, fast_build)
        tokens = torch.arange(step.num_decode_tokens, dtype=torch.int32, device=self.device)
        requests = self._request_of_token[: len(tokens)]  # a graph replays with this address
        # Rows of padding count as the last request's.
        starts = step.decode.cu_seqlens[1:-1]
        torch.searchsorted(starts, tokens, right=True, out_int32=True, out=requests)
        return SparseStep(**vars(step), request_of_token=requests)

    def count_decodes(self, batch: Any) -> tuple[int, int]:
        """All requests count as decodes, unless every prompt is short enough to be dense."""
        requests, tokens = super().count_decodes(batch)
        if requests < batch.num_reqs:
            longest = batch.seq_lens_cpu_upper_bound[requests:].max()
            if longest > self._max_dense_length:
                return batch.num_reqs, batch.num_actual_tokens
        return requests, tokens


class JitcacheSparseAttention(JitcacheLatentAttention):
    is_sparse = True

    def __init__(
        self,
        *,
        indexer: Any,
        topk_indices_buffer: Any,
        index_group_builder: Any = None,
        **others: Any,
    ) -> None:
        super().__init__(**others)
        self._indexer = indexer  # a layer with none takes the choice of one before it
        self.topk_indices_buffer = topk_indices_buffer

    def record_logical_topk_ready(self) -> None:
        """vLLM 0.35 calls this after the indexer, for backends that go on in another stream."""

    def find_keys(self, step: SparseStep) -> dict[str, torch.Tensor]:
        # vLLM gives a draft model's indexer another buffer after loading, so none is kept here.
        chosen = (self._indexer or self).topk_indices_buffer[: step.num_decode_tokens]
        slots = triton_convert_req_index_to_global_index(
            step.request_of_token,
            step.decode.page_table,
            chosen,
            BLOCK_SIZE=self.layer.kv_cache.shape[1],
            NUM_TOPK_TOKENS=chosen.shape[1],
        )
        return {"indices": slots}

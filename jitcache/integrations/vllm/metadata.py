"""What the layers are told about an engine's step."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from .refusals import check_engine


@dataclass
class Step:
    """vLLM's own tensors, which it refills in place before it replays a CUDA graph.

    A request that only pads a graph's batch has no queries. The kernel reads no table entry past
    a request's length, so stale ones do no harm.

    vLLM's wrappers for some models subclass this and add attributes, so it has no slots.
    """

    cu_seqlens: torch.Tensor
    seq_lens: torch.Tensor
    page_table: torch.Tensor
    causal: bool


class StepBuilder(AttentionMetadataBuilder):
    """The kernel schedules its own work, so a step needs no tensor operation and no reordering."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        check_engine(vllm_config, kv_cache_spec)
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        batch = common_attn_metadata
        return Step(batch.query_start_loc, batch.seq_lens, batch.block_table_tensor, batch.causal)

"""What the latent layers are told about an engine's step."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from ..metadata import Step
from ..refusals import check_latent_engine, refuse
from .prompts import PromptGroup, group_prompts, load_prompt_kernel

# For each key and head, expanding costs 512 * 256 multiply-adds once, and then saves 768 for each
# query: that is even at 170 queries. Prefill's kernel is the more efficient, so the limit is lower.
MAX_ABSORBED_QUERIES = 128


@dataclass
class Prompts:
    groups: list[PromptGroup]

    # vLLM's layer reads these, which describe ways of its own to serve prompts.
    chunked_context = route = None


@dataclass
class LatentStep:
    """The decodes come first, and with them drafts and short prompts. The names are vLLM's."""

    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int
    decode: Step
    prefill: Prompts | None


class LatentStepBuilder(AttentionMetadataBuilder):
    """A step with no prompts has only views of vLLM's own tensors, so a graph can replay it."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        check_latent_engine(vllm_config)
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(MAX_ABSORBED_QUERIES, supports_spec_as_decode=True)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        if not isinstance(layer, MLAAttention):
            refuse(f"{type(layer).__name__}, a latent layer with its own code for prompts")
        self._layer, self._is_warm = layer, False  # the others of its group have the same sizes
        # vLLM 0.26 adds tokens for a draft model, and leaves them out of the host's lengths.
        self._slack = vllm_config.num_speculative_tokens

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> LatentStep:
        batch = common_attn_metadata
        if batch.causal is not True:
            refuse("latent attention without the causal rule")
        if not self._is_warm:  # not in __init__, whose allocations vLLM's sleep mode discards
            load_prompt_kernel(self._layer)
            self._is_warm = True

        count, tokens = self.count_decodes(batch)
        bounds, table = batch.query_start_loc[: count + 1], batch.block_table_tensor[:count]
        decode = Step(bounds, batch.seq_lens[:count], table, causal=True)
        others = batch.num_reqs - count
        prompts = Prompts(group_prompts(batch, count, self._layer, self._slack)) if others else None
        return LatentStep(batch.num_actual_tokens, tokens, count, others, decode, prompts)

    def count_decodes(self, batch: Any) -> tuple[int, int]:
        """Return the requests before the first long one, and their tokens."""
        requests, _, tokens, _ = split_decodes_and_prefills(batch, self.reorder_batch_threshold)
        return requests, tokens

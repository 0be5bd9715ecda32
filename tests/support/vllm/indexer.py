"""A stand-in for the indexer of a sparse model, which goes by positions alone."""

import torch


def choose(positions, top_k):
    """For each query, `top_k` positions spread over its history. A short history ends in -1."""
    ranks, last = torch.arange(top_k), positions[:, None]
    return torch.where(last < top_k, ranks.where(ranks <= last, -1), ranks * last // (top_k - 1))


def choose_in_transformers(model):
    """The real indexers round differently, so their choices could not be compared."""

    def forward(hidden_states, *_, **__):
        return choose(torch.arange(hidden_states.shape[1]), top_k).clamp(min=0)[None]

    top_k = model.config.index_topk
    for layer in model.model.layers:
        if layer.self_attn.indexer is not None:
            layer.self_attn.indexer.forward = forward


def choose_in_vllm():
    """Its own indexer needs DeepGEMM."""
    from vllm.model_executor.models.deepseek_v2 import Indexer
    from vllm.v1.attention.backend import AttentionMetadataBuilder
    from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

    class NoMetadata(AttentionMetadataBuilder):
        def __init__(self, *args, **keywords):
            super().__init__(*args, **keywords)

        def build(self, *_, **__):
            return None

    def forward(indexer, hidden_states, q, positions, *_, **__):
        indexer.topk_indices_buffer[: len(positions)] = choose(positions, indexer.topk_tokens)

    Indexer.forward = forward
    DeepseekV32IndexerBackend.get_builder_cls = staticmethod(lambda: NoMetadata)

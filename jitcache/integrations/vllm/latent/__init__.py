"""Latent attention (MLA) for vLLM, dense and sparse.

vLLM's layer hands over a step in two parts, which it names after their form. In MQA, the queries
have absorbed K's up-projection and attend to the cache as it is. In MHA, the cache is expanded
to K and V for each head, which takes a third of the arithmetic once there are many queries.
"""

from .layer import JitcacheLatentAttention
from .metadata import LatentStepBuilder
from .sparse import JitcacheSparseAttention, SparseStepBuilder

__all__ = [
    "JitcacheLatentAttention",
    "JitcacheSparseAttention",
    "LatentStepBuilder",
    "SparseStepBuilder",
]

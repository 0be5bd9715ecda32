"""What `prebuild --model` tells each operator's `for_model` about a model."""

from dataclasses import dataclass
from typing import Literal

Engine = Literal["transformers", "vllm", "direct"]
"""Who calls the operators. "direct" is a program of the user's own."""


@dataclass(frozen=True)
class Latent:
    """What a layer of latent attention (MLA) caches for each token."""

    rank: int
    rope_dim: int


@dataclass(frozen=True)
class AttentionLayer:
    """One kind of attention layer. For a latent one, the sizes are those of a prompt's heads."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    cached: bool = True  # false in an encoder or a tower, which keeps no K and V
    window: bool = False
    softcap: bool = False
    sinks: bool = False
    alibi: bool = False
    latent: Latent | None = None


@dataclass(frozen=True)
class ModelExperts:
    """One kind of mixture-of-experts layer, with the names that a manifest has."""

    count: int  # in the whole model's layer, which is what the router sees
    format: str
    activation: str


@dataclass(frozen=True)
class ModelShard:
    """A model, or a part of one, as one GPU serves it in one engine."""

    engine: Engine
    dtype: str
    kv_dtype: str = "auto"  # "auto" for the same as `dtype`
    attention: tuple[AttentionLayer, ...] = ()  # with this GPU's heads
    experts: ModelExperts | None = None
    max_q: int | None = None  # drafts for each request, where it speculates
    context_parallel: bool = False

    @property
    def expert_format(self) -> str | None:
        return None if self.experts is None else self.experts.format

    @property
    def expert_activation(self) -> str | None:
        return None if self.experts is None else self.experts.activation

"""Derives the operators' variants from a Hugging Face `config.json`."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasChoices, AliasPath, BaseModel, Field, PositiveInt, ValidationError

from ..errors import UsageError
from ..ops.attention.kv_cache import require_page_size
from ..ops.catalog import DEFAULT_ARCH, OPERATORS
from ..ops.host import AttentionLayer, ModelShard
from ..ops.moe.formats import stored_format
from ..variant import Variant
from .reading import invalid, read_text

_LANGUAGE_MODEL = ("text_config", "llm_config", "language_config")
_TYPES = ("torch_dtype", "dtype", "quantization_config")
_GEMMA_HEAD_DIM = 256  # its configs leave this out, and it is not hidden_size / heads


def _named(*names: str | AliasPath, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class _Config(BaseModel):
    """The fields that matter here, under the names that the model families give them."""

    heads: PositiveInt = _named("num_attention_heads", "n_head", "n_heads", default=...)
    kv_heads: PositiveInt | None = _named(
        "num_key_value_heads",
        "num_kv_heads",
        "n_head_kv",
        "multi_query_group_num",
        AliasPath("attn_config", "kv_n_heads"),
    )
    hidden_size: PositiveInt | None = _named("hidden_size", "n_embd", "d_model")
    head_dim: PositiveInt | None = _named("head_dim", "kv_channels", "attention_head_dim")
    activations: str | None = _named("dtype", "torch_dtype")
    family: str = _named("model_type", default="")
    multi_query: bool = False
    new_decoder_architecture: bool = False  # Falcon's, under which multi_query means nothing
    kv_lora_rank: int | None = None
    sliding_window: int | None = _named("sliding_window", "sliding_window_size")
    use_sliding_window: bool = True
    attn_logit_softcapping: float | None = None
    alibi: bool = _named("alibi", AliasPath("attn_config", "alibi"), default=False)
    experts: int = _named("num_local_experts", "num_experts", "n_routed_experts", default=0)
    quantization_config: dict[str, Any] = {}

    def expert_format(self) -> str | None:
        return stored_format(self.quantization_config) if self.experts > 1 else None

    def all_kv_heads(self) -> int:
        one = self.multi_query and not self.new_decoder_architecture
        return 1 if one else self.kv_heads or self.heads

    def head_size(self) -> int:
        if self.head_dim or self.family.startswith("gemma"):
            return self.head_dim or _GEMMA_HEAD_DIM
        if not self.hidden_size or self.hidden_size % self.heads:
            raise UsageError("it needs head_dim, or a hidden_size that the heads divide")
        return self.hidden_size // self.heads


class Serving(NamedTuple):
    """How a model is deployed. Every combination is built; an empty list means the default."""

    tp: Sequence[int] = ()
    dtypes: Sequence[str] = ()
    kv_dtypes: Sequence[str] = ()
    page_sizes: Sequence[int] = ()
    max_q: int | None = None
    context_parallel: bool = False


def model_variants(path: Path, serving: Serving, archs: Sequence[str] = ()) -> list[Variant]:
    """Return the variants that every operator needs for the model, in a config or its folder."""
    path = path / "config.json" if path.is_dir() else path
    config = _parse(path)
    try:
        return [
            kernel.template.variant(arch, params)
            for model in _models(config, serving)
            for operator in OPERATORS.values()
            for row in operator.for_model(model)
            for arch in archs or [DEFAULT_ARCH]
            for kernel, params in operator.builds(row, arch)
        ]
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _models(config: _Config, serving: Serving) -> Iterator[ModelShard]:
    if config.kv_lora_rank:
        raise UsageError("it uses latent attention (kv_lora_rank), which no operator serves")
    if not serving.dtypes and config.activations in (None, "float32"):
        raise UsageError(
            f"its dtype is {config.activations or 'not given'}: "
            "say what it is served in, with --dtype float16 or --dtype bfloat16"
        )
    for page_size in serving.page_sizes:  # it is passed at run time, and so chooses nothing
        require_page_size(page_size)
    dtypes = serving.dtypes or [str(config.activations)]
    for tp, dtype, kv_dtype in itertools.product(
        serving.tp or [1], dtypes, serving.kv_dtypes or ["auto"]
    ):
        layers = tuple(
            AttentionLayer(
                *_shard(config.heads, config.all_kv_heads(), tp),
                config.head_size(),
                config.head_size(),
                window=window,
                softcap=bool(config.attn_logit_softcapping),
                sinks=config.family == "gpt_oss",
                alibi=config.alibi or config.family == "bloom",
            )
            for window in {False, bool(config.sliding_window) and config.use_sliding_window}
        )
        stored = config.expert_format()
        yield ModelShard(
            "direct",
            dtype.lower(),
            kv_dtype.lower(),
            layers,
            experts={"format": stored} if stored else None,
            max_q=serving.max_q,
            context_parallel=serving.context_parallel,
        )


def _shard(heads: int, kv_heads: int, tp: int) -> tuple[int, int]:
    """Split the heads over `tp` GPUs. With more GPUs than KV heads, each holds a copy of one."""
    if heads % kv_heads:
        raise UsageError(f"its {heads} heads are not a multiple of its {kv_heads} KV heads")
    if heads % tp or (kv_heads % tp and tp % kv_heads):
        raise UsageError(f"--tp {tp} does not divide its {heads} heads and {kv_heads} KV heads")
    return heads // tp, max(1, kv_heads // tp)


def _parse(path: Path) -> _Config:
    try:
        fields = json.loads(read_text(path, "model config"), object_hook=_without_nulls)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise UsageError(f"{path} is not a model config: it holds no JSON object")
    for inner in map(fields.get, _LANGUAGE_MODEL):
        if isinstance(inner, dict):  # of the outer model's fields, only the types carry over
            served = {key: fields[key] for key in _TYPES if key in fields}
            fields = inner | served
    try:
        return _Config.model_validate(fields)
    except ValidationError as error:
        raise invalid(path, error, lambda _: ()) from None


def _without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}

"""Reads the kinds of attention layer in a config, and in each config within it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import AliasChoices, AliasPath, BaseModel, Field, PositiveInt

from ...errors import UsageError
from ...ops.host import AttentionLayer, Latent
from . import families
from .families import Fields

_LANGUAGE_MODELS = ("text_config", "llm_config", "language_config")
_TYPES = ("torch_dtype", "dtype", "quantization_config", "compression_config")
_HEADS = ("num_attention_heads", "attention_heads", "n_head", "n_heads", "num_heads")
_PREFIXED_HEADS = re.compile(r"(\w+?_)(?:num_)?attention_heads")
_TOWER = re.compile(r"vision|visual|audio|encoder|qformer|perceiver")


class Part(NamedTuple):
    """The outermost config, or one within it: a language model, a tower or an encoder."""

    keys: tuple[str, ...]  # that lead to it
    fields: Fields

    @property
    def family(self) -> str:
        return str(self.fields.get("model_type", ""))

    @property
    def is_tower(self) -> bool:
        return any(map(_TOWER.search, self.keys))


def _named(*names: str | AliasPath, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class _Attention(BaseModel):
    """The fields that matter here, under the names that the model families give them."""

    heads: PositiveInt = _named(*_HEADS, default=...)
    kv_heads: PositiveInt | None = _named(
        "num_key_value_heads",
        "num_kv_heads",
        "n_head_kv",
        "multi_query_group_num",
        AliasPath("attn_config", "kv_n_heads"),
    )
    hidden_size: PositiveInt | None = _named("embed_dim", "hidden_size", "n_embd", "d_model", "dim")
    head_dim: int | None = _named("head_dim", "attention_head_dim", "kv_channels", "d_kv")
    pad_head_dim_to_multiple_of: PositiveInt = 1
    v_head_dim: PositiveInt | None = None
    multi_query: bool = False
    new_decoder_architecture: bool = False  # Falcon's, under which multi_query means nothing
    kv_lora_rank: int | None = None
    qk_nope_head_dim: int | None = None
    qk_rope_head_dim: int | None = None
    sliding_window: Any = _named("sliding_window", "sliding_window_size")
    use_sliding_window: bool = True
    attn_logit_softcapping: float | None = None
    alibi: bool = _named("alibi", AliasPath("attn_config", "alibi"), default=False)

    def all_kv_heads(self) -> int:
        if self.kv_lora_rank:
            return self.heads
        one = self.multi_query and not self.new_decoder_architecture
        kv_heads = 1 if one else self.kv_heads or self.heads
        if self.heads % kv_heads:
            raise UsageError(
                f"its {self.heads} heads are not a multiple of its {kv_heads} KV heads"
            )
        return kv_heads

    def head_size(self) -> int:
        if self.kv_lora_rank:
            if self.qk_nope_head_dim is None or self.qk_rope_head_dim is None:
                raise UsageError("latent attention needs qk_nope_head_dim and qk_rope_head_dim")
            return self.qk_nope_head_dim + self.qk_rope_head_dim
        if self.head_dim:
            return self.head_dim
        if not self.hidden_size or self.hidden_size % self.heads:
            raise UsageError("it needs head_dim, or a hidden_size that the heads divide")
        size = self.hidden_size // self.heads
        return size + -size % self.pad_head_dim_to_multiple_of

    def latent(self) -> Latent | None:
        if not self.kv_lora_rank:
            return None
        return Latent(self.kv_lora_rank, self.qk_rope_head_dim or 0)


def language_model(config: Fields) -> Fields:
    """Return its fields, with no nulls. Of those of a config around it, the types carry over."""
    fields = {key: value for key, value in config.items() if value is not None}
    for inner in map(fields.get, (*_LANGUAGE_MODELS, "thinker_config")):
        if isinstance(inner, dict):
            return language_model(inner | {key: fields[key] for key in _TYPES if key in fields})
    return fields


def find_parts(fields: Fields, keys: tuple[str, ...] = ()) -> Iterator[Part]:
    """Yield those that have attention, or that must have it and do not say how much."""
    own = families.defaults(str(fields.get("model_type"))) | fields
    part = Part(keys, {key: value for key, value in own.items() if value is not None})
    inner = [
        found
        for key, value in fields.items()
        if isinstance(value, dict) and key not in ("attn_config", "per_layer_config")
        for found in find_parts(value, (*keys, key))
    ]
    has_heads = any(key in _HEADS or _PREFIXED_HEADS.fullmatch(key) for key in part.fields)
    expected = not keys or keys[-1] in (*_LANGUAGE_MODELS, "vision_config")
    if (has_heads or (expected and not inner)) and part.family not in families.WITHOUT_ATTENTION:
        yield part
    yield from inner


def attention_layers(part: Part) -> list[AttentionLayer]:
    """Return each kind once, with the whole model's heads. Raises pydantic's errors too."""
    layers = []
    for is_encoder, fields in _kinds(part):
        it = _Attention.model_validate(fields)
        for window in sorted({False, bool(it.sliding_window) and it.use_sliding_window}):
            layers += [
                AttentionLayer(
                    it.heads,
                    it.all_kv_heads(),
                    it.head_size(),
                    it.v_head_dim or it.head_size(),
                    cached=not is_encoder,
                    window=window,
                    softcap=bool(it.attn_logit_softcapping),
                    sinks=sinks,
                    alibi=it.alibi or part.family in families.WITH_ALIBI,
                    latent=it.latent(),
                )
                for sinks in _sinks(part.family, fields)
            ]
    return list(dict.fromkeys(layers))


def _kinds(part: Part) -> Iterator[tuple[bool, Fields]]:
    """Yield each kind of layer's fields, after whether it belongs to an encoder."""
    fields = part.fields
    is_encoder = part.is_tower or (
        part.family in families.ENCODERS and not fields.get("is_decoder")
    )
    prefixes = [
        it[1] for key in fields if key not in _HEADS if (it := _PREFIXED_HEADS.fullmatch(key))
    ]
    for changes in _changes_by_layer(part):
        if not prefixes or fields.keys() & _HEADS:
            yield is_encoder, fields | changes
        for prefix in prefixes:  # encoder_attention_heads, swa_num_attention_heads and their like
            yield is_encoder or "encoder" in prefix, fields | changes | _under(prefix, fields)


def _under(prefix: str, fields: Fields) -> Fields:
    own = {key.removeprefix(prefix): it for key, it in fields.items() if key.startswith(prefix)}
    return {"num_attention_heads": own.get("attention_heads")} | own


def _changes_by_layer(part: Part) -> Iterator[Fields]:
    fields = part.fields
    try:
        yield from families.LAYERS[part.family](fields) if part.family in families.LAYERS else [{}]
        for heads in fields.get("num_attention_heads_per_layer", ()):
            yield {"num_attention_heads": heads}
        for changes in fields.get("per_layer_config", {}).values():
            yield {key: value for key, value in changes.items() if value is not None}
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"the sizes of its layers are missing or malformed: {error}") from None
    if "global_head_dim" in fields:
        yield {"head_dim": fields["global_head_dim"]}
        if kv_heads := fields.get("num_global_key_value_heads"):
            yield {"head_dim": fields["global_head_dim"], "num_key_value_heads": kv_heads}


def _sinks(family: str, fields: Fields) -> list[bool]:
    """Families each have a key of their own, which often holds for some layers only."""
    if family in families.WITH_SINKS:
        return [True]
    asks = any(value is True and re.search("attention_sink", key) for key, value in fields.items())
    return [False, True] if asks else [False]

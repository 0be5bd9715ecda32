"""From a Hugging Face config to the variants that a run will ask for, and what is missing."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, cast, get_args

from pydantic import ValidationError

from ...errors import UsageError
from ...ops.attention.kv_cache import MIN_TMA_PAGE, require_page_size
from ...ops.catalog import DEFAULT_ARCH, OPERATORS, lacks_target
from ...ops.host import AttentionLayer, ModelShard
from ...ops.host.checks import DTYPES_8BIT, DTYPES_16BIT, dtype_among
from ...ops.host.model import Engine, ModelExperts
from ...ops.moe.checkpoints.config import RefusedLayers, read_experts
from ...variant import Variant
from ..reading import invalid
from . import engines
from .families import Fields
from .layers import Part, attention_layers, find_parts, language_model
from .source import find_config, read_config

_LATENT_CACHE = "fp8_ds_mla"


class Serving(NamedTuple):
    """How a model is deployed. Every combination is built; an empty list means the default."""

    tp: Sequence[int] = ()
    dtypes: Sequence[str] = ()
    kv_dtypes: Sequence[str] = ()
    page_sizes: Sequence[int] = ()
    max_q: int | None = None
    context_parallel: bool = False
    engines: Sequence[str] = ()

    @property
    def names_a_cache(self) -> bool:
        return any(it.lower() != "auto" for it in self.kv_dtypes)


class Gap(NamedTuple):
    """Something of a model that jitcache does not serve in an engine."""

    model: str
    engine: Engine
    part: str  # "attention", "experts", or the keys that lead to a config within the config
    reason: str

    def __str__(self) -> str:
        return f"{self.model} in {self.engine}: {self.part}: {self.reason}"


@dataclass
class ModelPlan:
    """The variants that a model needs, what is not served, and whether it counts as served."""

    variants: list[Variant] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    complete: bool = True


def plan_model(model: Path, serving: Serving, archs: Sequence[str] = ()) -> ModelPlan:
    """`model` is a config, its folder, or its name on the hub."""
    path = find_config(model)
    config, plan = read_config(path), ModelPlan()
    try:
        for part, shard, refusal in _pieces(config, path.parent, serving):
            variants, reasons = ([], [refusal]) if refusal else _variants(shard, archs)
            if serving.engines:  # with none named, a target gets whichever kernels it has
                reasons += _without_a_target(variants)
            plan.variants += variants
            plan.gaps += [Gap(str(model), shard.engine, part, reason) for reason in reasons]
    except ValidationError as error:
        raise invalid(path, error, lambda _: ()) from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    plan.gaps = list(dict.fromkeys(plan.gaps))
    plan.complete = _is_complete(plan.gaps, serving)
    return plan


def model_variants(path: Path, serving: Serving, archs: Sequence[str] = ()) -> list[Variant]:
    """Return the variants of a model that is served completely, and refuse any other."""
    plan = plan_model(path, serving, archs)
    if not plan.complete:
        raise UsageError("\n".join(map(str, plan.gaps)))
    return plan.variants


def _is_complete(gaps: Sequence[Gap], serving: Serving) -> bool:
    """Each named engine must be served; with none named, one of those that the options are for."""
    # An engine runs the experts that are not served here on kernels of its own.
    lacking = {it.engine for it in gaps if it.part != "experts"}
    if serving.engines:
        return not lacking and all(it.engine != "direct" for it in gaps)
    if serving.max_q or serving.context_parallel:
        return "direct" not in lacking
    return bool({"vllm", "direct" if serving.names_a_cache else "transformers"} - lacking)


def _without_a_target(variants: Sequence[Variant]) -> list[str]:
    """Name the kernels that can be built for none of the targets."""
    built = {it.template.name for it in variants if not lacks_target(it.template, it.arch)}
    lacking = (it for it in variants if it.template.name not in built)
    return [f"{it.template.name} has no kernel for {it.arch}" for it in lacking]


def _variants(shard: ModelShard, archs: Sequence[str]) -> tuple[list[Variant], list[str]]:
    """Return what the operators need, and the reasons for which any of them refused."""
    variants, reasons = [], []
    for operator, arch in itertools.product(OPERATORS.values(), archs or [DEFAULT_ARCH]):
        try:
            for row in operator.for_model(shard):
                builds = operator.builds(row, arch)
                variants += [kernel.template.variant(arch, params) for kernel, params in builds]
        except UsageError as error:
            reasons.append(str(error))
    return variants, reasons


def _pieces(
    config: Fields, folder: Path, serving: Serving
) -> Iterator[tuple[str, ModelShard, str | None]]:
    """Yield each kind of layer alone, so that one which is refused leaves the others served.

    Each comes after the name of its part, and before the reason to refuse it, if there is one.
    """
    parts, language = list(find_parts(config)), language_model(config)
    for model in _deployments(language, folder, serving):
        if refusal := engines.model_refusal(config, model):
            yield "attention", model, refusal
        for part in parts:
            if engines.is_called(part, model):
                name = ".".join(part.keys) or "attention"
                yield from ((name, *it) for it in _attention(part, model, serving.tp or [1]))
        yield from (("experts", *it) for it in _experts(language, folder, model))


def _experts(
    language: Fields, folder: Path, model: ModelShard
) -> Iterator[tuple[ModelShard, str | None]]:
    try:
        served: Sequence[ModelExperts] = read_experts(language, folder, model.engine)
    except UsageError as error:
        yield model, str(error)
        served = error.served if isinstance(error, RefusedLayers) else ()
    for experts in served:
        yield replace(model, experts=experts), None


def _attention(
    part: Part, model: ModelShard, degrees: Sequence[int]
) -> Iterator[tuple[ModelShard, str | None]]:
    try:
        layers = attention_layers(part)
    except (UsageError, ValidationError) as error:
        if not part.is_tower:
            raise
        faults = error if isinstance(error, UsageError) else invalid("config", error, lambda _: ())
        yield model, str(faults)
        return
    for layer, tp in itertools.product(layers, degrees):
        own = _shard(layer, tp) if layer.cached else layer  # its heads choose no variant
        yield replace(model, attention=(own,)), engines.layer_refusal(part, layer, model)


def _deployments(language: Fields, folder: Path, serving: Serving) -> Iterator[ModelShard]:
    """Yield each combination of an engine and types, with no layers yet."""
    stored = language.get("dtype") or language.get("torch_dtype")
    if not serving.dtypes and stored in (None, "float32"):
        raise UsageError(
            f"its dtype is {stored or 'not given'}: "
            "say what it is served in, with --dtype float16 or --dtype bfloat16"
        )
    decodes_from_pages = "direct" in _engines(serving) and not language.get("kv_lora_rank")
    for page_size in serving.page_sizes:  # it is passed at run time, and so chooses nothing
        require_page_size(page_size, least=MIN_TMA_PAGE if decodes_from_pages else 1)
    for engine, text in itertools.product(_engines(serving), serving.dtypes or [str(stored)]):
        dtype = dtype_among("the dtype", text.lower(), *DTYPES_16BIT)
        caches = [_cache_type(it.lower(), dtype) for it in serving.kv_dtypes or ["auto"]]
        if engine == "transformers":
            yield ModelShard(engine, dtype)
            continue
        if engine == "vllm" and "auto" in caches and engines.asks_for_fp8_cache(language, folder):
            caches.append("fp8")
        for cache in caches:
            yield ModelShard(
                engine, dtype, cache, max_q=serving.max_q, context_parallel=serving.context_parallel
            )


def _engines(serving: Serving) -> Sequence[Engine]:
    known = get_args(Engine)
    for name in serving.engines:
        if name not in known:
            raise UsageError(f"--engine must be one of {', '.join(known)}, not {name}")
    others = serving.names_a_cache or serving.max_q or serving.context_parallel
    if others and {*serving.engines} == {"transformers"}:
        raise UsageError("--kv-dtype, --max-q and --context-parallel do not go with transformers")
    return cast(Sequence[Engine], serving.engines or known)


def _cache_type(text: str, dtype: str) -> str:
    if text not in ("auto", _LATENT_CACHE):
        dtype_among("the cache's dtype", text, dtype, *DTYPES_8BIT)
    return text


def _shard(layer: AttentionLayer, tp: int) -> AttentionLayer:
    """Split the heads over `tp` GPUs. With more GPUs than KV heads, each holds a copy of one."""
    heads, kv_heads = layer.heads, layer.kv_heads
    if heads % tp or (kv_heads % tp and tp % kv_heads):
        raise UsageError(f"--tp {tp} does not divide its {heads} heads and {kv_heads} KV heads")
    return replace(layer, heads=heads // tp, kv_heads=max(1, kv_heads // tp))

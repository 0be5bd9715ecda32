"""What each engine's adapter would refuse, as far as a config shows it."""

from pathlib import Path

from ...dtypes import find_dtype
from ...ops.host import AttentionLayer, ModelShard
from ...ops.host.checks import E4M3
from ...ops.moe.checkpoints.quantization import read_quantization
from . import families
from .families import Fields
from .layers import Part


def is_called(part: Part, model: ModelShard) -> bool:
    """vLLM runs towers on attention of its own, whatever the backend."""
    return not (model.engine == "vllm" and part.is_tower)


def model_refusal(config: Fields, model: ModelShard) -> str | None:
    """Return why the engine refuses the model as a whole, if it does."""
    family = str(config.get("model_type"))
    if model.engine == "transformers":
        return _family_refusal(family)
    if model.engine != "vllm":
        return None
    if model.context_parallel:
        return "the backend has no context parallelism"
    if config.get("is_encoder_decoder"):
        return "the backend has no cross attention"
    if config.get("rswa_window") is not None:
        return "the backend has no reference sliding windows (R-SWA)"
    if config.get("canvas_length") is not None:  # by which vLLM knows one
        return "the backend does not serve diffusion models"
    if config.get("is_mm_prefix_lm", family in families.WITH_IMAGE_BLOCKS):
        return "its image tokens see each other both ways, so the backend serves only its text"
    return None


def layer_refusal(part: Part, layer: AttentionLayer, model: ModelShard) -> str | None:
    """The same for a kind of layer, beyond what the operators themselves refuse."""
    if model.engine == "transformers":
        with_alibi = "its ALiBi comes in an additive mask" if layer.alibi else None
        return _family_refusal(part.family) or with_alibi
    if model.engine != "vllm":
        return None
    if layer.latent:
        with_more = layer.window or layer.sinks
        return "the backend has no latent attention with a window or sinks" if with_more else None
    if not layer.cached:
        return "the backend has no encoder attention"
    if layer.value_dim != layer.head_dim:
        return f"the backend has no V heads of {layer.value_dim} beside K's {layer.head_dim}"
    if cache := find_dtype(model.kv_dtype):
        if cache.name not in (model.dtype, E4M3):
            return f"the backend has no cache of {cache.name}"
        if cache.name == E4M3 and layer.head_dim % 16:
            return f"an fp8 cache needs a head size that is a multiple of 16, not {layer.head_dim}"
    return None


def _family_refusal(family: str) -> str | None:
    what = families.REFUSED_IN_TRANSFORMERS.get(family)
    return f"{family} has {what}" if what else None


def asks_for_fp8_cache(language: Fields, folder: Path) -> bool:
    """vLLM then takes "auto" to mean fp8. ModelOpt and compressed-tensors each have a key."""
    quantization = read_quantization(language, folder)
    return bool(quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo"))

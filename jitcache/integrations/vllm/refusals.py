"""Refuses, at start-up, what vLLM does not ask a backend about before it uses it."""

from typing import Any, NoReturn

from ...errors import UsageError


def refuse(what: str) -> NoReturn:
    raise UsageError(f"jitcache's attention does not serve {what}; choose another backend")


def check_layer(attn_type: str, extras: dict[str, Any]) -> None:
    """`extras` are the keywords that a model passes for some backend other than this one."""
    if attn_type != "decoder":
        refuse(f"attention of the type {getattr(attn_type, 'value', attn_type)}")
    for name, value in extras.items():
        if value is not None:
            refuse(f"a layer with {name}")


def check_latent_sizes(heads: int, latent: int, rotated: int, k_size: int, v_size: int) -> None:
    """`k_size` and `v_size` are those of a head once it is expanded."""
    if (latent, rotated) != (512, 64):
        refuse(f"a latent of {latent} with {rotated} rotated channels, but only 512 with 64")
    if not all(size in range(32, 257, 8) for size in (k_size, v_size)):
        refuse(f"latent attention that expands to K heads of {k_size} and V heads of {v_size}")
    if heads > 128:
        refuse(f"{heads} latent heads on one GPU, but only up to 128")


def check_engine(config: Any, cache_spec: Any) -> None:
    """Takes vLLM's whole configuration, and the KV cache's for one group of layers."""
    _check_any_engine(config)
    k_size = cache_spec.head_size
    v_size = getattr(cache_spec, "head_size_v", k_size)  # in vLLM 0.26, chunked layers have none
    if v_size != k_size:
        refuse(f"V heads of {v_size} beside K heads of {k_size}")


def check_latent_engine(config: Any) -> None:
    _check_any_engine(config)
    if config.lora_config is not None:  # prompts are expanded with the base model's weights
        refuse("LoRA with latent attention")


def _check_any_engine(config: Any) -> None:
    if config.parallel_config.decode_context_parallel_size > 1:
        refuse("decode context parallelism")
    if config.model_config.rswa_window is not None:
        refuse("reference sliding windows (R-SWA)")
    if config.model_config.is_diffusion:
        refuse("diffusion models, where each request is causal or not")

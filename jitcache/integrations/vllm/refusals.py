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


def check_engine(config: Any, cache_spec: Any) -> None:
    """Takes vLLM's whole configuration, and the KV cache's for one group of layers."""
    if config.parallel_config.decode_context_parallel_size > 1:
        refuse("decode context parallelism")
    if config.model_config.rswa_window is not None:
        refuse("reference sliding windows (R-SWA)")
    if config.model_config.is_diffusion:
        refuse("diffusion models, where each request is causal or not")
    k_size = cache_spec.head_size
    v_size = getattr(cache_spec, "head_size_v", k_size)  # in vLLM 0.26, chunked layers have none
    if v_size != k_size:
        refuse(f"V heads of {v_size} beside K heads of {k_size}")

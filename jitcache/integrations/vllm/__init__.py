"""The plugin for vLLM: an attention backend, and expert layers. See docs/vllm.md.

vLLM calls `register` in each of its processes, whether or not either is wanted. So this file only
names the backend, which vLLM imports once `--attention-backend CUSTOM` selects it, and imports the
experts only where JITCACHE_VLLM_EXPERTS asks for them.
"""

from ...errors import UsageError
from ...settings import flag


def register() -> None:
    """The entry point. It leaves the name CUSTOM to another plugin that already has it."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.backend.JitcacheBackend")
    if flag("JITCACHE_VLLM_EXPERTS", None):
        _register_experts()


def _register_experts() -> None:
    from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot

    from .experts import JitcacheMoERunner

    taken = op_registry_oot.get("MoERunner")
    if taken is None:
        PluggableLayer.register_oot(JitcacheMoERunner, name="MoERunner")
    elif taken is not JitcacheMoERunner:
        raise UsageError(
            f"JITCACHE_VLLM_EXPERTS is set, but {taken.__module__} has replaced vLLM's MoERunner"
        )

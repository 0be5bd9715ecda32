"""The attention backend that vLLM's `--attention-backend CUSTOM` selects. See docs/vllm.md.

vLLM calls `register` in each of its processes, whether or not the backend is wanted. So this file
only names the backend, and vLLM imports the others once it is selected.
"""


def register() -> None:
    """The entry point. It leaves the name CUSTOM to another plugin that already has it."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.backend.JitcacheBackend")

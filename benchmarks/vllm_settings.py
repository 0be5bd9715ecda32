"""The environment under which the benchmarks and the tests run vLLM.

By default vLLM reports its usage, and finds its own address by opening a socket towards a public
one. These settings keep it on loopback, with its engine in the caller's process.
"""

import os

_SETTINGS = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    **dict.fromkeys(("VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_USE_FLASHINFER_SAMPLER"), "0"),
}


def keep_vllm_local() -> None:
    """Call this before anything imports vLLM. Subprocesses inherit its effect."""
    os.environ.update(_SETTINGS)

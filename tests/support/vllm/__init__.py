"""Runs vLLM's engine for the tests. Importing this keeps vLLM on loopback."""

from importlib.metadata import entry_points

import pytest

from benchmarks.vllm_settings import keep_vllm_local

keep_vllm_local()


def cpu_platform_name():
    """vLLM calls this through the entry point in site/, which `make test-vllm` puts on the path."""
    return "support.vllm.cpu_platform.PosingAsHopper"


def require_cpu_engine():
    """Skip the calling module, unless vLLM has been set up to run with no GPU."""
    if not entry_points(group="vllm.platform_plugins", name="cpu_platform"):
        pytest.skip("needs the environment of `make test-vllm`", allow_module_level=True)

"""Installing the plugin changes nothing for those who do not select it."""

from support.vllm import require_cpu_engine

require_cpu_engine()

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from jitcache.integrations.vllm import register


def test_loading_it_takes_one_name_and_imports_little(python):
    script = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
load_general_plugins()
heavy = ("jitcache.ops", "jitcache.integrations.vllm.")
taken = (it.name for it in AttentionBackendEnum if it.is_overridden())
print(*taken, *(name for name in sys.modules if name.startswith(heavy)))
"""
    assert python("-c", script).stdout.splitlines()[-1] == "CUSTOM"


def test_another_plugin_keeps_the_name(monkeypatch):
    monkeypatch.setattr("vllm.v1.attention.backends.registry._ATTN_OVERRIDES", {})
    register_backend(AttentionBackendEnum.CUSTOM, "another.Backend")
    register()
    assert AttentionBackendEnum.CUSTOM.get_path() == "another.Backend"

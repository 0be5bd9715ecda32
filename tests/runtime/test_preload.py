"""Loading bundles ahead of traffic, misses during graph capture, and drivers that are too old."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from jitcache import DriverError, Registry
from jitcache.runtime import driver, preload
from jitcache.runtime.module import Module
from jitcache.store.bundle import write_bundle
from support.deployment import SCALE, manifest, sample

CAPTURE = f"""
import jitcache, sys, torch
from jitcache.runtime import module
x = torch.arange(100.0, device="cuda")
y, z = torch.zeros(2, 100, device="cuda")
if "preload" in sys.argv:
    print(*sorted((cubin.params["BLOCK"], cubin.arch) for cubin in jitcache.preload()))
loaded = len(module._handles)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    kernel = jitcache.Kernel("scale.cu", "{SCALE}").specialize(T=x.dtype, BLOCK=32)
    kernel(y, x, 2.0, 100, grid=4, block=32)
    jitcache.lookup("scale", T=x.dtype, BLOCK=64)(z, y, 3.0, 100, grid=2, block=64)
assert not z.any()
graph.replay()
assert torch.equal(z, 6 * x)
print(kernel.cubin.origin, len(module._handles) - loaded)
"""


@pytest.mark.gpu
def test_capture_after_preload_loads_nothing(python, command, write, scale_cu):
    write("k.toml", manifest([32, 64], ["sm_80", "sm_90", "sm_90a"]))
    command("prebuild", "k.toml", "--bundle", "k.bundle")
    result = python("-c", CAPTURE, "preload", JITCACHE_BUNDLE="k.bundle", JITCACHE_FROZEN=1)
    assert result.stdout == "(32, 'sm_90a') (64, 'sm_90a')\nbundle 0\n"
    checks = command("doctor", "--bundle", "k.bundle", "--json")["checks"]
    assert {check["status"] for check in checks} == {"ok"}


@pytest.mark.gpu
def test_a_cold_miss_during_capture_works(python, command, write, scale_cu):
    command("prebuild", write("k.toml", manifest([64], ["sm_90"])))
    assert python("-c", CAPTURE).stdout == "compiled 2\n"


@pytest.mark.gpu
def test_an_operator_call_is_recorded_though_its_plan_is_cached(command, tmp_path):
    import jitcache
    from support.decode_cases import make_case

    arguments = make_case([5, 70]).arguments
    jitcache.ops.decode_attention(**arguments)
    with jitcache.record("run.jsonl"):
        jitcache.ops.decode_attention(**arguments)
    assert json.loads((tmp_path / "run.jsonl").read_text())["name"] == "decode_attention"
    assert "1 in k.bundle" in command("prebuild", "run.jsonl", "--bundle", "k.bundle")


def test_preload_takes_each_variants_best_target(tmp_path, monkeypatch):
    held = {"a": [(1, "sm_90"), (2, "sm_90"), (3, "sm_80")], "b": [(1, "sm_90a")]}
    for name, builds in held.items():
        write_bundle(tmp_path / name, [sample(number, arch=arch) for number, arch in builds])
    monkeypatch.setattr(preload, "current_archs", lambda: ("sm_90a", "sm_90"))
    monkeypatch.setattr(preload, "current_device", lambda: 0)
    monkeypatch.setattr(preload, "Module", lambda cubin, _: SimpleNamespace(cubin=cubin))
    loaded = Registry(bundles=[tmp_path / "a", tmp_path / "b"]).preload()
    assert sorted((it.params["N"], it.arch) for it in loaded) == [(1, "sm_90a"), (2, "sm_90")]


@pytest.mark.parametrize(
    ("status", "version", "message"),
    [
        ("INVALID_IMAGE", 12040, r"NVRTC 13\.0\.88, and the driver is for CUDA 12\.4: upgrade"),
        ("INVALID_IMAGE", 13010, r"NVRTC 13\.0\.88, and the driver is for CUDA 13\.1$"),
        ("STREAM_CAPTURE_UNSUPPORTED", 13010, r"jitcache\.preload\(\)"),
    ],
)
def test_a_refused_cubin_names_both_versions(status, version, message, monkeypatch):
    refusing = SimpleNamespace(
        cuModuleLoadData=lambda *_: (SimpleNamespace(name=f"CUDA_ERROR_{status}"), None),
        cuGetErrorString=lambda _: (0, b"refused"),
        cuDriverGetVersion=lambda: (0, version),
    )
    monkeypatch.setattr(driver, "api", lambda: refusing)
    monkeypatch.setattr(driver, "context_on", nullcontext)
    monkeypatch.setattr(driver, "capability", lambda _: (8, 0))
    with pytest.raises(DriverError, match=message):
        Module(sample(1, toolchain="NVRTC 13.0.88"), 0)

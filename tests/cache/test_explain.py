"""Every miss is explained, alike by CacheMiss, `why` and `prebuild --check`."""

import logging

import pytest

from jitcache import CacheMiss, Kernel, Registry, Stats
from support.deployment import PARAMS, SCALE, manifest

MANIFEST = """
archs = "sm_80"
[[kernel]]
source = "k.cu"
entry = "k<{N}>"
defines = { UNROLL = 2, TWICE = "2 * {N}" }
constants = { block = "32" }
options = ["--fmad=false"]
matrix = { N = [1, 2] }
"""
SOURCE = """
#include "sub/near.cuh"
#if __has_include("optional.cuh")
#endif
#define NAMED "computed.cuh"
#include NAMED
template <int N, int M = 0> __global__ void k() {}
"""
CHANGES = {
    "header sub/near.cuh has changed": ("sub/near.cuh", "1", "2"),
    "header computed.cuh has changed": ("computed.cuh", "1", "2"),
    "header optional.cuh is new": ("optional.cuh", "", "// new"),
    "the source k.cu has changed": ("k.cu", "{}", "{ }"),
    "option -G is set here, and not set there": ("k.toml", '["--fmad', '["-G", "--fmad'),
    "define UNROLL is 4 here, and 2 there": ("k.toml", "UNROLL = 2", "UNROLL = 4"),
    "the entry is k<2, 1> here, and k<2> there": ("k.toml", "{N}>", "{N}, 1>"),
    "the constants differ: here they are {'block': '64'}": ("k.toml", '"32"', '"64"'),
    "the architecture is sm_90a here, and sm_80 there": ("k.toml", "sm_80", "sm_90a"),
    "parameter N is 3 here, and 1 there": ("k.toml", "1, 2]", "1, 3]"),
    "no kernel named kk is stored; did you mean k?": ("k.toml", "entry", 'name = "kk"\nentry'),
}


@pytest.fixture
def project(write, command):
    for name, text in {"k.cu": SOURCE, "sub/near.cuh": "// 1", "computed.cuh": "// 1"}.items():
        write(name, text)
    command("prebuild", write("k.toml", MANIFEST), "--bundle", "k.bundle")


@pytest.mark.parametrize("difference", CHANGES)
def test_each_difference_is_named(difference, project, command, write, tmp_path):
    from jitcache.build.inputs import gather

    name, old, new = CHANGES[difference]
    path = tmp_path / name
    write(name, (path.read_text() if path.exists() else "").replace(old, new))
    if "parameter" in difference:  # leave one nearest
        command("prune", "--bundle", "k.bundle", "--param", "N=2")
    checked = command("prebuild", "k.toml", "--bundle", "k.bundle", "--check", "--json", expect=1)
    assert checked["failures"][-1]["differences"] == [difference]
    assert difference in command("why", "k.toml", "--bundle", "k.bundle")
    if "kk" not in difference:  # by source, a new name still hits
        variant = gather([tmp_path / "k.toml"]).variants[-1]
        registry = Registry("empty", bundles="k.bundle", frozen=True)
        with pytest.raises(CacheMiss) as miss:
            registry._get(variant.template, variant.params, [variant.arch])
        assert miss.value.differences == [difference] and difference in str(miss.value)


def test_another_compiler_matters_to_the_cache_alone(project, command, monkeypatch, nvrtc):
    same = command("ls", "--json")[0]["toolchain"].startswith(f"NVRTC {nvrtc}")
    monkeypatch.setenv("JITCACHE_NVRTC", str(nvrtc))
    (verdict,) = command("why", "k.toml", "N=1", "--json")
    assert verdict["status"] == ("current" if same else "stale")
    assert same or verdict["differences"][0].startswith(f"the compiler is NVRTC {nvrtc}.")
    command("prebuild", "k.toml", "--bundle", "k.bundle", "--check")


def test_check_builds_nothing_and_reads_every_byte(project, command, write, tmp_path):
    check = ("prebuild", "k.toml", "--bundle", "k.bundle", "--check")
    good = (tmp_path / "k.bundle").read_bytes()
    write("k.toml", MANIFEST.replace("1, 2]", "1, 5]"))
    report = command(*check, "--json", expect=1)
    assert [report[count] for count in ("compiled", "cached", "failed", "unlisted")] == [0, 1, 1, 1]
    assert len(command("ls", "--json")) == 2 and (tmp_path / "k.bundle").read_bytes() == good

    write("k.toml", MANIFEST.replace("1, 2]", "1]"))
    assert "1 current, 0 not, in k.bundle, which holds 1 more" in command(*check)
    write("k.bundle", good[:-1] + b"?")
    assert "k.bundle is damaged" in command(*check, expect=1)
    write("k.bundle", good)
    (tmp_path / "k.cu").unlink()
    assert "source was not at hand" in command(*check, expect=1)


def test_why_by_name(project, command):
    assert "hits: key" in command("why", "k", "N=1", "--arch", "8.6")
    (verdict,) = command("why", "k", "N=1", "--arch", "90", "--bundle", "k.bundle", "--json")
    assert verdict["differences"] == ["the architecture is sm_90 here, and sm_80 there"]
    assert (verdict["status"], verdict["nearest"]["params"]) == ("missing", {"N": 1})
    with pytest.raises(CacheMiss, match="parameter M is 1 here, and not set there"):
        Registry(bundles="k.bundle").lookup("k", arch="sm_80", N=1, M=1)
    assert "write it like BLOCK=256" in command("why", "k", "N", "--arch", "80", expect=2)


def test_counters_and_the_log(command, write, scale_cu, new_registry, caplog):
    command("prebuild", write("k.toml", manifest([1])), "--bundle", "k.bundle")
    command("prebuild", write("k.toml", manifest([2])))
    registry = new_registry(bundles="k.bundle")
    caplog.set_level(logging.INFO, "jitcache")
    for block in (1, 2, 3, 3):
        Kernel(scale_cu, SCALE, registry=registry).compile(**PARAMS | {"BLOCK": block})
    with pytest.raises(CacheMiss):
        registry.lookup("absent", arch="sm_80")

    stats = registry.stats()
    hits = {"memory": 1, "bundle": 1, "disk": 1, "remote": 0}
    assert stats == Stats(hits, 1, 0, 1, stats.compile_seconds, stats.saved_seconds)
    assert stats.compile_seconds > 0 and stats.saved_seconds > 0
    assert "compiling scale(BLOCK=3" in caplog.text and "parameter BLOCK is 3 here" in caplog.text
    kept = command("stats", "--json")
    assert (kept["hits"], kept["compiles"], kept["misses"]) == (hits, 3, 1)
    assert kept["saved_seconds"] == pytest.approx(stats.saved_seconds, abs=0.002)
    assert "memory=1 bundle=1 disk=1" in command("stats")

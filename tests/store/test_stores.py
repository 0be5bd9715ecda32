"""The disk cache, bundles, frozen mode and lookup by name."""

import os
import pickle
import re
import sqlite3

import pytest

from jitcache import BundleError, CacheMiss, Kernel, Registry, UsageError
from jitcache.arch import compatible_archs
from jitcache.store.bundle import Bundle, write_bundle
from jitcache.store.database import Database

SCALE = "scale<{T}, {BLOCK}>"
PARAMS = {"arch": "sm_90a", "T": "float", "BLOCK": 32}


@pytest.fixture
def cubins(scale_cu):
    kernel = Kernel(scale_cu, SCALE)
    return [kernel.compile(**{**PARAMS, "BLOCK": block}) for block in (32, 64, 128)]


@pytest.fixture
def bundle(cubins, tmp_path):
    write_bundle(tmp_path / "k.bundle", cubins)
    return tmp_path / "k.bundle"


def test_a_bundle_serves_by_source_and_by_name(bundle, cubins, scale_cu, new_registry, tmp_path):
    registry = new_registry(bundles=bundle, frozen=True)
    by_source = Kernel(scale_cu, SCALE, name="renamed", registry=registry).compile(**PARAMS)
    by_name = registry.lookup("scale", **PARAMS).cubin
    assert by_source.origin == by_name.origin == "bundle"
    assert by_source.data == by_name.data == cubins[0].data
    assert not (tmp_path / "cache").exists()


def test_a_bundle_matches_whichever_compiler_is_there(bundle, scale_cu, new_registry, nvrtc):
    registry = new_registry(bundles=bundle, nvrtc=nvrtc)
    assert Kernel(scale_cu, SCALE, registry=registry).compile(**PARAMS).origin == "bundle"


def test_a_bundle_serves_a_kernel_whose_source_is_gone(bundle, scale_cu, new_registry):
    scale_cu.unlink()
    registry = new_registry(bundles=bundle, frozen=True)
    assert Kernel(scale_cu, SCALE, registry=registry).compile(**PARAMS).origin == "bundle"
    with pytest.raises(CacheMiss, match="is not there"):
        Kernel(scale_cu, SCALE, options=["-G"], registry=registry).compile(**PARAMS)


def test_frozen_misses_raise(bundle, scale_cu, new_registry):
    kernel = Kernel(scale_cu, SCALE, registry=new_registry(bundles=bundle, frozen=True))
    with pytest.raises(CacheMiss, match=r"scale\(BLOCK=7, T=float32\) for sm_90a .*k\.bundle"):
        kernel.compile(**{**PARAMS, "BLOCK": 7})
    scale_cu.write_text(scale_cu.read_text() + "// edited\n")
    with pytest.raises(CacheMiss, match=r"the source scale\.cu has changed"):
        kernel.compile(**PARAMS)


def test_frozen_reads_the_disk_cache(scale_cu, new_registry):
    Kernel(scale_cu, SCALE, registry=new_registry()).compile(**PARAMS)
    frozen = Kernel(scale_cu, SCALE, registry=new_registry(frozen=True))
    assert frozen.compile(**PARAMS).origin == "disk"


def test_lookup_without_bundles_gives_the_latest_build(scale_cu, new_registry):
    with pytest.raises(CacheMiss, match="lookup never compiles"):
        new_registry().lookup("scale", **PARAMS)
    original = scale_cu.read_text()
    for text in (original, original.replace("a *", "a +"), original):
        scale_cu.write_text(text)
        built = Kernel(scale_cu, SCALE, registry=new_registry()).compile(**PARAMS)
        assert new_registry().lookup("scale", **PARAMS).cubin.data == built.data


def test_the_environment_sets_up_the_default_registry(bundle, cubins, tmp_path, python):
    write_bundle(tmp_path / "first.bundle", cubins[2:])
    script = f"""
import sys, jitcache
print(jitcache.lookup("scale", **{PARAMS}).cubin.origin)
try:
    jitcache.Kernel("scale.cu", "{SCALE}").compile(arch="sm_80", T="int", BLOCK=1)
except jitcache.CacheMiss:
    print("miss", "nvrtc" in open("/proc/self/maps").read())
"""
    paths = os.pathsep.join(["first.bundle", str(bundle)])
    result = python("-c", script, JITCACHE_BUNDLE=paths, JITCACHE_FROZEN=1)
    assert result.stdout.split() == ["bundle", "miss", "False"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("JITCACHE_FROZEN", "maybe"),
        ("JITCACHE_COMPILE_TIMEOUT", "-1"),
        ("JITCACHE_COMPILE_MEMORY", "0"),
        ("JITCACHE_MAX_SIZE", "1,5GB"),
        ("JITCACHE_HOST", "../other"),
    ],
)
def test_bad_settings_are_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=name):
        Registry()


def test_bundles_are_reproducible_and_whole(bundle, cubins, tmp_path):
    write_bundle(tmp_path / "again.bundle", [*reversed(cubins), cubins[0]])
    assert (tmp_path / "again.bundle").read_bytes() == bundle.read_bytes()
    assert {cubin.to_bytes() for cubin in Bundle(bundle)} == {cubin.to_bytes() for cubin in cubins}


def test_two_kernels_of_one_name_are_refused(bundle, cubins, scale_cu):
    before = bundle.read_bytes()
    twin = Kernel(scale_cu, SCALE, options=["--use_fast_math"]).compile(**PARAMS)
    with pytest.raises(BundleError, match="another name"):
        write_bundle(bundle, [*cubins, twin])
    assert bundle.read_bytes() == before


def test_damage_anywhere_in_a_bundle_is_refused(bundle):
    good = bundle.read_bytes()
    flips = (good[:i] + bytes([good[i] ^ 4]) + good[i + 1 :] for i in range(0, len(good), 7))
    for damaged in (*flips, b"", good[:20], good[:-1], good + b"\0"):
        bundle.write_bytes(damaged)
        with pytest.raises(BundleError, match=r"k\.bundle"):
            list(Bundle(bundle))


def test_a_missing_bundle_is_named(tmp_path):
    with pytest.raises(BundleError, match=r"cannot open bundle .*absent"):
        Registry(bundles=tmp_path / "absent")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("damage", ["truncated", "pickled"])
def test_a_damaged_disk_entry_is_rebuilt(damage, scale_cu, new_registry, tmp_path):
    def build():
        return Kernel(scale_cu, SCALE, registry=new_registry()).compile(**PARAMS)

    good = build()
    raw, pickled = 1, 4
    row = (
        (raw, good.to_bytes()[:-9])
        if damage == "truncated"
        else (pickled, pickle.dumps(Trap(tmp_path / "ran")))
    )
    with sqlite3.connect(tmp_path / "cache/cache.db") as database:
        database.execute("UPDATE Cache SET mode = ?, value = ?", row)
    assert [(cubin.origin, cubin.data) for cubin in (build(), build())] == [
        ("compiled", good.data),
        ("disk", good.data),
    ]
    assert not (tmp_path / "ran").exists()


def test_compatible_architectures():
    assert compatible_archs(9, 0) == ("sm_90a", "sm_90")
    assert compatible_archs(8, 6)[0] == "sm_86" and compatible_archs(8, 6)[-1] == "sm_80"
    blackwell = set(compatible_archs(10, 3))
    assert {"sm_103a", "sm_100f", "sm_100"} <= blackwell and "sm_100a" not in blackwell


def test_sql_parameters_are_plain(scale_cu, new_registry, command, monkeypatch):
    """Python 3.12.3 takes `?1` for a name, and warns if it is given a sequence."""
    queries, select = set(), Database.select
    monkeypatch.setattr(Database, "select", lambda *call: queries.add(call[1]) or select(*call))
    Kernel(scale_cu, SCALE, registry=new_registry()).compile(**PARAMS)
    assert new_registry().lookup("scale", **PARAMS).cubin.origin == "disk"
    command("verify")
    assert queries and not re.search(r"[?:@$]\w", " ".join(queries))

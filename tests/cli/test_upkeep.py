"""`ls`, `show`, `merge`, `verify`, `stats`, `prune` and `doctor`, on caches and bundles."""

import sqlite3
from pathlib import Path

import pytest

from jitcache import CacheMiss, Kernel, Registry
from jitcache.cli.doctor import Gpu, _bundle
from jitcache.store.bundle import Bundle, write_bundle
from jitcache.store.disk import DiskStore
from jitcache.store.usage import UsageLog
from support.deployment import PARAMS, SCALE, manifest, sample

STORES = pytest.mark.parametrize("store", [(), ("--bundle", "k.bundle")], ids=["cache", "bundle"])


@pytest.fixture
def disk(command, tmp_path):
    """Six variants of 100 kB, stored in the order of N; k.bundle holds them too."""
    disk = DiskStore(tmp_path / "cache", 2**30)
    names, archs = ["gemm", "norm", "norm_add"] * 2, ["sm_80"] * 3 + ["sm_90a"] * 3
    cubins = [sample(n, name=names[n], arch=archs[n], data=bytes([n]) * 100_000) for n in range(6)]
    for cubin in cubins:
        disk.put(cubin.key, cubin, 1.0)
    write_bundle("k.bundle", cubins)
    return disk


def numbers(entries):
    return sorted(entry["params"]["N"] for entry in entries)


@STORES
@pytest.mark.parametrize(
    ("filters", "selected"),
    [
        (["--name", "norm"], [1, 4]),
        (["--name", "norm*", "--arch", "9.0a"], [4, 5]),
        (["--param", "N=3"], [3]),
        (["--name", "absent"], []),
    ],
)
def test_ls_and_prune_select_alike(filters, selected, store, disk, command):
    assert numbers(command("ls", *filters, *store, "--json")) == selected
    assert f"would remove {len(selected)}" in command("prune", *filters, *store, "--dry-run")
    assert len(command("ls", *store, "--json")) == 6
    assert numbers(command("prune", *filters, *store, "--json")["entries"]) == selected
    assert numbers(command("ls", *store, "--json")) == sorted({*range(6)} - {*selected})


def test_prune_by_size_keeps_the_recently_used(disk, command):
    UsageLog(disk.folder).add("disk", key=disk.entries()[-1].key)
    assert numbers(command("prune", "--max-size", "400kB", "--json")["entries"]) == [1, 2, 3]
    assert disk.size() <= 400_000
    assert command("prune", "--max-size", "1GB", "--json")["removed"] == 0
    assert numbers(command("prune", "--max-size", 0, "--name", "gemm", "--json")["entries"]) == [0]


def test_prune_by_age_counts_from_the_last_use(disk, command):
    with sqlite3.connect(disk.folder / "cache.db") as database:
        database.execute("UPDATE Cache SET store_time = store_time - 10 * 86400")
    UsageLog(disk.folder).add("disk", key=disk.entries()[-1].key)
    assert command("prune", "--older-than", "2w", "--json")["removed"] == 0
    assert numbers(command("prune", "--older-than", "7d", "--json")["entries"]) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prune"], "say what to remove"),
        (["prune", "--older-than", "30"], "an age such as"),
        (["prune", "--max-size", "lots"], "a size such as"),
        (["prune", "--max-size", "1GB", "--bundle", "k.bundle"], "keeps no times"),
        (["show", "gemm", "--extract", "out"], "2 variants match"),
        (["prebuild", "k.bundle", "--bundle", "k.bundle"], "would replace the input"),
        (["merge", "k.bundle", "-o", "cache"], "is a folder"),
    ],
)
def test_wrong_use_changes_nothing(arguments, message, disk, command):
    assert message in command(*arguments, expect=2)
    assert len(disk.entries()) == len(Bundle("k.bundle")) == 6


@STORES
def test_show_gives_the_log_and_the_cubin(store, disk, command):
    assert "ptxas info" in command("show", "gemm", "--arch", "80", *store, "--extract", "k.cubin")
    assert Path("k.cubin").read_bytes() == bytes(100_000)
    assert "did you mean gemm?" in command("show", "gem", *store, expect=1)


def test_stats_of_a_bundle(disk, command):
    (held,) = command("stats", "--bundle", "k.bundle", "--json")["bundles"]
    assert (held["entries"], held["archs"]) == (6, {"sm_80": 3, "sm_90a": 3})
    assert held["kernels"] == command("stats", "--json")["cache"]["kernels"]


@pytest.mark.parametrize(("needle", "left"), [(b"\x03" * 64, 5), (b"SQLite format", 0)])
def test_verify_finds_and_repairs(needle, left, disk, command):
    assert "ok, 6 sound entries" in command("verify")
    path = disk.folder / "cache.db"
    path.write_bytes(path.read_bytes().replace(needle, b"?" * len(needle), 1))
    assert "DAMAGED" in command("verify", expect=1)
    assert "verify --repair" in command("doctor", expect=1)
    assert "repaired" in command("verify", "--repair")
    assert command("verify", "--json")["stores"][0]["entries"] == left


def test_verify_names_each_bad_bundle(disk, command, write, monkeypatch):
    good = Path("k.bundle").read_bytes()
    write("flipped.bundle", good[:-1] + b"?")
    write("newer.bundle", good[:8] + b"\x09" + good[9:])
    monkeypatch.setenv("JITCACHE_BUNDLE", "k.bundle:flipped.bundle:newer.bundle")
    faults = [store["faults"] for store in command("verify", "--json", expect=1)["stores"]]
    assert faults[0] == faults[3] == [] and "flipped.bundle is damaged" in faults[1][0]
    assert "newer.bundle has format 9" in faults[2][0]


def test_merged_bundles_are_the_bundle_of_all(command, write, scale_cu):
    write("k.toml", manifest())
    for name, archs in {"a": "sm_80", "b": "sm_90a", "all": "sm_80,sm_90a"}.items():
        command("prebuild", "k.toml", "--arch", archs, "--bundle", name)
    assert command("merge", "b", "a", "b", "-o", "b", "--json")["entries"] == 4
    assert Path("b").read_bytes() == Path("all").read_bytes()

    scale_cu.write_text(scale_cu.read_text() + "// edited")
    command("prebuild", "k.toml", "--bundle", "edited")
    assert "two different kernels" in command("merge", "all", "edited", "-o", "all", expect=1)
    assert Path("b").read_bytes() == Path("all").read_bytes()


def test_a_merge_keeps_the_older_compilers_build(tmp_path):
    builds = [
        sample(1)._replace(toolchain=f"NVRTC {it}") for it in ("12.10.1", "12.9.86", "13.0.88")
    ]
    for order in (builds, builds[::-1]):
        write_bundle(tmp_path / "k.bundle", order)
        assert [cubin.compiler_version for cubin in Bundle(tmp_path / "k.bundle")] == [(12, 9)]


@pytest.mark.parametrize(
    ("held", "chip", "taken"),
    [
        ("80 86 89", "sm_86", "sm_86"),
        ("80 89", "sm_86", "sm_80"),
        ("80 87", "sm_89", "sm_80"),
        ("86 90", "sm_80", None),
        ("90 90a", "sm_90a", "sm_90a"),
        ("80 90", "sm_90a", "sm_90"),
        ("80 100", "sm_90a", None),
        ("90a 100 100f 100a", "sm_103a", "sm_100f"),
        ("90a 100a 120f", "sm_103a", None),
        ("100f", "sm_101a", None),
        ("100f 120a 120", "sm_121a", "sm_120"),
    ],
)
def test_lookup_takes_the_best_compatible_target(held, chip, taken, tmp_path):
    paths = [tmp_path / arch for arch in held.split()]
    for path in paths:
        write_bundle(path, [sample(1, arch=f"sm_{path.name}")])
    registry = Registry(bundles=paths)
    if taken:
        assert registry.lookup("k", arch=chip, N=1).cubin.arch == taken
    else:
        with pytest.raises(CacheMiss, match=f"the architecture is {chip} here"):
            registry.lookup("k", arch=chip, N=1)


def test_a_device_takes_a_bundles_older_target_by_source(command, write, scale_cu, monkeypatch):
    command("prebuild", write("k.toml", manifest([32], [80, 89, 90])), "--bundle", "k.bundle")
    monkeypatch.setattr("jitcache.kernel.current_archs", lambda: ("sm_86", "sm_80"))
    kernel = Kernel(scale_cu, SCALE, registry=Registry(bundles="k.bundle", frozen=True))
    assert kernel.compile(**PARAMS | {"arch": None}).arch == "sm_80"


def findings(command, *arguments, expect=0):
    checks = command("doctor", *arguments, "--json", expect=expect)["checks"]
    return {it["check"]: f"{it['status']}: {it['detail']}; {it['fix']}" for it in checks}


def test_doctor_on_a_healthy_machine(disk, command):
    found = findings(command, "--bundle", "k.bundle")
    assert found.pop("driver").startswith(("ok", "note"))
    assert found.keys() == {"settings", "compiler", "headers", "cache", "bundle"}
    assert all(text.startswith("ok") for text in found.values())


@pytest.mark.parametrize(
    ("name", "value", "check", "advice"),
    [
        ("JITCACHE_MAX_SIZE", "big", "settings", "correct or unset it"),
        ("JITCACHE_DIR", "/dev/null/cache", "cache", "set JITCACHE_DIR"),
        ("JITCACHE_BUNDLE", "absent", "bundle", "jitcache prebuild"),
        ("JITCACHE_COMPILE_MEMORY", "1MB", "compiler", "JITCACHE_COMPILE_MEMORY"),
    ],
)
def test_doctor_says_how_to_mend(name, value, check, advice, command, monkeypatch):
    monkeypatch.setenv(name, value)
    text = findings(command, expect=1)[check]
    assert text.startswith("problem") and advice in text


def test_doctor_with_no_headers(command, monkeypatch):
    toolchain = Registry()._tiers.toolchain
    bare = type(toolchain)(toolchain.library, toolchain.version, (), "NVRTC (no headers)")
    monkeypatch.setattr("jitcache.cache.tiers.find_toolchain", lambda _: bare)
    text = findings(command, expect=1)["headers"]
    assert "cuda_fp16.h" in text and "pip install" in text


@pytest.mark.parametrize(
    ("gpu", "advice"),
    [(Gpu(("sm_75",), (13, 0)), "--arch sm_75"), (Gpu(("sm_80",), (11, 8)), "11.8")],
)
def test_doctor_holds_a_bundle_against_the_gpu(gpu, advice, disk):
    finding = _bundle("k.bundle", gpu)
    assert finding.status == "problem" and advice in finding.detail + finding.fix

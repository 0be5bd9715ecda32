"""What release ea2a8b9 wrote still opens and serves, unless it may be wrong."""

import shutil

import pytest

from jitcache import CacheMiss, Kernel, Registry
from jitcache.store.bundle import Bundle
from jitcache.store.remote import Remote
from support import ROOT

DOUBTS = {
    "macro": "its key does not cover how value.h was found",
    "probe": "probe.cu names a header by a macro",
    "own_math": "a stand-in may have taken the place of math.h",
    "pre_include": "its key does not cover what an option includes",
    "ndebug": "NDEBUG among the defines had no effect",
    "literal": "a float constant was cut to an integer",
    "named_float": "the constant HALF may be a float",
    "unlinked": "it was left unlinked",
}
NAMES = sorted(["plain", *DOUBTS])
CHECK = ("prebuild", "project/kernels.toml", "--bundle", "bundle", "--check", "--json")


@pytest.fixture(autouse=True)
def released(tmp_path, command):
    shutil.copytree(ROOT / "tests/released/ea2a8b9", tmp_path, dirs_exist_ok=True)


def plain(source="project/plain.cu", **keywords):
    registry = Registry("empty", bundles="bundle", frozen=True)
    keywords = {"name": "plain", "include_dirs": "project/inc", "constants": {"v": "V"}} | keywords
    return Kernel(source, "k", registry=registry, **keywords).compile(arch="sm_80")


@pytest.mark.parametrize("store", [(), ("--bundle", "bundle")], ids=["cache", "bundle"])
def test_they_list_verify_and_serve_by_name(store, command):
    assert [entry["name"] for entry in command("ls", *store, "--json")] == NAMES
    assert command("verify", *store, "--json")["stores"][0]["entries"] == len(NAMES)
    registry = Registry(bundles=store[1:], frozen=True)
    assert registry.lookup("plain", arch="sm_80").cubin.constants == {"v": 11}


def test_a_rewritten_bundle_has_the_same_bytes(command, tmp_path):
    command("merge", "bundle", "bundle", "-o", "copy")
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "bundle").read_bytes()


@pytest.mark.parametrize("keywords", [{}, {"name": "renamed"}, {"source": "absent.cu"}])
def test_the_bundle_serves_plain_includes(keywords):
    cubin = plain(**keywords)
    assert (cubin.origin, cubin.constants) == ("bundle", {"v": 11})


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("inc/far.h", "header inc/far.h has changed"),
        ("far.h", "header inc/far.h has changed"),
        ("optional.h", "other headers are reached now"),
        ("inc/cuda/std/cstdint", "replaces one of CUDA's"),
    ],
)
def test_an_edit_misses(name, reason, write):
    write(f"project/{name}", "#define FAR 20")
    with pytest.raises(CacheMiss, match=reason):
        plain()


def test_an_entry_that_may_be_wrong_is_stale_with_the_reason(command):
    report = command(*CHECK, expect=1)
    reasons = {failure["name"]: failure["differences"] for failure in report["failures"]}
    assert report["cached"] == 1 and reasons.keys() == DOUBTS.keys()
    for name, (reason,) in reasons.items():
        assert reason.startswith("an earlier release") and DOUBTS[name] in reason


def test_a_wrong_recipe_misses_without_its_source_too():
    with pytest.raises(CacheMiss, match=DOUBTS["ndebug"]):
        plain("absent.cu", name="ndebug", defines={"NDEBUG": 1})


def test_the_cache_and_the_remote_take_new_builds_beside_their_own(command, tmp_path, monkeypatch):
    (verdict,) = command("why", "project/kernels.toml", "--name", "plain", "--json")
    assert "does not say where each header was found" in verdict["differences"][0]
    old = [path.name for path in (tmp_path / "remote").glob("v1/*/*")]
    monkeypatch.setenv("JITCACHE_REMOTE", "remote")
    assert command("prebuild", "project/record.jsonl", "--bundle", "new", "--json")["failed"] == 0

    values = {cubin.name: cubin.constants["v"] for cubin in Bundle("new")}
    assert [values[name] for name in ("plain", "own_math", "literal")] == [11, 2, 0.5]
    assert len(command("ls", "--json")) == 2 * len(NAMES)
    remote = Remote(str(tmp_path / "remote"), read_only=True, timeout=60)
    assert sorted(remote.get(key).cubin.name for key in old) == NAMES


def test_a_merge_prefers_the_new_build_of_the_same_kernel(command):
    command("prebuild", "project/kernels.toml", "--bundle", "new")
    command("prune", "--bundle", "bundle", "--name", "[!p]*")
    command("merge", "bundle", "new", "-o", "bundle")
    assert command(*CHECK)["cached"] == len(NAMES)

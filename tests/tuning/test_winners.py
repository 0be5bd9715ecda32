"""Winners in the caches, records and bundles. Compiles are real, and the GPU's part is played."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import jitcache
from jitcache import Kernel, Registry, UsageError
from jitcache.store.bundle import Bundle
from jitcache.tuning import search

SOURCE = """
#include "shared.h"
#if WIDTH == 4
#include "of_a_loser.h"
#endif
template <class T> __global__ void k(T* y, const T* x, int n) { static_assert(WIDTH != 3); }
"""
CANDIDATES = [
    {"WIDTH": 1, "block": 32},
    {"WIDTH": 1, "block": (32, 2), "options": ["-maxrregcount=32"]},
    {"WIDTH": 3, "block": 96},
    {"WIDTH": 4, "block": 128, "blocks": 2},
]


@pytest.fixture
def gpu(fake_gpu, write):
    """The candidate whose grid is `fastest` takes the least time."""
    for name, text in {"k.cu": SOURCE, "shared.h": "", "of_a_loser.h": ""}.items():
        write(name, text)
    fake_gpu.fastest = 4
    fake_gpu.microseconds = lambda launch: 1.0 if launch.grid[0] == fake_gpu.fastest else 2.0
    return fake_gpu


@pytest.fixture
def tuner(gpu, tmp_path, command):
    def make(cache="cache", source="k.cu", candidates=CANDIDATES, **settings):
        registry = Registry(tmp_path / cache, **settings)
        kernel = Kernel(source, "k<{T}>", defines={"WIDTH": "{WIDTH}"}, registry=registry)
        return jitcache.autotune(kernel, candidates, key="size", grid=grid)

    return make


def grid(values, y, x, n):
    block = values["block"]
    return n // (block if isinstance(block, int) else block[0] * block[1])


@pytest.fixture
def run(tuner, gpu):
    """Launches as a new process would. Returns the number of the candidate, and where it was."""

    def launch(*args, size=256, **keywords):
        function = tuner(*args, **keywords).specialize(T="float", size=size)
        function(*torch.zeros(2, 256), 256)
        return {8: 0, 4: 1, 2: 3}[gpu.launches[-1].grid[0]], function.cubin.origin

    return launch


def test_each_problem_and_gpu_is_tuned_once(run, gpu):
    assert [run(), run(), gpu.searches] == [(1, "disk"), (1, "disk"), 1]
    assert gpu.launches[-1].cubin.options == ["-maxrregcount=32"]
    gpu.fastest = 2
    assert [run(size=512)[0], run()[0], gpu.searches] == [3, 1, 2]
    assert run(candidates=CANDIDATES[::3])[0] == 3
    gpu.model = "H200"
    assert [run()[0], gpu.searches] == [3, 4]


@pytest.mark.parametrize("name", ["k.cu", "shared.h", "of_a_loser.h"])
def test_an_edit_makes_it_stale_and_undoing_it_does_not(name, run, gpu, tmp_path):
    run()
    before, gpu.fastest = (tmp_path / name).read_text(), 2
    (tmp_path / name).write_text(before + "// edited")
    assert run()[0] == 3
    (tmp_path / name).write_text(before)
    assert (run()[0], gpu.searches) == (1, 2)


def test_threads_tune_once(run, gpu):
    with ThreadPoolExecutor(3) as pool:
        [*pool.map(lambda _: run(), range(3))]
    assert gpu.searches == 1


def test_nodes_that_race_choose_alike(run, gpu, monkeypatch, tmp_path):
    def overtaken(entrants, measure, real=search.rank):
        monkeypatch.setattr(search, "rank", real)
        monkeypatch.setattr(search, "_one_at_a_time", threading.Lock())
        assert run("quick", remote="remote")[0] == 1
        gpu.fastest = 2
        return real(entrants, measure)

    monkeypatch.setattr(search, "rank", overtaken)
    assert run("slow", remote="remote") == (1, "remote")
    assert [run("slow"), run("third", remote="remote", frozen=True)] == [(1, "disk"), (1, "remote")]
    assert gpu.searches == 2


def test_frozen_or_capturing_it_takes_the_default(run, tuner, gpu):
    function, args = tuner().specialize(T="float", size=256), (*torch.zeros(2, 256), 256)
    gpu.stream, gpu.capturing = 7, True
    function(*args)
    function.bind(*args)()
    gpu.capturing = False
    assert [it.grid[0] for it in gpu.launches] == [8, 8]
    assert [run(frozen=True)[0], gpu.searches] == [0, 0]
    function(*args)
    function(*args[:2], 512)
    assert [it.grid[0] for it in gpu.launches[-2:]] == [4, 8]
    assert function.candidate["block"] == [32, 2]


def test_a_record_brings_the_winner_and_the_default_into_a_bundle(run, gpu, command, monkeypatch):
    run(record="run.jsonl")
    monkeypatch.setenv("JITCACHE_DIR", "builder")
    assert command("prebuild", "run.jsonl", "--bundle", "b", "--json")["failed"] == 0
    assert sorted(it.options for it in Bundle("b")) == [[], ["-maxrregcount=32"]]
    assert command("prebuild", "run.jsonl", "--bundle", "b", "--check", "--json")["unlisted"] == 0
    for source in ("k.cu", "absent.cu"):
        frozen = {"cache": "empty", "source": source, "bundles": "b", "frozen": True}
        assert [run(**frozen), run(**frozen, size=1)] == [(1, "bundle"), (0, "bundle")]
    assert gpu.searches == 1

    assert "T=float32 size=256 on H100  WIDTH=1 block=32,2" in command("ls", "--bundle", "b")
    for args in (("show", "k", "--param", "size=256"), ("why", "k", "T=float", "size=256")):
        text = command(*args, "--bundle", "b")
        assert "options=-maxrregcount=32  winner" in text and "static assertion failed" in text
    assert "no winner is stored" in command("why", "k", "T=float", "size=1", "--bundle", "b")
    assert "has a winner on H100, in disk" in command("why", "run.jsonl")


def test_a_stale_winner_is_left_out_until_it_is_tuned_again(run, gpu, command, write):
    run(record="run.jsonl")
    write("of_a_loser.h", "// edited")
    note = "is left out, since header of_a_loser.h has changed"
    assert note in command("prebuild", "run.jsonl", "--bundle", "b")
    assert not any(it.tuning for it in Bundle("b"))
    assert "is stale" in command("prebuild", "run.jsonl", "--bundle", "b", "--check", expect=1)
    gpu.fastest = 2
    run(record="run.jsonl")
    assert "left out" not in command("prebuild", "run.jsonl", "--bundle", "b")
    assert run("empty", bundles="b", frozen=True) == (3, "bundle")


def test_bundles_that_chose_differently_merge_in_either_order(run, gpu, command, tmp_path):
    for node, gpu.fastest in {"a": 4, "b": 2}.items():
        run(record=f"{node}.jsonl", cache=node)
        command("prebuild", f"{node}.jsonl", "--bundle", f"{node}.bundle")
    command("merge", "a.bundle", "b.bundle", "-o", "ab")
    command("merge", "b.bundle", "a.bundle", "-o", "ba")
    assert (tmp_path / "ab").read_bytes() == (tmp_path / "ba").read_bytes()


def test_a_malformed_winner_is_a_fault_of_its_line(run, command, tmp_path):
    run(record="run.jsonl")
    default, winner = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    winner["winner"]["tuning"]["winner"] = 9
    (tmp_path / "run.jsonl").write_text("\n".join(map(json.dumps, (default, winner))))
    assert "line 2: its winner is malformed" in command("prebuild", "run.jsonl", expect=1)


def test_no_malformed_table_of_timings_reaches_a_bundle(run, command, tmp_path):
    run(record="run.jsonl")
    default, line = (tmp_path / "run.jsonl").read_text().splitlines()
    for old, new in [
        ('"microseconds": 1.0', '"microseconds": "fast"'),
        ('"dropped": null', '"dropped": 1'),
        ('"runs"', '"turns"'),
        ('"winner": 1', '"winner": -1'),
        ('"size": 256', '"size": {}'),
    ]:
        (tmp_path / "run.jsonl").write_text(f"{default}\n{line.replace(old, new)}")
        assert "line 2: " in command("prebuild", "run.jsonl", "--bundle", "b", expect=1)
        assert not any(it.tuning for it in Bundle("b"))


def test_a_winner_of_another_target_is_left_out_with_a_note(run, command):
    run(record="run.jsonl")
    assert "left out, since it was tuned for sm_90a" in command(
        "prebuild", "run.jsonl", "--arch", 80
    )
    assert "left out" not in command("prebuild", "run.jsonl", "--arch", "sm_90a")


def test_a_bundle_keeps_a_winner_that_fails_to_build(run, command, monkeypatch):
    run(record="run.jsonl")
    command("prebuild", "run.jsonl", "--bundle", "b")
    monkeypatch.setattr("jitcache.build.batch.build_winners", lambda *_: [jitcache.Error("no")])
    assert "keeps 1 of its earlier" in command("prebuild", "run.jsonl", "--bundle", "b", expect=1)
    assert run("empty", bundles="b", frozen=True) == (1, "bundle")


def test_prune_names_the_winners_that_it_removes(run, command):
    run()
    assert "the winner of k(T=float32 size=256) on H100" in command("prune", "--param", "size=256")
    assert "winner" not in command("ls")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"candidates": None}, "a candidate is a dict"),
        ({"candidates": [{1: 2}]}, "a candidate is a dict"),
        ({"candidates": [{"options": 5}]}, "option"),
        ({"key": len}, "key must be the names"),
        ({"changes": []}, "changes must be a function"),
        ({"rtol": float("nan")}, "rtol must be a number from 0"),
        ({"atol": "small"}, "atol must be a number from 0"),
    ],
)
def test_wrong_keywords_are_named(keywords, message):
    with pytest.raises(UsageError, match=message):
        jitcache.autotune(Kernel("k.cu", "k"), **{"candidates": [{}], "grid": grid, **keywords})


@pytest.mark.parametrize(
    ("candidates", "values", "message"),
    [
        ([], {}, "at least one candidate"),
        ([{"WIDTH": 1, "smen": 4}], {}, "did you mean smem"),
        ([{"WIDTH": 1, "grid": 4}], {}, "cannot set grid"),
        ([{"WIDTH": 1, "options": "-Iinc"}], {}, "use include_dirs"),
        ([{"WIDTH": 1}, {"WIDHT": 2}], {"size": 1}, "WIDTH. has no value"),
        (CANDIDATES, {}, "the key size has no value"),
        (CANDIDATES, {"sise": 1}, "did you mean size"),
        (CANDIDATES, {"size": 1, "WIDTH": 1}, "WIDTH is for the candidates to set"),
    ],
)
def test_slips_are_named(candidates, values, message, tuner):
    with pytest.raises(UsageError, match=message):
        tuner(candidates=candidates).specialize(T="float", **values)


def test_wrong_arguments_are_an_error_and_store_nothing(tuner, gpu):
    with pytest.raises(UsageError, match=r"argument 2 .* holds float16"):
        tuner().specialize(T="float", size=1)(torch.zeros(1), torch.zeros(1).half(), 256)
    assert not gpu.searches

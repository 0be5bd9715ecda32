"""The grouped GEMM's tile, as the autotuner chooses it."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import jitcache
from jitcache import Registry
from jitcache.ops import grouped_gemm
from jitcache.runtime import driver
from jitcache.store.bundle import Bundle
from jitcache.tuning import search
from support.gemm_cases import check, make_case, run


def test_a_winner_serves_its_range_of_rows_from_a_bundle(fake_gpu, monkeypatch, tmp_path):
    """The GPU's part is played: the tile of 32 tokens takes the least time."""
    searches = []

    def time(launches):
        return [1.0 if tile_of(launch) == 32 else 2.0 for launch in launches]

    def trials(*_):
        searches.append(1)
        steps = dict.fromkeys(("learn_from", "start", "finish", "disagreement"), lambda *_: None)
        return SimpleNamespace(time=time, **steps)

    def tile_of(launch):
        launch()
        return fake_gpu.launches[-1].cubin.params["tokens"]

    def tile(rows):
        x, w = torch.zeros(rows, 64).half(), torch.zeros(8, 64, 64).half()
        keywords = {"counts": [rows] + [0] * 7, "orientation": "tokens_on_n", "autotune": True}
        return tile_of(lambda: grouped_gemm(x, w, **keywords))

    monkeypatch.setattr(driver, "model", lambda device: "H100")
    monkeypatch.setattr(search, "Workbench", lambda *_: nullcontext())
    monkeypatch.setattr(search.Search, "_trials", trials)
    monkeypatch.setattr(search, "helper_types", lambda spans: [])

    fake_gpu.stream, fake_gpu.capturing = 7, True
    assert (tile(20), len(searches)) == (16, 0)
    fake_gpu.capturing = False
    assert [tile(20), tile(17), tile(32), len(searches)] == [32, 32, 32, 1]
    assert [tile(33), len(searches)] == [32, 2]

    with jitcache.record(tmp_path / "run.jsonl"):
        tile(20)
    jitcache.prebuild(tmp_path / "run.jsonl", bundle=tmp_path / "b")
    assert sorted(it.params["tokens"] for it in Bundle(tmp_path / "b")) == [16, 32]
    jitcache.set_default_registry(Registry(tmp_path / "empty", bundles=tmp_path / "b", frozen=True))
    assert [tile(30), tile(40), len(searches)] == [32, 16, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [[3, 40, 0, 7], [0] * 31 + [200]])
def test_a_tuned_call_is_right_and_can_be_captured(counts, command, monkeypatch):
    monkeypatch.setattr("jitcache.cache.registry._default", Registry())
    case = make_case(counts, features=1024, k=1024, autotune=True)
    run(case)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = grouped_gemm(**case.arguments)
    graph.replay()
    check(case, out)
    (winner,) = (it["tuning"] for it in command("ls", "--json") if "tuning" in it)
    assert all(trial["microseconds"] > 0 for trial in winner["trials"])

"""The grouped GEMM's tile, as the autotuner chooses it."""

import pytest
import torch

import jitcache
from jitcache import Registry
from jitcache.ops import grouped_gemm
from jitcache.store.bundle import Bundle
from support.gemm_cases import check, make_case, run


def test_a_winner_serves_its_range_of_rows_from_a_bundle(fake_gpu, command, tmp_path):
    def tile(rows):
        x, w = torch.zeros(rows, 64).half(), torch.zeros(8, 64, 64).half()
        grouped_gemm(x, w, counts=[rows] + [0] * 7, orientation="tokens_on_n", autotune=True)
        return fake_gpu.launches[-1].cubin.params["tokens"]

    fake_gpu.microseconds = lambda launch: 1.0 if launch.cubin.params["tokens"] == 32 else 2.0
    jitcache.set_default_registry(Registry())  # on this test's own cache
    fake_gpu.stream, fake_gpu.capturing = 7, True
    assert (tile(20), fake_gpu.searches) == (16, 0)
    fake_gpu.capturing = False
    assert [tile(20), tile(17), tile(32), fake_gpu.searches] == [32, 32, 32, 1]
    assert [tile(33), fake_gpu.searches] == [32, 2]

    with jitcache.record(tmp_path / "run.jsonl"):
        tile(20)
    jitcache.prebuild(tmp_path / "run.jsonl", bundle=tmp_path / "b")
    assert sorted(it.params["tokens"] for it in Bundle(tmp_path / "b")) == [16, 32]
    jitcache.set_default_registry(Registry(tmp_path / "empty", bundles=tmp_path / "b", frozen=True))
    assert [tile(30), tile(40), fake_gpu.searches] == [32, 16, 2]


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

"""The autotuner on a GPU: what it picks, what it drops, and what it leaves in the arguments."""

import json

import pytest
import torch

import jitcache
from jitcache import Kernel, UsageError
from support import ROOT

pytestmark = pytest.mark.gpu

# WAIT sets how long a candidate takes, and BIAS how wrong it is.
SOURCE = """
struct Operands { float* y; const float* x; int n; };
template <int WAIT> __device__ float slowly(float x) {
  static_assert(WAIT >= 0, "no time runs backwards");
  for (long long start = clock64(); clock64() - start < 1000 * WAIT;) {}
  return x + BIAS;
}
#define EACH(n) for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i = n)
template <int WAIT> __global__ void add(float* y, const float* x, int n) {
  EACH(n) y[i] += slowly<WAIT>(x[i]);
}
template <int WAIT> __global__ void copy(Operands it) {
  EACH(it.n) it.y[i] = slowly<WAIT>(it.x[i]);
}
template <int WAIT> __global__ void append(int* list, int* length) {
  if (*length >= 4) __trap();
  list[(*length)++] = int(slowly<WAIT>(7));
}
"""
N = 1024


@pytest.fixture
def tuned(request):
    """The cache of cubins is shared, and each test has a problem of its own."""

    def make(entry, *changes, grid=lambda it, *_: it["blocks"], **keywords):
        structs = {"Operands": {"y": "pointer", "x": "pointer", "n": "int32"}}
        kernel = Kernel.from_source(
            SOURCE, entry + "<{WAIT}>", defines={"BIAS": "{BIAS}"}, structs=structs
        )
        default = {"WAIT": 60, "BIAS": 0.0, "block": 256, "blocks": N // 256}
        candidates = [default | it for it in changes]
        tuner = jitcache.autotune(kernel, candidates, key="test", grid=grid, **keywords)
        return tuner.specialize(test=hash(request.node.name))

    return make


def reasons(function):
    return [trial["dropped"] for trial in function.cubin.tuning["trials"]]


@pytest.mark.parametrize("cold_l2", [False, True])
def test_the_fastest_right_one_wins_and_the_kernel_takes_effect_once(cold_l2, tuned):
    wrong = [{"WAIT": -1}, {"WAIT": 0, "BIAS": 0.01}, {"WAIT": 0, "smem": 10**6}]
    wrong += [{"WAIT": 0, "block": (64, 32)}, {"WAIT": 0, "blocks": 3}]
    add = tuned("add", {}, {"WAIT": 120}, {"WAIT": 20, "BIAS": 1e-7}, *wrong, cold_l2=cold_l2)
    y, x = torch.randn(2, N, device="cuda")
    expected = y + x
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        add(y, x, N)
        torch.testing.assert_close(y, expected)
    assert add.candidate["WAIT"] == 20 and reasons(add)[:3] == [None] * 3
    texts = ["no time runs backwards", "argument 1 differs from the default's in", "smem=1000000"]
    for text, reason in zip([*texts, "2048 threads", "differs"], reasons(add)[3:], strict=True):
        assert text in reason


def test_an_output_that_holds_the_result_already_hides_no_short_grid(tuned):
    copy = tuned("copy", {}, {"WAIT": 0, "blocks": 3}, {"WAIT": 20, "BIAS": 1e-7})
    x = torch.randn(N, device="cuda")
    copy({"y": x.clone(), "x": x, "n": N})
    assert copy.candidate["WAIT"] == 20 and "argument 1's y differs" in reasons(copy)[1]


def test_small_results_get_a_small_tolerance(tuned):
    add = tuned("add", {}, {"WAIT": 20, "BIAS": 1e-7})
    add(torch.zeros(N, device="cuda"), 1e-7 * torch.randn(N, device="cuda"), N)
    assert add.candidate["WAIT"] == 60


def test_every_run_starts_from_the_callers_contents(tuned):
    append = tuned("append", {"block": 1}, {"block": 1, "WAIT": 20}, grid=lambda *_: 1)
    items, length = (
        torch.zeros(4, dtype=torch.int32).cuda(),
        torch.ones(1, dtype=torch.int32).cuda(),
    )
    append.bind(items, length)()
    assert (items.tolist(), length.item(), append.candidate["WAIT"]) == ([0, 7, 0, 0], 2, 20)


def test_an_address_needs_its_array_named(tuned):
    y, x = torch.ones(2, N, device="cuda")
    with pytest.raises(UsageError, match=r"argument 1 \(float\*\) may lead to memory"):
        tuned("add", {}, {"WAIT": 20})(y.data_ptr(), x, N)
    tuned("add", {}, {"WAIT": 20}, changes=lambda *_: [y])(y.data_ptr(), x.data_ptr(), N)
    assert y.tolist() == [2.0] * N


def test_a_capture_takes_the_default_and_a_later_launch_tunes(tuned):
    add, (y, x) = tuned("add", {}, {"WAIT": 20}), torch.ones(2, N, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        add(y, x, N)
    assert add.cubin.tuning is None
    graph.replay()
    add(y, x, N)
    assert (add.candidate["WAIT"], y.tolist()) == (20, [3.0] * N)


def test_the_examples_ranks_tune_once_and_a_frozen_one_launches_their_winner(
    spawn, python, cli, tmp_path
):
    example = ROOT / "examples/autotune.py"
    ranks = [spawn(example, JITCACHE_RECORD="run.jsonl") for _ in range(2)]
    outputs = [rank.communicate(timeout=300) for rank in ranks]
    assert outputs[0][0] == outputs[1][0] and not any(it.returncode for it in ranks), outputs
    lines = [*map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())]
    assert sum("winner" in line for line in lines) == 1

    cli("prebuild", "run.jsonl", "--bundle", "b", CUDA_VISIBLE_DEVICES="", JITCACHE_DIR="builder")
    frozen = python(example, JITCACHE_BUNDLE="b", JITCACHE_FROZEN=1, JITCACHE_DIR="empty")
    assert frozen.stdout == outputs[0][0].replace("disk", "bundle")

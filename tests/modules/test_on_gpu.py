"""Modules on a GPU: shared variables, linked functions, and what a write refuses."""

import ctypes
import os
import shutil
import struct

import numpy as np
import pytest
import torch

from jitcache import Module, Registry, UsageError
from support import ROOT
from support.linking import need_linker, precompiled

pytestmark = pytest.mark.gpu

SOURCE = """
struct Pair { int a; float b; };
__constant__ float grid[2][3];
static __constant__ Pair pair;
static __device__ int hidden = 1;
__constant__ const int primes[2] = {2, 3};
__constant__ __nv_bfloat16 brain[2];
namespace state { __device__ const float* row; __device__ unsigned long long count; }
__global__ void sum(float* out, int i) {
  *out = grid[1][i] + pair.a * pair.b + hidden * primes[i] + (state::row ? state::row[i] : 0);
}
template <class T> __global__ void step() { state::count += T(brain[1]); }
"""


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_float))


def specialize(**keywords):
    structs = {"Pair": {"a": "int32", "b": "float32"}}
    text = "#include <cuda_bf16.h>\n" + SOURCE
    return Module.from_source(text, ["sum", "step<{T}>"], structs=structs, **keywords).specialize(
        T="int"
    )


@pytest.fixture(scope="module")
def module():
    return specialize()


def total(module, i):
    module["sum"](out := torch.empty(1, device="cuda"), i, grid=1, block=1)
    return out.item()


@pytest.mark.parametrize("how", ["whole", "linked", "lto"])
def test_kernels_see_what_is_written(how, write):
    link = [] if how == "whole" or not need_linker() else [write("lib.cu", "__device__ int other;")]
    module = specialize(link=link, options=["-dlto"] * (how == "lto"), defines={"FRESH": how})
    assert total(module, 1) == 3
    row = torch.tensor([0.0, 10000.0], device="cuda")
    module.write("grid", [[0, 0, 0], [0, 0.5, 0]])
    module.write("pair", {"a": 4, "b": 25.0})
    module.write("hidden", 3)
    module.write("state::row", row)
    assert total(module, 1) == 10109.5
    module.write("brain", [1.0, 7.0])
    module["step"](grid=1, block=1)
    assert (module.read("state::count"), module.read("brain")) == (7, [1.0, 7.0])
    assert module.read("pair") == struct.pack("if", 4, 25.0)
    assert (module.read("primes"), module.read("state::row")) == ([2, 3], row.data_ptr())


def test_arrays_of_any_kind_and_a_structure_are_taken(module):
    for start, make in enumerate([np.float32, torch.tensor, lambda it: torch.tensor(it).cuda()]):
        values = [float(start + i) for i in range(6)]
        module.write("grid", make(values))
        assert module.read("grid") == values
    module.write("pair", Pair(1, 2.0))
    assert module.read("pair") == bytes(Pair(1, 2.0))


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("gird", lambda: 0, "no variable gird; did you mean grid"),
        ("grid", lambda: [1.0] * 5, r"grid \(float\[6\]\): the value has 5 elements"),
        ("grid", lambda: 1.0, "expected a list or an array of 6"),
        ("grid", lambda: np.zeros(6, np.int32), "holds int32, and the variable takes float32"),
        ("grid", lambda: torch.zeros(7, device="cuda"), "has 28 bytes, and the variable 24"),
        ("grid", lambda: torch.zeros(3, 2, device="cuda").T, "must be contiguous"),
        ("hidden", lambda: 0.5, "expected an integer"),
        ("primes", lambda: [1, 2], "it is const"),
        ("pair", lambda: {"a": 1}, "needs a value for its field b"),
        ("state::row", lambda: torch.zeros(1, device="cuda").half(), "holds float16"),
    ],
)
def test_a_wrong_value_changes_nothing(name, make, message, module):
    before = [*map(module.read, module.cubin.module["variables"])]
    with pytest.raises(UsageError, match=message):
        module.write(name, make())
    assert [*map(module.read, module.cubin.module["variables"])] == before


def test_writes_keep_their_order_with_launches_on_a_side_stream(module):
    outs = torch.zeros(20, device="cuda")
    module.write("pair", {"a": 0, "b": 0})
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        for i in range(20):
            module.write("grid", [i] * 6)
            module["sum"](outs[i:], 0, grid=1, block=1)
        assert outs.tolist() == [i + 2 for i in range(20)]


def test_a_graph_copies_from_the_gpu_and_refuses_the_host(module):
    values = torch.zeros(6, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        module.write("grid", values)
        with pytest.raises(UsageError, match="while a graph is captured"):
            module.write("grid", [0.0] * 6)
        with pytest.raises(UsageError, match="while a graph is captured"):
            module.read("grid")
    values.fill_(5)
    graph.replay()
    assert module.read("grid") == [5.0] * 6


@pytest.mark.parametrize("suffix", [".cu", ".cubin", ".ltoir", ".ptx"])
def test_two_kernels_share_a_constant_and_a_linked_function_from_a_bundle(
    suffix, command, write, tmp_path
):
    need_linker()
    source = shutil.copy(ROOT / "examples/filter.cu", tmp_path)
    text = (ROOT / "examples/activation.cu").read_text()
    lib = write(f"lib{suffix}", text if suffix == ".cu" else precompiled(text, suffix))
    table = f'source = "filter.cu"\nentries = ["forward<{{T}}>", "gain"]\nlink = "{lib.name}"'
    write("m.toml", f'archs = "sm_90a"\n[[module]]\n{table}\nmatrix.T = "float"')
    command("prebuild", "m.toml", "--bundle", "b")
    os.remove(source), os.remove(lib)

    registry = Registry("empty", bundles="b", frozen=True)
    assert len(registry.preload()) == 1
    module = registry.lookup("filter", T="float")
    x = torch.arange(-4.0, 96.0, device="cuda")
    y, gain = torch.empty_like(x), torch.empty(1, device="cuda")
    module.write("taps", [0.5, 0.25, 2.0])
    module.write("ceiling", torch.tensor(100.0))  # an array, since an object tells no type
    module["forward"](y, x, 100, grid=4, block=32)
    module["gain"](gain, grid=1, block=1)
    padded = torch.cat([x, x.new_zeros(2)])
    sums = 0.5 * x + 0.25 * padded[1:-1] + 2 * padded[2:]
    assert torch.equal(y, sums.clamp(0, 100)) and gain.item() == 2.75
    assert module.read("clipped") == (y != sums).sum().item() > 0

"""Other people's CUDA, from their wheels, compiles as it is."""

import json

import pytest

from jitcache import CacheMiss, CompileError, Kernel, Registry, UsageError
from jitcache.compiler import packages
from support import ROOT

PROGRAMS = {
    "CUB": """#include <cub/cub.cuh>
        __global__ void k(float* p) {
          using Sort = cub::BlockRadixSort<float, 128, 2>;
          __shared__ Sort::TempStorage storage;
          float keys[2];
          cub::LoadDirectBlocked(threadIdx.x, p, keys);
          Sort(storage).Sort(keys);
          cub::StoreDirectBlocked(threadIdx.x, p, keys);
        }""",
    "Thrust": """#include <thrust/complex.h>
        #include <thrust/iterator/counting_iterator.h>
        #include <thrust/random.h>
        #include <thrust/tuple.h>
        __global__ void k(float* p) {
          thrust::default_random_engine engine(thrust::counting_iterator<int>(3)[threadIdx.x]);
          auto pair = thrust::make_tuple(thrust::uniform_real_distribution<float>()(engine), *p);
          *p = abs(exp(thrust::complex<float>(thrust::get<0>(pair), thrust::get<1>(pair))));
        }""",
    "cuRAND": """#include <curand_kernel.h>
        __global__ void k(float* p) {
          curandStatePhilox4_32_10_t state;
          curand_init(1, threadIdx.x, 0, &state);
          p[threadIdx.x] = curand_normal(&state);
        }""",
}
CUTE = """#include <cmath>
#include <cute/tensor.hpp>
using namespace cute;
using Rows = Layout<Shape<_32, _16>, Stride<_16, _1>>;
__global__ void k(float* out, const float* in) {
  auto mine = [](auto pointer) {
    auto tile = make_tensor(make_gmem_ptr(pointer), Rows{});
    return local_partition(tile, Layout<Shape<_8, _4>>{}, threadIdx.x);
  };
  copy(mine(in), mine(out));
}
"""


def need(name):
    package = packages.PACKAGES[name]
    if not packages.find_folder(package.folders[0]):
        pytest.skip(f"needs the wheel {package.wheel}")


@pytest.fixture
def cutlass(new_registry):
    """A registry that can compile CUTLASS 4.2, which is older than NVRTC 13's libcu++."""
    need("cutlass")
    if not (registry := new_registry(nvrtc=12))._tiers.installed_toolchain:
        pytest.skip("needs NVRTC 12")
    return registry


@pytest.mark.parametrize("library", PROGRAMS)
def test_libraries_that_nvcc_finds_by_itself(library, nvrtc, new_registry):
    if library == "cuRAND":
        need("curand")
    kernel = Kernel.from_source(PROGRAMS[library], "k", registry=new_registry(nvrtc=nvrtc))
    cubin = kernel.compile(arch="sm_90a")
    assert cubin.registers > 8
    assert ("<curand>/curand_kernel.h" in cubin.files) == (library == "cuRAND")


def test_a_cutlass_gemm(cutlass):
    kernel = Kernel(
        ROOT / "benchmarks/cutlass_gemm.cu",
        "cutlass::device_kernel<Gemm<{T}>>",
        include_packages=["cutlass"],
        constants={"block": "Gemm<{T}>::MaxThreadsPerBlock"},
        options=["-O3", "--expt-relaxed-constexpr", "-DNDEBUG"],
        registry=cutlass,
    )
    cubin = kernel.compile(arch="sm_90a", T="half_t")
    assert (cubin.constants, cubin.spill_bytes) == ({"block": 384}, 0)
    assert "GemmUniversal" in cubin.signature[0].type and cubin.signature[0].size > 512


def test_a_cute_kernel_from_a_manifest_to_a_frozen_process(cutlass, write, command, monkeypatch):
    monkeypatch.setenv("JITCACHE_NVRTC", "12")
    source, keywords = write("k.cu", CUTE), {"constants": {"size": "size(Rows{})"}}
    table = 'source = "k.cu"\nentry = "k"\ninclude_packages = "cutlass"\n'
    write("k.toml", f'archs = "sm_80"\n[[kernel]]\n{table}constants.size = "size(Rows{{}})"')
    command("prebuild", "k.toml", "--bundle", "k.bundle")

    def serve():
        registry = Registry("empty", bundles="k.bundle", frozen=True, record="run.jsonl")
        kernel = Kernel(source, "k", include_packages=["cutlass"], registry=registry, **keywords)
        return kernel.compile(arch="sm_80")

    assert serve().constants == {"size": 512}
    assert json.loads((source.parent / "run.jsonl").read_text())["include_packages"] == ["cutlass"]
    assert command("prebuild", "run.jsonl", "--json")["cached"] == 1
    monkeypatch.setattr(packages, "find_folder", lambda _: None)
    with pytest.raises(CacheMiss, match="<cutlass> is not installed"):
        serve()
    with pytest.raises(UsageError, match="pip install nvidia-cutlass"):
        Kernel(source, "k", include_packages="cutlass").compile(arch="sm_80")


def test_a_package_that_was_not_named_or_is_not_known():
    with pytest.raises(CompileError, match=r"include_packages=\['cutlass'\]"):
        Kernel.from_source(CUTE, "k").compile(arch="sm_80")
    with pytest.raises(UsageError, match="did you mean cutlass"):
        Kernel.from_source(CUTE, "k", include_packages="CUTLAS")

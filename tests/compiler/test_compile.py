"""Any user's CUDA C++ compiles with either NVRTC, and a failure says what is wrong."""

import numpy as np
import pytest
import torch

from jitcache import CompileError, Kernel, UsageError
from jitcache.compiler.std_headers import STD_HEADERS
from support.deployment import ENDLESS

SCALE = "scale<{T}, {BLOCK}>"
EMPTY = "__global__ void k() {}"

PROGRAMS = {
    "extern C": ('extern "C" __global__ void k(int* p) { *p = 1; }', "k"),
    "namespaces": ("namespace a::b { __global__ void k(int* p) { *p = 1; } }", "a::b::k"),
    "static": ("static __global__ void k(int* p) { *p = 1; }", "&k"),
    "narrow floats": (
        """#include <cuda_fp16.h>
        #include <cuda_bf16.h>
        #include <cuda_fp8.h>
        __global__ void k(int* p) {
          *p = float(__nv_fp8_e4m3(__half(p[1]))) + float(__nv_bfloat16(p[2]));
        }""",
        "k",
    ),
    "cooperative groups": (
        """#include <stdint.h>
        #include <cooperative_groups.h>
        #include <cooperative_groups/reduce.h>
        using namespace cooperative_groups;
        __global__ void k(int* p) {
          uint64_t sum = reduce(tiled_partition<32>(this_thread_block()), *p, plus<int>());
          this_grid().sync();
          *p = sum;
        }""",
        "k",
    ),
    "CUB": (
        """#include <cstdint>
        #include <type_traits>
        #include <cub/block/block_reduce.cuh>
        __global__ void k(int* p) {
          using Reduce = cub::BlockReduce<std::int32_t, 128>;
          __shared__ Reduce::TempStorage storage;
          *p = Reduce(storage).Sum(p[threadIdx.x]);
        }""",
        "k",
    ),
    "standard headers": (
        "".join(f"#include <{name}>\n" for name in STD_HEADERS if "jitcache" not in name)
        + """__global__ void k(int* p) {
          static_assert(std::is_same_v<std::uint8_t, uint8_t> && sizeof(std::size_t) == 8);
          assert(*p < INT32_MAX);
          std::array<float, 2> a{std::numeric_limits<float>::max(), -INFINITY};
          *p = std::sqrt(std::move(a)[*p]) + sqrtf(FLT_MAX * *p) + exp(M_PI * *p) + INT_MIN;
          std::printf("%d", std::get<0>(std::make_tuple(*p)));
        }""",
        "k",
    ),
    "runtime headers": (
        "#include <cuda.h>\n#include <cuda_runtime.h>\n"
        "__global__ void k(int* p) { *p = sizeof(CUtensorMap); }",
        "k",
    ),
    "wmma": (
        """#include <mma.h>
        using namespace nvcuda::wmma;
        __global__ void k(int* p) {
          fragment<accumulator, 16, 16, 16, int> c;
          fill_fragment(c, 1);
          store_matrix_sync(p, c, 16, mem_row_major);
        }""",
        "k",
    ),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_compile(program, nvrtc, new_registry):
    kernel = Kernel.from_source(*PROGRAMS[program], registry=new_registry(nvrtc=nvrtc))
    cubin = kernel.compile(arch="sm_90")
    assert cubin.data.startswith(b"\x7fELF")
    assert (cubin.name, cubin.origin, cubin.signature[0].type) == ("k", "compiled", "int*")
    assert cubin.toolchain.startswith(f"NVRTC {nvrtc}.")


@pytest.mark.parametrize(
    "arch", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_90a", "sm_100a", "sm_100f", "sm_120"]
)
def test_architectures(arch, nvrtc, scale_cu, new_registry):
    kernel = Kernel(scale_cu, SCALE, registry=new_registry(nvrtc=nvrtc))
    cubin = kernel.compile(arch=arch, T="bf16", BLOCK=64)
    assert f"for '{arch}'" in cubin.log
    assert cubin.registers > 0
    assert [(argument.type, argument.offset, argument.size) for argument in cubin.signature] == [
        ("__nv_bfloat16*", 0, 8),
        ("const __nv_bfloat16*", 8, 8),
        ("float", 16, 4),
        ("int", 20, 4),
    ]


def test_signature_sees_through_typedefs_and_enums(nvrtc, new_registry):
    source = """
        enum class Mode : unsigned char { on };
        template <int N> struct Big { char bytes[N]; };
        typedef unsigned long Size;
        __global__ void k(Size, Mode, bool, const volatile float* __restrict__, Big<5000>, Size) {}
    """
    cubin = Kernel.from_source(source, "k", registry=new_registry(nvrtc=nvrtc)).compile(
        arch="sm_80"
    )
    assert [(argument.base, argument.size) for argument in cubin.signature] == [
        ("unsigned long", 8),
        ("unsigned char", 1),
        ("bool", 1),
        ("float*", 8),
        ("Big<5000>", 5000),
        ("unsigned long", 8),
    ]


def test_resources_are_those_of_the_entry(nvrtc, new_registry):
    source = """
        __global__ void before(int* p) { __shared__ int s[9]; s[*p] = 1; *p = s[p[1]]; }
        __global__ void __launch_bounds__(1024, 2) k(float* p) {
          __shared__ float s[100];
          float v[64];
          for (int i = 0; i < 64; ++i) v[i] = ((volatile float*)p)[i];
          s[threadIdx.x] = v[0];
          __syncthreads();
          for (int i = 0; i < 64; ++i) ((volatile float*)p)[i] = v[63 - i] * s[i];
        }
    """
    cubin = Kernel.from_source(source, "k", registry=new_registry(nvrtc=nvrtc)).compile(
        arch="sm_90"
    )
    assert (cubin.registers, cubin.shared_bytes) == (32, 400)
    assert cubin.stack_bytes > 0 and cubin.spill_bytes > 0


def test_the_probe_leaves_nothing_in_the_cubin(nvrtc, scale_cu, new_registry):
    """A variable would make the driver allocate and fill memory at every load."""
    keywords = {"constants": {"real": "1.5f"}, "registry": new_registry(nvrtc=nvrtc)}
    kernel = Kernel(scale_cu, "scale<float, 256>", **keywords)
    cubin = kernel.compile(arch="sm_90a")
    assert cubin.constants == {"real": 1.5}
    assert b"jitcache_probe" not in cubin.data and b".nv.global" not in cubin.data


def test_defines_and_constants():
    kernel = Kernel.from_source(
        "template <bool B> __global__ void k(T*) {} struct Tile { T rows[N]; };",
        "k<{FLAG}>",
        defines={"T": "{T}", "N": "{N} * 2", "FIXED": -3},
        constants={"smem": "sizeof(Tile)", "fixed": "FIXED", "same": "FIXED", "flag": "{FLAG}"},
    )
    cubin = kernel.compile(arch="sm_80", T="e4m3", N=24, FLAG=True)
    assert cubin.constants == {"smem": 48, "fixed": -3, "same": -3, "flag": 1}
    assert cubin.signature[0].type == "__nv_fp8_e4m3*"


def test_spellings_of_one_value_share_a_variant(scale_cu):
    kernel = Kernel(scale_cu, SCALE)
    dtypes = ["float16", "half", "__half", "torch.float16", torch.half, np.half, np.dtype("f2")]
    keys = {kernel.compile(arch="sm_90a", T=dtype, BLOCK=32).key for dtype in dtypes}
    keys |= {kernel.compile(arch=a, T="fp16", BLOCK=np.int64(32)).key for a in ("SM_90A", "9.0a")}
    assert len(keys) == 1


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"T": "float"}, r"\{BLOCK\} has no value"),
        ({"T": "float", "BLOCK": 1, "BLOK": 1}, "no placeholder is named BLOK"),
        ({"T": "float", "BLOCK": 1.5}, "BLOCK=1.5 is not"),
        ({"T": "float", "BLOCK": 2**64}, "BLOCK=18446744073709551616 is not"),
        ({"T": ["float"], "BLOCK": 1}, r"T=\['float'\] is not"),
        ({"T": "int> -I/tmp", "BLOCK": 1}, "T='int> -I/tmp' is not"),
    ],
)
@pytest.mark.parametrize("method", ["compile", "specialize"])
def test_bad_parameters(method, params, message, scale_cu):
    with pytest.raises(UsageError, match=message):
        getattr(Kernel(scale_cu, SCALE), method)(arch="sm_90", **params)


def test_a_float_is_not_taken_for_the_int_that_it_equals(scale_cu):
    kernel = Kernel(scale_cu, SCALE)
    assert kernel.specialize(arch="sm_90", T="float", BLOCK=32).cubin.params["BLOCK"] == 32
    with pytest.raises(UsageError):
        kernel.specialize(arch="sm_90", T="float", BLOCK=32.0)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": ["-Iinclude"]}, "use include_dirs"),
        ({"options": ["-arch=sm_80"]}, "pass arch"),
        ({"options": ["--pch"]}, "stale"),
        ({"options": ["-DN={N}"]}, "placeholder"),
        ({"defines": {"A B": 1}}, "not a macro name"),
        ({"defines": {"A": "1\n#error"}}, "one line"),
        ({"name": "../k"}, "only letters"),
    ],
)
def test_bad_descriptions(keywords, message):
    with pytest.raises(UsageError, match=message):
        Kernel.from_source(EMPTY, "k", **keywords)


def test_a_kernel_is_lazy_and_a_missing_source_is_named(tmp_path):
    kernel = Kernel(tmp_path / "absent.cu", "ns::k<{N}>")
    assert kernel.name == "k"
    with pytest.raises(UsageError, match=r"no file .*absent\.cu"):
        kernel.compile(arch="sm_80", N=1)


def test_an_error_shows_file_line_and_message(nvrtc, write, new_registry):
    write("sub/bad.cuh", "\n\n__device__ int f() { return oops; }\n")
    source = write("k.cu", '#include "sub/bad.cuh"\n' + EMPTY)
    with pytest.raises(CompileError, match=r'bad\.cuh\(3\): error: identifier "oops" is undefined'):
        Kernel(source, "k", registry=new_registry(nvrtc=nvrtc)).compile(arch="sm_80")


@pytest.mark.parametrize(
    ("source", "entry", "arch", "message"),
    [
        (EMPTY, "other", "sm_80", 'identifier "other" is undefined'),
        ("__device__ void k() {}", "k", "sm_80", "__global__"),
        ("__global__ void k();", "k", "sm_80", "defines no kernel k"),
        ('#include "absent.h"', "k", "sm_80", r"(?s)absent\.h.*include_dirs"),
        (EMPTY, "k", "sm_99", "does not support sm_99: use one of .*sm_90"),
        (EMPTY, "k", "sm_80a", "does not support sm_80a: use sm_80"),
        ('__global__ void k() { asm("wgmma.fence.sync.aligned;"); }', "k", "sm_90", "use .*sm_90a"),
    ],
)
def test_failures_say_what_to_do(source, entry, arch, message, nvrtc, new_registry):
    with pytest.raises(CompileError, match=message):
        Kernel.from_source(source, entry, registry=new_registry(nvrtc=nvrtc)).compile(arch=arch)


def test_volta_needs_nvrtc_12(nvrtc, new_registry):
    kernel = Kernel.from_source(EMPTY, "k", registry=new_registry(nvrtc=nvrtc))
    if nvrtc == 12:
        assert kernel.compile(arch="sm_70").arch == "sm_70"
    else:
        with pytest.raises(CompileError, match="JITCACHE_NVRTC=12"):
            kernel.compile(arch="sm_70")


def test_a_compile_that_hangs_is_stopped(new_registry):
    kernel = Kernel.from_source(ENDLESS, "k", registry=new_registry(compile_timeout=1))
    with pytest.raises(CompileError, match="stopped after 1 s; JITCACHE_COMPILE_TIMEOUT"):
        kernel.compile(arch="sm_80")

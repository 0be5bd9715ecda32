"""Device code and flags as people write them for nvcc: the same meaning, or an error."""

import math
import struct

import pytest

from jitcache import CompileError, Kernel, UsageError
from jitcache.compiler.options import for_nvrtc

# What precedes the kernel, a constant expression, and its value.
MEANINGS = {
    "algorithm": ("#include <algorithm>", "std::clamp(7, 1, std::min(4, 5))", 4),
    "numeric": ("#include <numeric>\n#include <iterator>", "std::gcd(4, 6)", 2),
    "complex": ("#include <complex>\n#include <atomic>", "std::complex<float>(1, 2).imag()", 2),
    "host headers": ("#include <iostream>\n#include <string>\n#include <vector>", "1", 1),
    "system types": ("uint a; ushort b; uint64_t c;", "sizeof(a) + sizeof(b) + sizeof(c)", 14),
    "math macros": ("constexpr double v = -INFINITY < 0 ? M_PI_2 : 0;", "v", math.pi / 2),
    "limits": ("constexpr long v = INT_MAX + long(FLT_MANT_DIG);", "v", 2**31 + 23),
    "std with no include": ("constexpr int v = std::max(2, 3) + std::is_same_v<int, int>;", "v", 4),
    "int128": ("constexpr __int128 v = __int128(1) << 70;", "int(v >> 68)", 4),
    "names of one's own": ("using uint = char; constexpr int M_PI = 3;", "sizeof(uint) + M_PI", 4),
    "specialisations": (
        """#include <limits>
        #include <type_traits>
        struct F {};
        namespace std {
        template <> struct numeric_limits<F> { static constexpr int digits = 3; };
        template <> struct is_floating_point<F> : true_type {};
        }""",
        "std::numeric_limits<F>::digits + std::is_floating_point_v<F>",
        4,
    ),
    "host helpers": (
        """#include <iostream>
        struct P { int x; };
        __host__ inline std::ostream& operator<<(std::ostream& out, P p) { return out << p.x; }""",
        "sizeof(P)",
        4,
    ),
}


@pytest.fixture
def build(new_registry, nvrtc):
    def build(head="", body="", entry="k", **keywords):
        text = f"{head}\n__global__ void k(float* p) {{ {body} }}"
        kernel = Kernel.from_source(text, entry, registry=new_registry(nvrtc=nvrtc), **keywords)
        return kernel.compile(arch="sm_90a")

    return build


@pytest.mark.parametrize("case", MEANINGS)
def test_meanings(case, build):
    head, expression, value = MEANINGS[case]
    assert build(head, constants={"v": expression}).constants == {"v": value}


def test_cpp20_headers(build):
    constants = {"v": "std::popcount(7u) + std::integral<int>"}
    cubin = build("#include <bit>\n#include <concepts>", constants=constants, options="-std c++20")
    assert cubin.constants == {"v": 4}


@pytest.mark.parametrize("head", ["", "#include <cuda_runtime.h>"])
def test_dependent_launch(head, build):
    by_name = build(head, "cudaGridDependencySynchronize();")
    assert by_name.data != build(head).data
    assert build(head, "cudaTriggerProgrammaticLaunchCompletion();").data != by_name.data


def test_constants_keep_their_values(build):
    head = """enum class Small : unsigned char { big = 200 };
        struct Half { constexpr operator float() const { return 0.5f; } };"""
    values = {"0.125f": 0.125, "-1e300": -1e300, "~0ull": 2**64 - 1, "-3": -3, "Small::big": 200}
    values |= {"Half()": 0.5, "INFINITY": math.inf}
    assert build(head, constants={it: it for it in values}).constants == values
    assert type(build(constants={"block": "64.0"}).constants["block"]) is int
    with pytest.raises(CompileError, match=r"block is 2\.5"):
        build(constants={"block": "2.5"})


@pytest.mark.parametrize(
    ("head", "keywords", "asserts"),
    [
        ("", {}, True),
        ("#include <assert.h>", {}, True),
        ("", {"defines": {"NDEBUG": None}}, False),
        ("#include <cassert>", {"defines": {"NDEBUG": 1}}, False),
        ("#define NDEBUG\n#include <assert.h>", {}, False),
        ("#undef NDEBUG\n#include <assert.h>", {"options": ["-D", "NDEBUG"]}, True),
    ],
)
def test_ndebug(head, keywords, asserts, build):
    assert (b"__assertfail" in build(head, "assert(*p > 0);", **keywords).data) == asserts


@pytest.mark.parametrize("include", ['"math.h"', "<math.h>", "<cub/cub.cuh>"])
def test_a_projects_header_wins(include, build, write, tmp_path):
    write(f"inc/{include[1:-1]}", "#define OWN 7")
    cubin = build(f"#include {include}", include_dirs=tmp_path / "inc", constants={"v": "OWN"})
    assert cubin.constants == {"v": 7}


def test_a_long_parameter_type(build):
    name = "A" * 4000
    cubin = build(f"struct {name} {{ int x; }};\n__global__ void wide({name}) {{}}", entry="wide")
    assert (cubin.signature[0].type, cubin.signature[0].size) == (name, 4)


def test_everyday_flags(build):
    flags = """-O3 -g -std=c++14 --expt-relaxed-constexpr --extended-lambda -Xcompiler -fPIC -t 4
        -lcuda -Xptxas -O3 --ptxas-options=-v,--warn-on-spills -Xcudafe --diag_suppress=177
        --diag-suppress 186 -rdc=true -D N=3 -use_fast_math"""
    cubin = build(body="*p = 1234.5f / p[1];", options=flags.split(), constants={"n": "N"})
    assert cubin.constants == {"n": 3} and struct.pack("f", 1234.5) in cubin.data
    assert cubin.registers < build(body="*p = 1234.5f / p[1];").registers  # no exact division
    with pytest.raises(CompileError, match="never referenced"):
        build(body="int unused;", options=["-Werror", "all-warnings"])


def test_only_the_hosts_flags_are_dropped():
    given = ["-O3", "-Xptxas", "-O1", "-Xcompiler", "-G", "-lineinfo", "-lm", "-maxrregcount 32"]
    assert [*for_nvrtc(given)] == ["--ptxas-options=-O1", "-lineinfo", "-maxrregcount=32"]
    with pytest.raises(UsageError, match="pass arch"):
        Kernel.from_source("", "k", options="-gencode=arch=compute_90a,code=sm_90a")


@pytest.mark.parametrize(
    ("head", "options", "message"),
    [
        ("extern __device__ int f();", ["-rdc=true"], "nothing is linked"),
        ("extern __device__ int x; int f() { return x; }", ["-dc"], "nothing is linked"),
        ("extern __device__ int f();", ["-Xptxas", "-c"], "needs linking"),
    ],
)
def test_an_unlinked_object_is_an_error(head, options, message, build):
    with pytest.raises(CompileError, match=message):
        build(head, "*p = f();", options=options)


@pytest.mark.parametrize(
    ("head", "keywords", "message"),
    [
        ("__global__ void __launch_bounds__(32) gemm() {}", {"entry": "gem"}, "did you mean gemm"),
        ("__global__ void k(int*) {}", {}, r"several kernels are named k.*\(void \(\*\)"),
        ("template <int> __global__ void t() {}", {"entry": "t<float>"}, "template arguments"),
        ("", {"constants": {"v": "nope"}}, 'in the constants.*"nope" is undefined'),
        ("__global__ void a() {}\nvoid run() { a<<<1, 1>>>(); }", {}, "#ifndef __CUDACC_RTC__"),
        ("#include <torch/extension.h>", {}, "is for host code"),
        ("#include <a.h>", {"include_dirs": "/no/such"}, "a folder that is not there: /no/such"),
        ('#error "\x1b[2J"', {}, r"\\x1b\[2J"),
        ("\0", {}, "NUL byte"),
    ],
)
def test_an_error_leads_with_its_cause(head, keywords, message, build):
    with pytest.raises(CompileError, match=message) as caught:
        build(head, **keywords)
    text = str(caught.value)
    assert len(text.splitlines()) <= 5 and "probe" not in text and "__nv_name_map" not in text


def test_an_overload_can_be_picked(build):
    cubin = build("__global__ void k(int*) {}", entry="(void (*)(int*))k", name="k")
    assert cubin.signature[0].type == "int*"


def test_short_defines_break_no_given_header(build):
    body = "cudaGridDependencySynchronize(); *p = std::max<T>(uint(N), INFINITY);"
    cubin = build("#include <iostream>", body, defines={"T": "float", "N": 3}, constants={"n": "N"})
    assert cubin.constants == {"n": 3}

"""Modules with no GPU: what they compile to, their keys, and their way into bundles."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import jitcache
from jitcache import CacheMiss, CompileError, Kernel, Module, Registry, UsageError
from jitcache.compiler import toolchain as toolchains
from jitcache.store.bundle import Bundle
from support import ROOT
from support.linking import need_linker, precompiled

ARCH = "sm_90a"
VARIABLES = """
struct Pair { int a; float b; };
enum class Mode : short { fast };
__constant__ float grid[2][3];
static __constant__ Pair pair;
__constant__ const int primes[2] = {2, 3};
namespace state { __device__ Mode mode; static __device__ const float* rows[4]; }
template <class U> __device__ U templated;
__global__ void a(float* p, int i) { *p = pair.b + primes[i] + *state::rows[i] + templated<int>; }
template <class U> __global__ void b(U* p) { __shared__ U s[64]; s[threadIdx.x] = *p; *p = s[1]; }
"""
CALLER = """
extern __device__ int f(int);
__global__ void k(int* p) { __shared__ int s[8]; s[*p] = f(*p); __syncthreads(); *p = s[1]; }
"""
CALLEE = "__device__ int offset; __device__ int f(int x) {{ return {} * x + offset; }}"
MANIFEST = """
archs = ["sm_80", "sm_90a"]
[[module]]
source = "filter.cu"
entries = ["forward<{T}>", "gain"]
link = "activation.cu"
rows = [{ T = "float" }]
"""


@pytest.fixture
def linked(write, new_registry):
    """Compiles a caller of `f` with these files, as a new process would."""
    need_linker()
    source = write("k.cu", CALLER)

    def build(*link, arch=ARCH, registry=None, **keywords):
        registry = registry or new_registry()
        return Module(source, ["k"], link=link, registry=registry, **keywords).compile(arch=arch)

    return build


@pytest.fixture
def example(tmp_path, write):
    need_linker()
    for name in ("filter.cu", "activation.cu"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    write("m.toml", MANIFEST)
    return lambda folder=tmp_path, **keywords: Module(
        folder / "filter.cu", ["forward<{T}>", "gain"], link=folder / "activation.cu", **keywords
    )


def test_one_compile_gives_every_entry_and_the_variables_types(nvrtc, new_registry):
    registry = new_registry(nvrtc=nvrtc)
    module = Module.from_source(VARIABLES, ["a", "b<{T}>"], defines={"N": 1}, registry=registry)
    loaded = module.specialize(arch=ARCH, T="bf16")
    assert (module.name, registry.stats().compiles) == ("a", 1)
    assert loaded["b"] is loaded["b<{T}>"] is loaded["b<__nv_bfloat16>"]
    assert [it.type for it in loaded["a"].cubin.signature] == ["float*", "int"]
    assert [it.type for it in loaded["b"].cubin.signature] == ["__nv_bfloat16*"]
    assert [loaded[it].cubin.shared_bytes for it in "ab"] == [0, 128]
    variables = loaded.cubin.module["variables"]
    assert {
        name: (it["base"], it["length"], it["size"], it["const"]) for name, it in variables.items()
    } == {
        "grid": ("float", 6, 24, False),
        "pair": ("Pair", None, 8, False),
        "primes": ("int", 2, 8, True),
        "state::mode": ("short", None, 2, False),
        "state::rows": ("float*", 4, 32, False),
    }


def test_a_bare_name_must_name_one_entry():
    loaded = Module.from_source(VARIABLES, ["b<int>", "b<float>"]).specialize(arch=ARCH)
    assert loaded["b<int>"].cubin.symbol != loaded["b<float>"].cubin.symbol
    with pytest.raises(
        UsageError, match="does not name one entry of b, which has b<int>, b<float>"
    ):
        loaded["b"]


@pytest.mark.parametrize(
    ("entries", "keywords", "message"),
    [
        ([], {}, "needs a list of its kernels"),
        (["a", "a"], {}, "listed twice"),
        (["a"], {"link": "lib.so"}, "link takes files whose names end in .cu"),
        (["a"], {"options": "-dlto"}, "but for a Module with link="),
    ],
)
def test_bad_descriptions(entries, keywords, message):
    with pytest.raises(UsageError, match=message):
        Module("m.cu", entries, **keywords)


@pytest.mark.parametrize(
    ("text", "entries", "message"),
    [
        (VARIABLES, ["a", "bb<int>"], 'in the entry bb<int>: identifier "bb" is undefined'),
        (CALLER, ["k"], "nothing is linked to it"),
        (
            "extern __device__ int x; __global__ void k(int* p) { *p = x; }",
            ["k"],
            "nothing is link",
        ),
    ],
)
def test_what_is_not_defined_is_an_error(text, entries, message):
    with pytest.raises(CompileError, match=message):
        Module.from_source(text, entries).compile(arch=ARCH)


@pytest.mark.parametrize("options", [[], ["-dlto"]], ids=["objects", "lto"])
def test_a_link_gives_the_same_bytes_anywhere(options, nvrtc, example, tmp_path):
    need_linker(nvrtc)
    shutil.copytree(tmp_path, elsewhere := tmp_path.with_name(tmp_path.name + "-elsewhere"))
    one, other = (
        example(it, options=[*options, "-lineinfo"], registry=Registry(it / "c", nvrtc=nvrtc))
        for it in (tmp_path, elsewhere)
    )
    cubin = one.compile(arch=ARCH, T="half")
    assert cubin.to_bytes() == other.compile(arch=ARCH, T="half").to_bytes()
    types = {name: it["element"] for name, it in cubin.module["variables"].items()}
    assert types == {"ceiling": "float", "clipped": "unsigned int", "taps": "float"}
    assert "nvJitLink" in cubin.toolchain and cubin.registers > 0


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100"])
def test_a_linked_kernels_shared_memory_is_its_own(arch, linked, write):
    assert linked(write("lib.cu", CALLEE.format(2)), arch=arch).shared_bytes == 32


@pytest.mark.parametrize("suffix", [".cu", ".cubin", ".ltoir", ".ptx"])
def test_an_edit_of_a_linked_file_misses_and_its_undoing_hits(suffix, linked, write):
    def build(factor):
        text = CALLEE.format(factor)
        return linked(
            write(f"l/lib{suffix}", text if suffix == ".cu" else precompiled(text, suffix))
        )

    first, second, third = map(build, (3, 5, 3))
    assert [it.origin for it in (first, second, third)] == ["compiled", "compiled", "disk"]
    assert first.data == third.data != second.data and first.key == third.key != second.key
    assert first.module["variables"]["offset"]["element"] == ("int" if suffix == ".cu" else None)


def test_line_endings_in_an_object_are_content(linked, write):
    def build(tail):
        code = precompiled(CALLEE.format(2) + f"__device__ char text[] = {{{tail}, 1}};", ".cubin")
        return linked(write("lib.cubin", code))

    assert build(13).data != build(10).data


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvccs_objects_and_archives_link(linked, write, new_registry, tmp_path):
    need_linker(13)
    write("lib.cu", CALLEE.format(2))
    script = "nvcc -arch=sm_90a -dc lib.cu && ar rc lib.a lib.o && ar rcT thin.a lib.o"
    subprocess.run(script, shell=True, cwd=tmp_path, check=True)
    for name in ("lib.o", "lib.a"):
        assert (
            "offset" in linked(tmp_path / name, registry=new_registry(nvrtc=13)).module["variables"]
        )
    with pytest.raises(CompileError, match="thin archive"):
        linked(tmp_path / "thin.a")


def test_a_linked_source_has_its_own_headers_and_they_are_in_the_key(linked, write, tmp_path):
    lib = write("l/lib.cu", '#include "factor.h"\n' + CALLEE.format("FACTOR"))
    write("factor.h", "#error not beside the linked source")
    write("inc/factor.h", "#define FACTOR 3")
    far = linked(lib, include_dirs=tmp_path / "inc")
    write("l/factor.h", "#define FACTOR 5")
    near = linked(lib, include_dirs=tmp_path / "inc")
    assert near.data != far.data and "<link[0]>/factor.h" in near.files
    assert near.data == linked(write("m/lib.cu", CALLEE.format(5))).data


def test_another_linker_misses(linked, write, monkeypatch):
    lib, real = write("lib.cu", CALLEE.format(2)), toolchains._linkers
    first = linked(lib)
    later = lambda major: ((path, release, "later") for path, release, _ in real(major))  # noqa: E731
    monkeypatch.setattr(toolchains, "_linkers", later)
    monkeypatch.setattr("jitcache.cache.tiers.with_linker", toolchains.with_linker.__wrapped__)
    assert linked(lib).origin == "compiled" and linked(lib).key != first.key


@pytest.mark.parametrize("options", [[], ["-dlto"]], ids=["objects", "lto"])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a.cu": "__device__ int g() { return 1; }"},
            "'_Z1fi'(?s:.*)name the file that defines it",
        ),
        ({"a.cu": CALLEE.format(1), "b.cu": CALLEE.format(2)}, "(?i)multipl"),
        ({"a.cu": "__device__ int f(int) { return y; }"}, r'l/a.cu\(1\): error: identifier "y"'),
        ({"a.cubin": "no cubin"}, "the linker cannot use .*l/a.cubin"),
    ],
    ids=["undefined", "twice", "error", "garbage"],
)
def test_a_bad_link_is_an_error_at_build_time(files, message, options, linked, write):
    with pytest.raises(CompileError, match=message):
        linked(*(write(f"l/{name}", text) for name, text in files.items()), options=options)


def test_a_missing_file_is_named(linked, tmp_path):
    with pytest.raises(UsageError, match=r"link names .*absent\.o, and there is no such file"):
        linked(tmp_path / "absent.o")


def test_a_bundle_serves_with_no_linker_and_no_source(example, command, tmp_path, monkeypatch):
    assert command("prebuild", "m.toml", "--bundle", "b", "--json")["compiled"] == 2
    assert (tmp_path / "b").read_bytes()[8] == 2  # which earlier releases refuse by its number
    assert "float taps[3]" in command("show", "filter", "--bundle", "b", "--arch", ARCH)

    monkeypatch.setattr(toolchains, "_linkers", lambda major: ())
    monkeypatch.setattr("jitcache.cache.tiers.with_linker", toolchains.with_linker.__wrapped__)
    registry = Registry("empty", bundles="b")
    for folder in (tmp_path, tmp_path / "absent"):
        assert example(folder, registry=registry).compile(arch=ARCH, T="float").origin == "bundle"
    assert registry.lookup("filter", arch=ARCH, T="float")["gain"].cubin.entry == "gain"
    with pytest.raises(jitcache.ToolchainError, match=r"link= needs nvJitLink .* pip install"):
        example(registry=registry).compile(arch=ARCH, T="double")

    (tmp_path / "activation.cu").write_text("__device__ float activate(float x) { return x; }")
    with pytest.raises(CacheMiss, match=r"the linked file <link\[0\]>/activation.cu has changed"):
        example(registry=Registry("empty", bundles="b", frozen=True)).compile(arch=ARCH, T="float")


def test_a_record_replays_modules_in_another_place(example, tmp_path):
    with jitcache.record(tmp_path / "run.jsonl"):
        unlinked = Module.from_source(VARIABLES, ["a", "b<int>"]).compile(arch=ARCH)
        cubins = [example().compile(arch=ARCH, T="float"), unlinked]
    moved = tmp_path.rename(tmp_path.with_name(tmp_path.name + "-moved"))
    with ThreadPoolExecutor(1) as pool:
        keywords = {"bundle": moved / "b", "executor": pool, "registry": Registry(moved / "new")}
        jitcache.prebuild(moved / "run.jsonl", **keywords)
    assert {it.to_bytes() for it in Bundle(moved / "b")} == {it.to_bytes() for it in cubins}


def test_a_module_of_one_entry_is_not_that_kernel(new_registry):
    keywords = {"name": "a", "registry": new_registry()}
    assert not Kernel.from_source(VARIABLES, "a", **keywords).compile(arch=ARCH).module
    assert Module.from_source(VARIABLES, "a", **keywords).compile(arch=ARCH).module

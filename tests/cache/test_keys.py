"""Keys follow content: every edit that matters misses, and nothing else does."""

import os
import shutil

import pytest

import jitcache
from jitcache import Kernel

SOURCE = """
#include "near.cuh"
#include <far.cuh>
// #include "unused.cuh"
#if __has_include("optional.cuh")
#include "optional.cuh"
#endif
#define NAMED(x) #x
#include NAMED(computed.cuh)
namespace { __device__ int counter; }
__global__ void k(int* p) { assert(*p); *p = NEAR + NESTED + FAR + COMPUTED + DEEP + counter++; }
"""
HEADERS = {
    "src/near.cuh": '#pragma once\n#include "sub/nested.cuh"\n#define NEAR 1\n',
    "src/sub/nested.cuh": '#pragma once\n#include "../near.cuh"\n#define NESTED 1\n',
    "my include/far.cuh": "#define FAR 1\n",
    "my include/computed.cuh": '#include "deep.cuh"\n#define COMPUTED 1\n',
    "my include/deep.cuh": "#define DEEP 1\n",
}


@pytest.fixture
def build(write, tmp_path, new_registry):
    for name, text in {"src/k.cu": SOURCE, "src/unused.cuh": "", **HEADERS}.items():
        write(f"tree/{name}", text)

    def build(tree="tree", registry=None, **keywords):
        root = tmp_path / tree
        keywords.update(include_dirs=[root / "my include"], registry=registry or new_registry())
        return Kernel(root / "src/k.cu", "k", **keywords).compile(arch="sm_80")

    return build


def test_tiers(build, new_registry):
    registry = new_registry()
    cubins = [build(registry=registry), build(registry=registry), build()]
    assert [cubin.origin for cubin in cubins] == ["compiled", "memory", "disk"]
    assert len({cubin.to_bytes() for cubin in cubins}) == 1


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize("same_process", [True, False])
def test_an_edit_to_any_header_misses(header, same_process, build, tmp_path, new_registry):
    registry = new_registry() if same_process else None
    before = build(registry=registry)
    path = tmp_path / "tree" / header
    times = os.stat(path)
    path.write_text(path.read_text().replace(" 1", " 2"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    after = build(registry=registry)
    assert after.origin == "compiled"
    assert after.key != before.key and after.data != before.data


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("optional.cuh", "#undef FAR\n#define FAR 5\n"),
        ("far.cuh", "#define FAR 5\n"),
        ("computed.cuh", "#define COMPUTED 5\n#define DEEP 5\n"),
    ],
)
def test_a_new_file_that_the_compiler_would_find_misses(name, text, build, write):
    before = build()
    write(f"tree/src/{name}", text)
    assert build().data != before.data


def test_touching_and_moving_hit(build, tmp_path, write):
    before = build()
    shutil.move(tmp_path / "tree", tmp_path / "élsewhere")
    for path in (tmp_path / "élsewhere").rglob("*"):
        os.utime(path, (1, 1))
    write("élsewhere/src/unused.cuh", "an edit to a header that nothing reaches")
    after = build("élsewhere")
    assert (after.origin, after.key) == ("disk", before.key)


def test_line_endings_and_a_byte_order_mark_hit(build, tmp_path):
    before = build()
    for path in (tmp_path / "tree").rglob("*.cu*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert build().key == before.key


def test_two_builds_in_two_places_are_identical(build, tmp_path, nvrtc):
    shutil.copytree(tmp_path / "tree", tmp_path / "deeper/copy")
    first = build("tree", jitcache.Registry(tmp_path / "a", nvrtc=nvrtc))
    second = build("deeper/copy", jitcache.Registry(tmp_path / "b", nvrtc=nvrtc))
    assert first.origin == second.origin == "compiled"
    assert first.to_bytes() == second.to_bytes()
    assert str(tmp_path).encode() not in first.to_bytes()


def test_options_and_defines_miss_and_the_name_does_not(build):
    key = build().key
    assert build(options=["--use_fast_math"]).key != key
    assert build(defines={"EXTRA": 1}).key != key
    renamed = build(name="other")
    assert (renamed.origin, renamed.name, renamed.key) == ("disk", "other", key)


def test_another_compiler_misses(build, new_registry, nvrtc):
    default, chosen = build(), build(registry=new_registry(nvrtc=nvrtc))
    same = default.toolchain.startswith(f"NVRTC {nvrtc}.")
    assert chosen.origin == ("disk" if same else "compiled")
    assert chosen.request == default.request


def test_the_working_directory_shadows_nothing(write, tmp_path, monkeypatch):
    write("include/value.h", "#define VALUE 1")
    write("value.h", "#define VALUE 2")
    write("cuda_fp16.h", "#error shadowed")
    monkeypatch.chdir(tmp_path)
    source = '#include "value.h"\n#include "cuda_fp16.h"\n__global__ void k() {}'
    kernel = Kernel.from_source(source, "k", include_dirs="include", constants={"v": "VALUE"})
    assert kernel.compile(arch="sm_80").constants == {"v": 1}


def test_an_edit_during_a_compile_is_not_stored_under_the_old_key(build, write, monkeypatch):
    from jitcache.compiler import nvrtc

    run_worker, edits = nvrtc.run_worker, ["#define FAR 9\n"]

    def edit_and_run(*args):
        if edits:
            write("tree/my include/far.cuh", edits.pop())
        return run_worker(*args)

    monkeypatch.setattr(nvrtc, "run_worker", edit_and_run)
    edited = build()
    write("tree/my include/far.cuh", HEADERS["my include/far.cuh"])
    original = build()
    assert original.origin == "compiled" and original.data != edited.data

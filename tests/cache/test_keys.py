"""Keys follow content: every edit that matters misses, and nothing else does."""

import errno
import os
import shutil
import sys

import pytest

import jitcache
from jitcache import Kernel
from jitcache.store.bundle import write_bundle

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


USE_V = "\n__global__ void k(int* p) { *p = V; }"


@pytest.fixture
def value(tmp_path, new_registry):
    def value(source="k.cu", registry=None, **keywords):
        keywords |= {"constants": {"v": "V"}, "registry": registry or new_registry()}
        return Kernel(tmp_path / source, "k", **keywords).compile(arch="sm_80")

    return value


def test_builds_of_other_headers_live_side_by_side(value, write, command, tmp_path):
    write("k.cu", '#define H "c.h"\n#include H' + USE_V)
    for name, text in {
        "a/c.h": "#define V 1",
        "b/c.h": '#include "d.h"',
        "b/d.h": "#define V 2",
    }.items():
        write(name, text)
    table = '[[kernel]]\nsource = "k.cu"\nentry = "k"\nconstants.v = "V"\n'
    tables = (f'{table}name = "{it}"\ninclude_dirs = "{it}"\n' for it in "ab")
    command("prebuild", write("k.toml", 'archs = "sm_80"\n' + "".join(tables)), "--bundle", "k")

    for registry, origin in ((None, "disk"), (jitcache.Registry(bundles="k"), "bundle")):
        cubins = [value(include_dirs=it, registry=registry) for it in "ab"]
        assert [(it.constants["v"], it.origin) for it in cubins] == [(1, origin), (2, origin)]
    write("k.toml", (tmp_path / "k.toml").read_text().replace('dirs = "a"', 'dirs = "b"'))
    assert "1 current, 1 not" in command("prebuild", "k.toml", "--bundle", "k", "--check", expect=1)


def test_a_link_is_followed_anew(write, tmp_path):
    for number in (1, 2):
        write(f"v{number}/c.h", f"#define V {number}")
    link, seen = tmp_path / "current", []
    link.symlink_to("v1")
    kernel = Kernel.from_source(
        "#include <c.h>" + USE_V, "k", include_dirs=link, constants={"v": "V"}
    )
    for target in ("v1", "v2"):
        link.unlink()
        link.symlink_to(target)
        seen.append(kernel.compile(arch="sm_80").constants["v"])
    assert seen == [1, 2]


def test_pragma_once_tells_a_link_from_a_copy(value, write, tmp_path):
    write("k.cu", 'constexpr int V = 0\n#include "a.h"\n#include "b.h"\n;' + USE_V)
    (tmp_path / "b.h").symlink_to(first := write("a.h", "#pragma once\n+ 1"))
    assert value().constants == {"v": 1}
    (tmp_path / "b.h").unlink()
    shutil.copy(first, tmp_path / "b.h")
    assert value().constants == {"v": 2}


def test_lookup_follows_an_edit_and_its_undo(value, write, new_registry):
    registry = new_registry()
    for number in (1, 2, 1):
        write("k.cu", f"#define V {number}{USE_V}")
        value(registry=registry)
        for asked in (registry, new_registry()):
            assert asked.lookup("k", arch="sm_80").cubin.constants == {"v": number}


@pytest.mark.parametrize("option", ["-lineinfo", "-G"])
def test_neither_place_nor_time_enters_a_cubin(option, value, write, tmp_path, nvrtc, monkeypatch):
    body = "__global__ void k(const char** p) { *p = __FILE__ __DATE__ __TIME__; p[1] = where(); }"
    cubins = []
    for age, place in enumerate(["one", "deeper/two"]):
        monkeypatch.setenv("TZ", f"UTC+{age}")
        write(f"{place}/src/k.cu", f"#include <cuda_fp16.h>\n#include <c.h>\n{body}")
        header = write(f"{age}/c.h", "#define V 1\nconst char* where() { return __FILE__; }")
        os.utime(header, (age, age))
        registry = jitcache.Registry(tmp_path / place / "cache", nvrtc=nvrtc)
        cubins.append(
            value(f"{place}/src/k.cu", registry, include_dirs=header.parent, options=option)
        )
    assert cubins[0] == cubins[1] and b"1970" in cubins[0].data
    assert not any(path.encode() in cubins[0].data for path in (str(tmp_path), sys.prefix))


def test_the_sources_name_is_in_its_key(value, write):
    cubins = [
        value(write(name, "constexpr int V = sizeof(__FILE__);" + USE_V))
        for name in ("a.cu", "bb.cu")
    ]
    assert [cubin.constants["v"] for cubin in cubins] == [5, 6]


@pytest.fixture
def deployed(value, write, tmp_path):
    """Serves from a bundle, frozen."""
    write("k.cu", "#include <c.h>" + USE_V)
    keywords = {"include_dirs": write("library/c.h", "#define V 1").parent}
    write_bundle(tmp_path / "k.bundle", [value(**keywords)])
    settings = {"bundles": tmp_path / "k.bundle", "frozen": True}
    return lambda: value(registry=jitcache.Registry(tmp_path / "none", **settings), **keywords)


@pytest.mark.parametrize("name", ["k.cu", "library/c.h", "c.h"])
@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
def test_an_io_error_is_an_error(name, code, deployed, tmp_path, monkeypatch):
    def failing(function):
        def call(path, *args, **keywords):
            if path == str(tmp_path / name):
                raise OSError(code, os.strerror(code))
            return function(path, *args, **keywords)

        return call

    assert deployed().origin == "bundle"
    for function in ("open", "stat", "lstat"):
        monkeypatch.setattr(os, function, failing(getattr(os, function)))
    with pytest.raises(jitcache.UsageError, match=f"cannot read .*{name}: {os.strerror(code)}"):
        deployed()


@pytest.mark.parametrize("kind", ["loop", "pipe", "huge"])
def test_a_header_that_the_compiler_cannot_read_is_an_error(kind, value, write, tmp_path):
    write("k.cu", '#if __has_include("c.h")\n#endif\n#define V 1' + USE_V)
    path = tmp_path / "c.h"
    if kind == "huge":
        os.truncate(write("c.h", ""), 3 << 30)
    else:
        path.symlink_to(path) if kind == "loop" else os.mkfifo(path)
    cause = {"loop": "symbolic links", "pipe": "a pipe", "huge": "limit of 256 MiB"}[kind]
    with pytest.raises(jitcache.UsageError, match=rf"cannot read .*c\.h: .*{cause}"):
        value()


def test_a_frozen_process_is_told_of_a_missing_include_folder(deployed, tmp_path):
    shutil.rmtree(tmp_path / "library")
    with pytest.raises(jitcache.CacheMiss) as miss:
        deployed()
    assert miss.value.differences == [f"the include folder {tmp_path / 'library'} is missing"]

"""Random trees, include forms and edits: every tier serves what plain NVRTC makes of the files.

DIFFERENTIAL_STEPS sets the steps for each seed.
"""

import os
import random
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import jitcache
from jitcache import CacheMiss, CompileError, Kernel, Registry
from jitcache.compiler import sources
from jitcache.compiler.toolchain import find_toolchain
from jitcache.compiler.worker import main as worker

STEPS = int(os.environ.get("DIFFERENTIAL_STEPS", 40))

FOLDERS = ["src", "src/sub", "a", "a/sub", "b", "b/sub", "v1", "v2"]  # src/link leads to a `v`
HEADERS = ["h0.h", "h1.h", "h2.h", "h3.h"]  # each includes only later ones
AT_FILE_SCOPE = {"pre.h": "PRE", "string.h": "OWN", "math_constants.h": "SHADOW"}
FORMS = [
    '#if __has_include("{0}")\n#include "{0}"\n#endif',
    "#if __has_include(<{0}>)\n#include <{0}>\n#endif",
    '#undef H\n#define H "{0}"\n#if __has_include(H)\n#include H\n#endif',
    "#if HAS(<{0}>)\n#include STRING({0})\n#endif",
    "#if HAS(STRING({0}))\nh = h * 7;\n#endif",
    '%:if __has_include("{0}")\n%:  inc\\\nlude /* */ "{0}"\n%:endif',
    'h += sizeof(R"x(" /*)x");\n#if HAS("{0}")\n#include "{0}"\n#endif\n/* */',
    '#if 0\n#include "{0}"\n#endif',
]
SOURCE = """#define STRING(x) #x
#define HAS(x) __has_include(x)
#include "string.h"
#include <math_constants.h>
{defaults}
constexpr unsigned long long value() {{
  unsigned long long h = PRE + 10 * OWN + 100 * SHADOW;
{includes}
  return h >> 1;
}}
template <unsigned long long> __global__ void oracle();
__global__ void k(unsigned long long* p) {{ *p = value(); }}
"""


class Project:
    def __init__(self, root, rng):
        self.root, self.rng, self.history = root, rng, []
        for folder in [*FOLDERS, "std"]:
            (root / folder).mkdir(parents=True)
        (root / "std/string.h").write_text("")
        (root / "std/pre.h").write_text("")
        (root / "src/link").symlink_to("../v1")
        self.include_dirs, self.options = ["a", "b"], []
        self.edit_source()
        for _ in range(12):
            self.edit_header()

    def includes(self, names, count):
        prefixes = ["", "", "", "sub/", "../", "../b/", "link/", "link/../a/", f"{self.root}/v2/"]
        spellings = (self.rng.choice(prefixes) + self.rng.choice(names) for _ in range(count))
        return "\n".join(self.rng.choice(FORMS).format(it) for it in spellings)

    def any_header(self, names=HEADERS):
        return self.root / self.rng.choice(FOLDERS) / self.rng.choice(names)

    def edit_source(self):
        defaults = (f"#ifndef {it}\n#define {it} 0\n#endif" for it in AT_FILE_SCOPE.values())
        text = SOURCE.format(defaults="\n".join(defaults), includes=self.includes(HEADERS, 5))
        (self.root / "src/k.cu").write_text(text)

    def edit_header(self):
        path = self.any_header()
        later = HEADERS[HEADERS.index(path.name) + 1 :]
        lines = [f"h = h * 31 + {self.rng.randint(1, 9)};", self.includes(later, 2 * bool(later))]
        if path.parent.name == "a" and self.rng.random() < 0.4:
            lines.append(f"#if __has_include_next(<{path.name}>)")
            lines.append(f"#include_next <{path.name}>\n#endif")
        path.unlink(missing_ok=True)
        path.write_text("\n".join([self.rng.choice(["#pragma once", ""]), *lines, ""]))

    def edit_in_place_and_keep_the_times(self):
        for path in self.rng.choices(sorted(self.root.glob("**/h?.h")) or [self.any_header()], k=4):
            with suppress(FileNotFoundError):
                status, digit = path.stat(), self.rng.randint(1, 9)
                path.write_text(re.sub(r"31 \+ \d", f"31 + {digit}", path.read_text()))
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def shadow(self):
        name, macro = self.rng.choice([*AT_FILE_SCOPE.items()])
        self.any_header([name]).write_text(f"#define {macro} {self.rng.randint(1, 9)}\n")

    def remove(self):
        self.any_header([*HEADERS, *AT_FILE_SCOPE]).unlink(missing_ok=True)

    def link_or_copy(self):
        path = self.any_header()
        target = self.any_header([path.name]).resolve()
        if target.exists() and target != path:
            path.unlink(missing_ok=True)
            self.rng.choice([os.symlink, os.link, shutil.copy])(target, path)

    def move_the_linked_folder(self):
        (self.root / "src/link").unlink()
        (self.root / "src/link").symlink_to(self.rng.choice(["../v1", "../v2", "../a/sub"]))

    def change_the_request(self):
        self.include_dirs = self.rng.sample(["a", "b", "v1", "absent"], self.rng.randint(1, 3))
        self.options = self.rng.choice([[], [], ["--pre-include=pre.h"], ["-lineinfo"]])

    def undo(self):
        for path, text in self.rng.choice(self.history[-4:] or [{}]).items():
            path.unlink(missing_ok=True)
            path.write_text(text)

    def change(self):
        files = [it for it in sorted(self.root.glob("**/*.[hc]*")) if it.is_file()]
        self.history.append({path: path.read_text() for path in files})
        rare = [self.edit_source, self.change_the_request, self.move_the_linked_folder, self.shadow]
        common = [self.edit_header, self.edit_in_place_and_keep_the_times, self.link_or_copy]
        self.rng.choice([*rare, *2 * [*common, self.remove, self.undo]])()

    @property
    def search_path(self):
        return [str(self.root / it) for it in (*self.include_dirs, "std")]

    def serve(self, registry):
        keywords = {"include_dirs": self.search_path, "options": self.options, "registry": registry}
        kernel = Kernel(self.root / "src/k.cu", "k", constants={"v": "value()"}, **keywords)
        return kernel.compile(arch="sm_80")

    def manifest(self):
        (self.root / "k.toml").write_text(
            'archs = "sm_80"\n[[kernel]]\nsource = "src/k.cu"\nentry = "k"\n'
            f"constants.v = 'value()'\ninclude_dirs = {self.search_path}\noptions = {self.options}"
        )
        return self.root / "k.toml"


def fresh_value(project, library):
    """Run NVRTC on the live disk, with no snapshot and no cache. None is a failed compile."""
    source, folders = project.root / "src/k.cu", find_toolchain().include_dirs
    paths = [f"-I{it}" for it in (source.parent, *project.search_path, *folders)]
    flags = ["-arch=sm_80", "-default-device", "--no-cache", *paths, *project.options]
    job = {"filename": str(source), "options": flags, "expressions": ["oracle<value()>"]}
    result = worker._compile(library, source.read_bytes(), job)
    return int(re.search(r"Ly(\d+)E", result["names"][0])[1]) if "names" in result else None


def value_of(serve):
    try:
        return serve().constants["v"]
    except CompileError:
        return None


@pytest.fixture(scope="module")
def library():
    if find_toolchain().version < (12, 9):
        pytest.skip("NVRTC before 12.9 starts the driver")
    return worker._load(find_toolchain().library)


@pytest.mark.parametrize("seed", range(4))
def test_every_tier_serves_what_a_fresh_compile_gives(
    seed, library, tmp_path, command, monkeypatch
):
    monkeypatch.setattr(sources, "_SETTLED_NS", 20_000_000)  # so that checksums are remembered
    rng, served, cubins = random.Random(seed), Counter(), {}
    project, bundle = Project(tmp_path / "tree", rng), tmp_path / "k.bundle"

    def node(name):
        return Registry(tmp_path / name, remote=tmp_path / "remote", remote_timeout=120)

    def by_executor():
        with ThreadPoolExecutor(1) as pool:
            keywords = {"bundle": bundle, "executor": pool, "registry": node("cache")}
            return jitcache.prebuild(project.manifest(), **keywords)[0]

    def check(cubin):
        served[cubin.origin] += 1
        assert cubins.setdefault(cubin.key, cubin.data) == cubin.data
        return cubin

    lasting = node("cache")
    ways = [lambda: project.serve(lasting), lambda: project.serve(node("cache")), by_executor]
    for step in range(STEPS):
        project.change()
        expected, where = fresh_value(project, library), f"step {step}"
        served["failed"] += expected is None
        if bundle.exists():
            (verdict,) = command("why", project.manifest(), "--bundle", bundle, "--json")
            try:
                cubin = check(project.serve(Registry(tmp_path / "no", bundles=bundle, frozen=True)))
                assert (cubin.constants["v"], verdict["status"]) == (expected, "current"), where
            except CacheMiss:
                assert verdict["status"] == "stale", where
        for way in rng.sample(ways, 2):
            assert value_of(lambda: check(way())) == expected, where  # noqa: B023
        assert value_of(lambda: check(project.serve(node("other")))) == expected, where
        if expected is not None:
            assert lasting.lookup("k", arch="sm_80").cubin.constants["v"] == expected, where
            lasting._forget()

    print(f"seed {seed}: {STEPS} steps, {len(cubins)} keys, {dict(served)}")
    assert all(served[tier] for tier in ("memory", "bundle", "disk", "remote", "compiled"))
    assert served["failed"] < STEPS / 2

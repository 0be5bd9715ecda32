"""Imports run one way, and the cache-hit path stays light."""

import ast
from importlib.util import resolve_name

import pytest

from support import ROOT

PACKAGE = ROOT / "jitcache"

LAYERS = [
    {"errors", "dtypes", "arch", "variant", "cubin", "settings", "locks", "mounts", "version"},
    {"compiler", "store", "runtime"},
    {"cache"},
    {"kernel"},
    {"ops"},
    {"build"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
ONLY_IN = {"cuda": "runtime", "torch": "ops", "diskcache": "store", "pydantic": "build"}
ONLY_IN |= {"obstore": "store", "distributed": "build", "transformers": "ops"}


def imports_of(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".") for alias in node.names)


@pytest.mark.parametrize("part", sorted({path.stem for path in PACKAGE.glob("*")} & LEVEL.keys()))
def test_imports_run_one_way(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for top, *rest in imports_of(path):
            assert ONLY_IN.get(top, part) == part, f"{path} imports {top}"
            if top == "jitcache" and rest[0] != part:
                sideways = LEVEL[rest[0]] == LEVEL[part] and part not in LAYERS[1]
                assert LEVEL[rest[0]] < LEVEL[part] or sideways, f"{path} imports {rest[0]}"


def test_every_part_has_a_layer():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == LEVEL.keys()


def test_a_cache_hit_loads_no_cuda_and_nothing_heavy(python, scale_cu):
    script = """
import sys, jitcache, jitcache.ops
cubin = jitcache.Kernel("scale.cu", "scale<float, 32>").compile(arch="sm_90a")
heavy = {"cuda.bindings.driver", "torch", "numpy", "pydantic", "typer", "rich"} & sys.modules.keys()
maps = open("/proc/self/maps").read()
print(cubin.origin, *heavy, *(name for name in ("libcuda", "libnvrtc") if name in maps))
"""
    assert [python("-c", script).stdout.strip() for _ in range(2)] == ["compiled", "disk"]

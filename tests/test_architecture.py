"""Imports run one way, and the cache-hit path stays light."""

import ast
import re
from importlib.util import resolve_name

import pytest

from jitcache import ops
from support import ROOT

PACKAGE = ROOT / "jitcache"

LAYERS = [
    {"errors", "dtypes", "arch", "variant", "cubin", "settings", "locks", "mounts", "version"},
    {"compiler", "store", "runtime"},
    {"cache"},
    {"kernel"},
    {"tuning"},
    {"ops"},
    {"build", "integrations"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
ONLY_IN = {
    "cuda": ("runtime",),
    "torch": ("ops", "integrations", "runtime/torch_internals.py"),
    "transformers": ("integrations",),
    "vllm": ("integrations/vllm",),
    "diskcache": ("store",),
    "obstore": ("store",),
    "pydantic": ("build",),
    "distributed": ("build",),
}
# `jitcache.ops` also offers this function, and imports it only when it is asked for.
UPWARDS = {("ops/__init__.py", "integrations")}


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
        own = str(path.relative_to(PACKAGE))
        for top, *rest in imports_of(path):
            assert own.startswith(ONLY_IN.get(top, "")), f"{path} imports {top}"
            if top == "jitcache" and rest[0] != part and (own, rest[0]) not in UPWARDS:
                sideways = LEVEL[rest[0]] == LEVEL[part] and part not in LAYERS[1]
                assert LEVEL[rest[0]] < LEVEL[part] or sideways, f"{path} imports {rest[0]}"


def test_what_operators_share_knows_none_of_them():
    for path in PACKAGE.glob("ops/host/*.py"):
        assert not any(
            name[:2] == ["jitcache", "ops"] and name[2] != "host" for name in imports_of(path)
        )


def test_torchs_private_names_are_reached_only_through_torch_internals():
    private = re.compile(r"torch\.(\w+\.)*_[a-zA-Z]")
    for path in PACKAGE.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        names = [ast.unparse(it) for it in nodes if isinstance(it, ast.Attribute)]
        names += map(".".join, imports_of(path))
        assert not any(map(private.match, names)), path


def test_type_checkers_see_all_that_ops_offers():
    typed = {name[-1] for name in imports_of(PACKAGE / "ops/__init__.py") if name[0] == "jitcache"}
    assert typed == set(ops.__all__)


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

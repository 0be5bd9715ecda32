"""How lookups and prebuild scale. Needs no GPU."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from jitcache import Kernel, Registry
from jitcache.compiler import nvrtc
from jitcache.compiler.sources import Sources
from jitcache.store.bundle import Bundle, write_bundle

from .measure import print_table

SOURCE = Path(__file__).parent.parent / "examples/scale.cu"
ENTRY, ARCH = "scale<{T}, {BLOCK}>", "sm_90a"
FEW, MANY = 100, 10_000
ROUNDS = 30

Row = tuple[str, str, str]


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def fill(folder: Path, count: int) -> None:
    """Make a cache and a bundle in which one real cubin stands under each variant's real keys."""
    registry = Registry(folder, bundles=())
    kernel = Kernel(SOURCE, ENTRY, registry=registry)
    real, sources = kernel.compile(arch=ARCH, T="float", BLOCK=1), Sources(kernel._template)
    cubins = []
    for block in range(1, count + 1):
        variant = kernel._template.variant(ARCH, {"T": "float", "BLOCK": block})
        request = nvrtc.request_key(variant, sources)
        key = nvrtc.build_key(request, registry._tiers.toolchain)
        cubins.append(real._replace(params=variant.params, request=request, key=key))
        registry._tiers.disk.put(key, cubins[-1], 0.0)
    write_bundle(folder / "k.bundle", cubins)


def first_uses(folder: Path, count: int, tier: str, call: str) -> list[float]:
    """Time the first use of random variants in a new registry."""
    registry = Registry(folder, bundles=folder / "k.bundle" if tier == "bundle" else ())
    kernel = Kernel(SOURCE, ENTRY, registry=registry)
    find = kernel.specialize if call == "specialize" else partial(registry.lookup, "scale")
    blocks = random.sample(range(1, count + 1), FEW)
    times = [seconds(partial(find, arch=ARCH, T="float", BLOCK=block)) for block in blocks]
    assert registry.stats().hits[tier] == FEW
    return times


def lookups(root: Path) -> Iterator[Row]:
    for tier in ("bundle", "disk"):
        for call in ("specialize", "lookup"):
            times: dict[int, list[float]] = {FEW: [], MANY: []}
            for count in [FEW, MANY] * ROUNDS:
                times[count] += first_uses(root / str(count), count, tier, call)
            few, many = (median(times[count]) * 1e6 for count in times)
            yield (
                f"First `{call}`, from {tier}, among {FEW} and {MANY:,} entries",
                f"{few:.0f} us and {many:.0f} us: {many / few:.2f}x",
                "at most 1.5x",
            )


def opening(root: Path) -> Row:
    def bytes_read() -> tuple[int, int]:
        """Return the process's count, and what this very read adds to it."""
        report = Path("/proc/self/io").read_bytes()
        return int(report.split()[1]), len(report)

    path = root / str(MANY) / "k.bundle"
    took = median(seconds(partial(Bundle, path)) for _ in range(ROUNDS))
    before = sum(bytes_read())
    Bundle(path)
    read = bytes_read()[0] - before
    return (
        f"Opening a bundle of {path.stat().st_size / 1e6:.0f} MB",
        f"{took * 1e6:.0f} us, {read} bytes read",
        "no cubin read",
    )


def prebuild(cache: Path, dtype: str, count: int, expected: str, *options: str) -> float:
    """Time the whole command, Python's start included."""
    manifest = cache.with_suffix(".toml")
    manifest.write_text(
        f"archs = '{ARCH}'\n[[kernel]]\nsource = '{SOURCE}'\nentry = '{ENTRY}'\n"
        f"matrix = {{ T = '{dtype}', BLOCK = {list(range(1, count + 1))} }}"
    )
    command = [sys.executable, "-m", "jitcache", "prebuild", str(manifest), *options]
    environment = {**os.environ, "JITCACHE_DIR": str(cache)}
    start = time.perf_counter()
    output = subprocess.check_output(command, env=environment, text=True)
    assert f"{count} {expected}" in output
    return time.perf_counter() - start


def idle_prebuild(root: Path) -> Row:
    options = ("--bundle", str(root / "idle.bundle"))
    few, many = (
        median(prebuild(root / str(count), "float", count, "cached", *options) for _ in range(3))
        for count in (FEW, MANY)
    )
    return (
        f"`prebuild --bundle` with nothing to compile, {FEW} and {MANY:,} variants",
        f"{few:.2f} s and {many:.2f} s: {many / MANY * 1e3:.2f} ms a variant",
        "under 1 ms",
    )


def speed_up(root: Path) -> Row:
    cores = len(os.sched_getaffinity(0))
    count = min(1024, 50 * cores)
    times: dict[int, list[float]] = {1: [], cores: []}
    for jobs in [1, cores] * 3:
        times[jobs].append(prebuild(root / "cold", "float16", count, "compiled", f"-j{jobs}"))
        shutil.rmtree(root / "cold")
    one, every = min(times[1]), min(times[cores])
    return (
        f"`prebuild` of {count} cold variants, on 1 and {cores} cores",
        f"{one:.1f} s and {every:.1f} s: {one / every / cores:.0%} of linear",
        "at least 80%",
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for count in (FEW, MANY):
            fill(root / str(count), count)
        rows = [*lookups(root), opening(root), idle_prebuild(root), speed_up(root)]
    print_table("Scale", ("Case", "Measured", "Target"), rows)

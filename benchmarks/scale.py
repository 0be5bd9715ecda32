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
from jitcache.compiler.keys import build_key, request_key
from jitcache.compiler.packages import find_folder
from jitcache.compiler.sources import Sources
from jitcache.store.bundle import Bundle, write_bundle

from .measure import in_new_process, print_table

SOURCE = Path(__file__).parent.parent / "examples/scale.cu"
GEMM = Path(__file__).with_name("cutlass_gemm.cu")
ENTRY, ARCH = "scale<{T}, {BLOCK}>", "sm_90a"
FEW, MANY, LISTED = 100, 10_000, 20_000
ROUNDS = 30

Row = tuple[str, str]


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
        request = request_key(variant, sources)
        key = build_key(request, registry._tiers.toolchain)
        cubins.append(
            real._replace(params=variant.params, recipe=variant.recipe, request=request, key=key)
        )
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
    )


def command(cache: Path, expected: str, *arguments: str) -> float:
    """Time a whole command, Python's start included."""
    environment = {**os.environ, "JITCACHE_DIR": str(cache)}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "jitcache", *arguments], env=environment, capture_output=True
    )
    took = time.perf_counter() - start
    assert expected in done.stdout.decode(), done.stderr
    return took


def manifest(cache: Path, dtype: str, blocks: range, source: Path = SOURCE) -> str:
    path = cache.with_suffix(".toml")
    path.write_text(
        f"archs = '{ARCH}'\n[[kernel]]\nsource = '{source}'\nentry = '{ENTRY}'\n"
        f"matrix = {{ T = '{dtype}', BLOCK = {list(blocks)} }}"
    )
    return str(path)


def prebuild(cache: Path, dtype: str, count: int, expected: str, *options: str) -> float:
    variants = manifest(cache, dtype, range(1, count + 1))
    return command(cache, f"{count} {expected}", "prebuild", variants, *options)


def checks(root: Path) -> Iterator[Row]:
    cache, edited, stored = root / str(MANY), root / SOURCE.name, range(1, MANY + 1)
    edited.write_text(SOURCE.read_text() + "// edited")

    def check(expected: str, blocks: range, source: Path) -> float:
        arguments = ("prebuild", manifest(cache, "float", blocks, source), "--check")
        bundle = ("--bundle", str(cache / "k.bundle"))
        return median(command(cache, expected, *arguments, *bundle) for _ in range(3))

    passing = check(f"{MANY} current", stored, SOURCE)
    yield f"`--check` of {MANY:,} current variants", f"{passing:.2f} s"
    others = range(MANY + 1, 2 * MANY + 1)
    for state, blocks, source in (("stale", stored, edited), ("missing", others, SOURCE)):
        failing = check(f"{MANY} not", blocks, source)
        yield f"The same, all {state}", f"{failing:.2f} s: {failing / passing:.1f}x"


def listing(root: Path) -> Row:
    cache = root / str(LISTED)
    disk, bundle = (
        median(command(cache, f"BLOCK={LISTED}", "ls", *where) for _ in range(3))
        for where in ((), ("--bundle", str(cache / "k.bundle")))
    )
    return (
        f"`ls` of {LISTED:,} entries, in the cache and a bundle",
        f"{disk:.2f} s and {bundle:.2f} s",
    )


def time_gemm_hits(cache: str) -> str:
    """Return the milliseconds of a process's first `specialize`, of a second's, and of a repeat."""
    entry, registry = "cutlass::device_kernel<Gemm<{T}>>", Registry(cache, bundles=(), nvrtc=12)
    kernel = Kernel(GEMM, entry, include_packages="cutlass", registry=registry)
    calls = [partial(kernel.specialize, arch=ARCH, T=it) for it in ("half_t", "bfloat16_t")]
    calls.append(partial(kernel.compile, arch=ARCH, T="half_t"))
    return " ".join(str(1e3 * seconds(call)) for call in calls)


def large_tree(root: Path) -> Iterator[Row]:
    if not find_folder("<cutlass>"):
        yield "A CUTLASS GEMM", "not measured: it needs the wheel nvidia-cutlass"
        return
    _, *runs = (in_new_process(time_gemm_hits, str(root / "gemm")).split() for _ in range(6))
    first, further, again = (median(map(float, column)) for column in zip(*runs, strict=True))
    yield "A CUTLASS GEMM from disk: a process's first `specialize`", f"{first:.1f} ms"
    yield "The same, a further variant, whose cubin has 1.7 MB", f"{further:.1f} ms"
    yield "The same, a variant in memory: checking its 300 headers", f"{again:.1f} ms"


def idle_prebuild(root: Path) -> Row:
    options = ("--bundle", str(root / "idle.bundle"))
    few, many = (
        median(prebuild(root / str(count), "float", count, "cached", *options) for _ in range(3))
        for count in (FEW, MANY)
    )
    return (
        f"`prebuild --bundle` with nothing to compile, {FEW} and {MANY:,} variants",
        f"{few:.2f} s and {many:.2f} s: {many / MANY * 1e3:.2f} ms a variant",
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
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for count in (FEW, MANY, LISTED):
            fill(root / str(count), count)
        rows = [*lookups(root), opening(root), idle_prebuild(root), *checks(root), listing(root)]
        rows += [speed_up(root), *large_tree(root)]
    print_table("Scale", ("Case", "Measured"), rows)

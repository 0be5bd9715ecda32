"""Loading a small cached kernel in a new process, beside CuPy's and cuda.core's caches."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from cuda.bindings import driver

import jitcache
from jitcache.store.bundle import write_bundle

from .measure import in_new_process, print_table, require_gpu

KERNELS, PROCESSES = 50, 3

Loader = Callable[[int], object]


def source(number: int) -> str:
    return f"""extern "C" __global__ void add{number}(float* y, const float* x, float a, int n) {{
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) y[i] = a * x[i] + {number};
    }}"""


def from_cuda_core(folder: Path) -> Loader:
    from cuda.core import Device, Program, ProgramOptions
    from cuda.core.utils import FileStreamProgramCache

    Device().set_current()
    cache, options = FileStreamProgramCache(folder / "core"), ProgramOptions(arch="sm_90")

    def load(number: int) -> object:
        code = Program(source(number), "c++", options).compile("cubin", cache=cache)
        kernel = code.get_kernel(f"add{number}")
        return kernel, driver.cuKernelGetFunction(kernel.handle)  # or it loads at its first launch

    return load


def from_cupy(folder: Path) -> Loader:
    import cupy

    return lambda number: cupy.RawKernel(source(number), f"add{number}").kernel


def by_source(registry: jitcache.Registry) -> Loader:
    make = jitcache.Kernel.from_source
    return lambda number: make(source(number), f"add{number}", registry=registry).specialize()


def from_disk(folder: Path) -> Loader:
    return by_source(jitcache.Registry(folder / "disk", bundles=()))


def from_bundle(folder: Path) -> Loader:
    return by_source(jitcache.Registry(folder / "none", bundles=folder / "bundle", frozen=True))


def from_bundle_by_name(folder: Path) -> Loader:
    registry = jitcache.Registry(folder / "none", bundles=folder / "bundle", frozen=True)
    return lambda number: registry.lookup(f"add{number}")


LOADERS = {  # and the peer of each
    "cuda.core's cache": (from_cuda_core, "cuda.core's cache"),
    "bundle, by source": (from_bundle, "cuda.core's cache"),
    "bundle, by name": (from_bundle_by_name, "cuda.core's cache"),
    "CuPy's cache": (from_cupy, "CuPy's cache"),
    "disk cache": (from_disk, "CuPy's cache"),
}


def time_loads(name: str, folder: str) -> float:
    """Return the mean microseconds of a load, after one that pays for the set-up."""
    load = LOADERS[name][0](Path(folder))
    loaded = [load(KERNELS)]
    start = time.perf_counter()
    loaded += map(load, range(KERNELS))
    return 1e6 * (time.perf_counter() - start) / KERNELS


def main() -> None:
    gpu = require_gpu()
    with tempfile.TemporaryDirectory() as folder:

        def run(name: str) -> float:
            return float(in_new_process(time_loads, name, folder, CUPY_CACHE_DIR=f"{folder}/cupy"))

        cubins = (f.cubin for f in map(from_disk(Path(folder)), range(KERNELS + 1)))
        write_bundle(f"{folder}/bundle", cubins)
        for peer in {peer for _, peer in LOADERS.values()}:
            run(peer)  # fills its cache
        runs = [{name: run(name) for name in LOADERS} for _ in range(PROCESSES)]
    times = {name: median(run[name] for run in runs) for name in LOADERS}
    rows = [
        (name, f"{times[name]:.0f}", f"{times[name] / times[peer]:.2f}x")
        for name, (_, peer) in LOADERS.items()
    ]
    print_table(f"Loading a cached kernel, {gpu}", ("From", "us", "Cost"), rows)

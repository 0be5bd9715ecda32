"""Loading a small cached kernel in a new process, beside CuPy's and cuda.core's caches."""

import gc
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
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


LOADERS = {  # with the module that is imported before the clock starts, and the peer
    "cuda.core's cache": (from_cuda_core, "cuda.core.utils", "cuda.core's cache"),
    "bundle, by source": (from_bundle, "jitcache", "cuda.core's cache"),
    "bundle, by name": (from_bundle_by_name, "jitcache", "cuda.core's cache"),
    "CuPy's cache": (from_cupy, "cupy", "CuPy's cache"),
    "disk cache": (from_disk, "jitcache", "CuPy's cache"),
}


def time_loads(name: str, folder: str) -> str:
    """Return the mean microseconds of a load: from the cache's opening, and from its second."""
    loader, module, _ = LOADERS[name]
    import_module(module)
    driver.cuInit(0)
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    gc.collect()  # one that the imports have made due would take as long as 20 loads

    start = time.perf_counter()
    load = loader(Path(folder))
    loaded = [load(0)]
    second = time.perf_counter()
    loaded += map(load, range(1, KERNELS))
    end = time.perf_counter()
    return f"{1e6 * (end - start) / KERNELS} {1e6 * (end - second) / (KERNELS - 1)}"


def main() -> None:
    gpu = require_gpu()
    with tempfile.TemporaryDirectory() as folder:

        def run(name: str) -> list[float]:
            output = in_new_process(time_loads, name, folder, CUPY_CACHE_DIR=f"{folder}/cupy")
            return [float(figure) for figure in output.split()]

        with ThreadPoolExecutor() as pool:  # fill the caches
            filled = pool.map(run, {peer for *_, peer in LOADERS.values()})
            functions = pool.map(from_disk(Path(folder)), range(KERNELS))
            write_bundle(f"{folder}/bundle", (function.cubin for function in functions))
            list(filled)
        runs = [{name: run(name) for name in LOADERS} for _ in range(PROCESSES)]

    def cells(name: str, peer: str, column: int) -> tuple[str, str]:
        ours, theirs = (median(run[who][column] for run in runs) for who in (name, peer))
        return f"{ours:.0f}", f"{ours / theirs:.2f}x"

    rows = [
        (name, *cells(name, peer, 0), *cells(name, peer, 1)) for name, (*_, peer) in LOADERS.items()
    ]
    headings = ("From", "us, with set-up", "Cost", "us, after set-up", "Cost")
    print_table(f"Loading a cached kernel, {gpu}", headings, rows)

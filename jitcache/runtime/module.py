"""A cubin loaded in one context, and the launch configurations that are valid for it there."""

import math
from collections.abc import Sequence
from operator import index
from typing import Any, NamedTuple

from ..arch import compatible_archs
from ..cubin import Cubin
from ..errors import Error, UsageError, did_you_mean
from ..variant import describe
from . import driver
from .versions import load_failure

Dims = int | Sequence[int]

MAX_GRID = (2**31 - 1, 65535, 65535)

_DEFAULT_SMEM_LIMIT = 48 * 1024
_PORTABLE_CLUSTER = 8
_MAX_BLOCK = (1024, 1024, 64)
_MAX_CLUSTER = (16, 16, 16)

# By cubin key and context id. Nothing is unloaded, because a CUDA graph may still hold the kernel.
_modules: dict[tuple[str, int], Any] = {}
_handles: dict[tuple[str, int, str], Any] = {}  # likewise, and by symbol


def load_code(cubin: Cubin, device: int, context: int) -> Any:
    """Return the driver's module, of which a context has one. That context must be current."""
    if (key := (cubin.key, context)) not in _modules:
        major, minor = driver.capability(device)
        if cubin.arch not in compatible_archs(major, minor):
            variant = describe(cubin.name, cubin.params, cubin.arch)
            raise UsageError(f"{variant} cannot run on device {device}, an sm_{major}{minor}")
        status, module = driver.api().cuModuleLoadData(cubin.data)
        if status:
            raise load_failure(status, cubin)
        _modules.setdefault(key, module)
    return _modules[key]


class Occupancy(NamedTuple):
    blocks_per_sm: int
    blocks: int  # on the whole GPU at once, and so the most that a cooperative grid may have


class LaunchShape(NamedTuple):
    grid: Dims
    block: Dims | None = None
    smem: int | None = None
    cluster: Dims | None = None
    pdl: bool = False
    cooperative: bool = False


class Module:
    """One kernel, in the thread's context if that is on `device`, and else in the primary one."""

    def __init__(self, cubin: Cubin, device: int) -> None:
        self.cubin, self.device = cubin, device
        with driver.context_on(device) as self.context:
            key = (cubin.key, self.context, cubin.symbol)
            self.handle = (
                _handles[key] if key in _handles else _handles.setdefault(key, self._load())
            )

    def __str__(self) -> str:
        return describe(self.cubin.name, self.cubin.params, self.cubin.arch)

    def _load(self) -> Any:
        module = load_code(self.cubin, self.device, self.context)
        return self._check(driver.api().cuModuleGetFunction(module, self.cubin.symbol.encode()))

    def configure(
        self,
        stream: int,
        grid: Dims,
        block: Dims | None,
        smem: int | None,
        cluster: Dims | None,
        pdl: bool,
        cooperative: bool,
    ) -> Any:
        """Check a launch's shape and return its CUlaunchConfig."""
        cu, constants = driver.api(), self.cubin.constants
        config = cu.CUlaunchConfig()
        config.hStream = stream
        grid = self._dims("grid", grid, MAX_GRID)
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        block = self._dims("block", constants.get("block") if block is None else block, _MAX_BLOCK)
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes = self._allow_smem(constants.get("smem", 0) if smem is None else smem)

        attributes = []
        if cluster is not None:
            attributes.append(attribute := _attribute("CLUSTER_DIMENSION"))
            dims = attribute.value.clusterDim
            dims.x, dims.y, dims.z = self._allow_cluster(cluster, grid)
        if pdl and driver.capability(self.device) >= (9, 0):  # older GPUs run in plain order
            attributes.append(attribute := _attribute("PROGRAMMATIC_STREAM_SERIALIZATION"))
            attribute.value.programmaticStreamSerializationAllowed = 1
        if cooperative:
            attributes.append(attribute := _attribute("COOPERATIVE"))
            attribute.value.cooperative = 1
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def occupancy(self, block: Dims | None, smem: int | None, cluster: Dims | None) -> Occupancy:
        cu, doing = driver.api(), f"querying the occupancy of {self}"
        grid = 1 if cluster is None else cluster
        config = self.configure(0, grid, block, smem, cluster, False, False)
        threads = config.blockDimX * config.blockDimY * config.blockDimZ
        with driver.context_on(self.device):
            query = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
            per_sm = driver.check(query(self.handle, threads, config.sharedMemBytes), doing)
            if cluster is None:
                sms = driver.device_attribute(self.device, "MULTIPROCESSOR_COUNT")
                return Occupancy(per_sm, per_sm * sms)
            clusters = driver.check(cu.cuOccupancyMaxActiveClusters(self.handle, config), doing)
        return Occupancy(per_sm, clusters * config.gridDimX * config.gridDimY * config.gridDimZ)

    def attribute(self, name: str) -> int:
        with driver.context_on(self.device):
            answer = driver.api().cuFuncGetAttribute(_function_attribute(name), self.handle)
        return int(driver.check(answer, f"querying {name} of {self}"))

    def set_attribute(self, name: str, value: int) -> None:
        with driver.context_on(self.device):
            answer = driver.api().cuFuncSetAttribute(self.handle, _function_attribute(name), value)
        driver.check(answer, f"setting {name} of {self} to {value}")

    def prefer_max_carveout(self) -> None:
        """Run with all of an SM's shared memory, and not only the part that this kernel could use.

        The split with L1 changes only on an idle SM, so a dependent launch may otherwise not fit.
        """
        self.set_attribute("PREFERRED_SHARED_MEMORY_CARVEOUT", 100)

    def launch_carefully(self, table: int, status: Any, stream: int, shape: LaunchShape) -> None:
        """Launch under the right context, or raise for the `status` of an attempt that had it.

        The driver refuses a kernel's handle under a context that is not its own. Relying on that
        spares each launch the question of which context is current.
        """
        config = self.configure(stream, *shape)
        if status is None or status.name in driver.WRONG_CONTEXT:
            with driver.context_on(self.device):
                (status,) = driver.api().cuLaunchKernelEx(config, self.handle, table, 0)
        if status:
            raise self._launch_failure(status, config)

    def _launch_failure(self, status: Any, config: Any) -> Error:
        cu = driver.api()
        threads = config.blockDimX * config.blockDimY * config.blockDimZ
        name = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        unknown, most = cu.cuFuncGetAttribute(name, self.handle)
        if not unknown and threads > most:
            return UsageError(f"{self}: block has {threads} threads, and it allows at most {most}")
        return driver.failure(status, f"launching {self}")

    def _dims(self, name: str, value: Any, limits: tuple[int, int, int]) -> tuple[int, int, int]:
        try:
            dims = [*map(index, value)] if isinstance(value, Sequence) else [index(value)]
        except TypeError:
            dims = []
        if not 1 <= len(dims) <= 3:
            raise UsageError(f"{self}: {name} must be one to three integers, not {value!r}")
        x, y, z, *_ = *dims, 1, 1
        if not (0 < x <= limits[0] and 0 < y <= limits[1] and 0 < z <= limits[2]):
            raise UsageError(f"{self}: {name}={value!r} must lie between 1 and {limits}")
        return x, y, z

    def _allow_smem(self, smem: Any) -> int:
        static = self.cubin.shared_bytes
        most = driver.device_attribute(self.device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
        if not (hasattr(smem, "__index__") and 0 <= smem <= most):
            raise UsageError(f"{self}: smem={smem!r} must be 0 to {most} bytes on this GPU")
        if smem + static > _DEFAULT_SMEM_LIMIT:
            self.set_attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES", most)
        return int(smem)

    def _allow_cluster(self, cluster: Dims, grid: tuple[int, int, int]) -> tuple[int, int, int]:
        dims = self._dims("cluster", cluster, _MAX_CLUSTER)
        if driver.capability(self.device) < (9, 0):
            raise UsageError(f"{self}: clusters need a GPU of compute capability 9.0 or later")
        if any(blocks % size for blocks, size in zip(grid, dims, strict=True)):
            raise UsageError(f"{self}: the grid {grid} must be a multiple of the cluster {dims}")
        if math.prod(dims) > _PORTABLE_CLUSTER:
            self.set_attribute("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        return dims

    def _check(self, result: tuple[Any, ...]) -> Any:
        if result[0]:
            raise load_failure(result[0], self.cubin)
        return result[-1]


def _function_attribute(name: str) -> Any:
    members, prefix = driver.api().CUfunction_attribute.__members__, "CU_FUNC_ATTRIBUTE_"
    if (wanted := prefix + name.upper()) not in members:
        hint = did_you_mean(name, (it.removeprefix(prefix).lower() for it in members))
        raise UsageError(f"a function has no attribute {name}{hint}")
    return members[wanted]


def _attribute(name: str) -> Any:
    cu = driver.api()
    attribute = cu.CUlaunchAttribute()
    attribute.id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    return attribute

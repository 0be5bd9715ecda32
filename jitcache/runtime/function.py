"""Function: a variant that is ready to launch."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ..arch import compatible_archs
from ..cubin import Cubin
from . import driver
from .arguments import ArgumentBuffer, Pack, make_packer
from .frameworks import current_device, framework_of, stream_handle
from .module import Dims, Module

_MAX_CONFIGS = 4096

_Plan = tuple[Callable[[], int], Callable[[int], int], Pack]


class BoundLaunch(Protocol):
    def __call__(self, *, stream: object = None) -> None: ...


class Function:
    """What `Kernel.specialize` and `lookup` return. Any thread may call it, on any device."""

    def __init__(self, find: Callable[[Sequence[str]], Cubin], arch: str | None) -> None:
        self._find, self._arch = find, arch
        self._modules: dict[int, Module] = {}
        self._plans: dict[tuple[type, ...], _Plan] = {}
        self._configs: dict[tuple[Any, ...], tuple[Any, Any, Any]] = {}
        self._thread = threading.local()
        self.cubin: Cubin = find([arch]) if arch else self._module(current_device()).cubin
        """The cubin for the architecture or device that the function was made for."""

    def __repr__(self) -> str:
        return f"<Function of {self.cubin!r}>"

    def __call__(
        self,
        *args: Any,
        grid: Dims,
        block: Dims | None = None,
        stream: object = None,
        smem: int | None = None,
        cluster: Dims | None = None,
        pdl: bool = False,
        cooperative: bool = False,
    ) -> None:
        """Check the arguments against the compiled signature, and launch on the current device.

        Args:
            grid: Blocks: one to three integers.
            block: Threads of a block; by default the kernel's constant `block`.
            stream: By default the current stream of the arguments' framework.
            smem: Bytes of dynamic shared memory; by default the kernel's constant `smem`, or 0.
            cluster: Blocks of a cluster.
            pdl: Start before the previous kernel ends. This kernel must then execute
                `griddepcontrol.wait` before it touches global memory.
            cooperative: Allow grid-wide synchronisation.
        """
        try:
            get_device, get_stream, pack = self._plans[(*map(type, args),)]
        except KeyError:
            get_device, get_stream, pack = self._plan(args)
        device = get_device()
        queue = get_stream(device) if stream is None else stream_handle(stream)
        try:
            buffer = self._thread.buffer
        except AttributeError:
            buffer = self._thread.buffer = ArgumentBuffer(self.cubin)
        pack(buffer, args, device, queue)
        shape = (device, queue, grid, block, smem, cluster, pdl, cooperative)
        try:
            launch, config, handle = self._configs[shape]
        except (KeyError, TypeError):
            launch, config, handle = self._configure(shape)
        (status,) = launch(config, handle, buffer.table, 0)
        if status:
            self._module(device).relaunch(status, config, buffer.table, handle)

    def bind(
        self,
        *args: Any,
        grid: Dims,
        block: Dims | None = None,
        stream: object = None,
        smem: int | None = None,
        cluster: Dims | None = None,
        pdl: bool = False,
        cooperative: bool = False,
    ) -> BoundLaunch:
        """Check and pack a launch once, and return a function that repeats it.

        That function keeps the arguments alive and stays on this device. Unless a stream is given
        here or to it, each call goes to the stream that is current then.
        """
        get_device, get_stream, pack = self._plan(args)
        device = get_device()
        fixed = None if stream is None else stream_handle(stream)
        first = get_stream(device) if fixed is None else fixed
        buffer = ArgumentBuffer(self.cubin)
        pack(buffer, args, device, first)

        module, shape = self._module(device), (grid, block, smem, cluster, pdl, cooperative)
        configs = {first: module.configure(first, *shape)}
        driver_launch, handle, table = (
            driver.api().cuLaunchKernelEx,
            module.in_context(),
            buffer.table,
        )

        def launch(*, stream: object = fixed) -> None:
            queue = get_stream(device) if stream is None else stream_handle(stream)
            try:
                config = configs[queue]
            except KeyError:
                config = configs[queue] = module.configure(queue, *shape)
            (status,) = driver_launch(config, handle, table, 0)
            if status:
                module.relaunch(status, config, table, handle)

        vars(launch)["keeps_alive"] = (args, buffer, stream)
        return launch

    def _plan(self, args: tuple[Any, ...]) -> _Plan:
        kinds = tuple(map(type, args))
        if kinds not in self._plans:
            self._plans[kinds] = (*framework_of(kinds), make_packer(self.cubin, kinds))
        return self._plans[kinds]

    def _configure(self, shape: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        module = self._module(shape[0])
        entry = (driver.api().cuLaunchKernelEx, module.configure(*shape[1:]), module.any_context)
        if len(self._configs) >= _MAX_CONFIGS:
            self._configs.clear()
        self._configs[tuple(_hashable(item) for item in shape)] = entry
        return entry

    def _module(self, device: int) -> Module:
        if device not in self._modules:
            archs = compatible_archs(*driver.capability(device))
            self._modules[device] = Module(self.cubin if self._arch else self._find(archs), device)
        return self._modules[device]


def _hashable(item: object) -> object:
    return tuple(item) if isinstance(item, list) else item

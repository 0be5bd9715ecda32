"""Function: a variant that is ready to launch."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from ..arch import compatible_archs
from ..cubin import Cubin
from . import driver
from .arguments import ArgumentBuffer, Pack, make_packer
from .frameworks import current_device, stream_getter, stream_handle
from .module import Dims, Module

_MAX_CONFIGS = 4096


class BoundLaunch(Protocol):
    def __call__(self, *, stream: object = None) -> None: ...


class Function:
    """What `Kernel.specialize` and `lookup` return. Any thread may call it, on any device."""

    def __init__(self, find: Callable[[Sequence[str]], Cubin], arch: str | None) -> None:
        self._find, self._arch = find, arch
        self._modules: dict[int, Module] = {}
        self._packers: dict[tuple[type, ...], Pack] = {}
        self._pack: Pack = lambda *_: None  # the packer of the latest call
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
        device: int | None = None,
    ) -> None:
        """Check the arguments against the compiled signature, and launch.

        Args:
            grid: Blocks: one to three integers.
            block: Threads of a block; by default the kernel's constant `block`.
            stream: By default the current stream of the arguments' framework.
            smem: Bytes of dynamic shared memory; by default the kernel's constant `smem`, or 0.
            cluster: Blocks of a cluster.
            pdl: Start before the previous kernel ends. This kernel must then execute
                `griddepcontrol.wait` before it touches global memory.
            cooperative: Allow grid-wide synchronisation.
            device: By default that of the torch or CuPy arguments, or else the current one.
        """
        try:
            buffer = self._thread.buffer
        except AttributeError:
            buffer = self._thread.buffer = ArgumentBuffer(self.cubin)
        data = buffer.data
        site = self._pack(data, args, device, stream) or self._repack(data, args, device, stream)
        shape = (site, grid, block, smem, cluster, pdl, cooperative)
        try:
            launch, config, handle = self._configs[shape]
        except (KeyError, TypeError):
            launch, config, handle = self._configure(shape)
        (status,) = launch(config, handle, buffer.table, 0)
        if status:
            self._module(site[0]).relaunch(status, config, buffer.table, handle)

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
        device: int | None = None,
    ) -> BoundLaunch:
        """Check and pack a launch once, and return a function that repeats it.

        That function keeps the arguments alive. Unless a stream is given here or to it, each call
        goes to the stream that is current then.
        """
        buffer = ArgumentBuffer(self.cubin)
        gpu, first, _ = self._repack(buffer.data, args, device, stream)
        module, shape = self._module(gpu), (grid, block, smem, cluster, pdl, cooperative)
        configs = {first: module.configure(first, *shape)}
        get_stream = stream_getter(map(type, args))
        driver_launch, table = driver.api().cuLaunchKernelEx, buffer.table
        handle = module.in_this_context()

        def launch(*, stream: object = None if stream is None else first) -> None:
            queue = get_stream(gpu) if stream is None else stream_handle(stream)
            try:
                config = configs[queue]
            except KeyError:
                config = configs[queue] = module.configure(queue, *shape)
            (status,) = driver_launch(config, handle, table, 0)
            if status:
                module.relaunch(status, config, table, handle)

        vars(launch)["keeps_alive"] = (args, buffer, stream)
        return launch

    def _repack(
        self, data: memoryview, args: tuple[Any, ...], device: int | None, stream: object
    ) -> tuple[int, int, bool]:
        """Switch to the packer for these arguments' types, and use it."""
        kinds = tuple(map(type, args))
        if kinds not in self._packers:
            self._packers[kinds] = make_packer(self.cubin, kinds)
        pack = self._pack = self._packers[kinds]
        site = pack(data, args, device, stream)
        assert site is not None
        return site

    def _configure(self, shape: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        (device, stream, ambient), *rest = shape
        module = self._module(device)
        handle = module.any_context if ambient else module.in_primary_context
        entry = (driver.api().cuLaunchKernelEx, module.configure(stream, *rest), handle)
        if len(self._configs) >= _MAX_CONFIGS:
            self._configs.clear()
        with suppress(TypeError):  # a list is no key
            self._configs[shape] = entry
        return entry

    def _module(self, device: int) -> Module:
        if device not in self._modules:
            archs = compatible_archs(*driver.capability(device))
            self._modules[device] = Module(self.cubin if self._arch else self._find(archs), device)
        return self._modules[device]

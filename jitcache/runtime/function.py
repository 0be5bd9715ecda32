"""Function: a variant that is ready to launch."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol, Self

from ..arch import compatible_archs
from ..cubin import Cubin
from ..errors import UsageError
from . import driver
from .arguments import ArgumentBuffer, Signature
from .frameworks import current_device, device_getter, stream_getter, stream_handle
from .launcher import write_launcher
from .module import Dims, Module

_MAX_CONFIGS = 4096
_SHAPE = ("grid", "block", "smem", "cluster", "pdl", "cooperative")


class BoundLaunch(Protocol):
    def __call__(self, *, stream: object = None) -> None: ...


class Function(partial[None]):
    """What `Kernel.specialize` and `lookup` return. Any thread may call it, on any device.

    `function(*args, grid=..., block=...)` checks the arguments against the compiled signature and
    launches. It takes the keywords of `bind`.
    """

    # Being a `partial` with no arguments sends a call straight to the launcher that was written for
    # the latest call's types. Python's own way to `__call__` would add a tenth to a launch.

    if TYPE_CHECKING:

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
        ) -> None: ...

    def __new__(cls, *_: object) -> Self:
        return super().__new__(cls, lambda: None)

    def __init__(self, find: Callable[[Sequence[str]], Cubin], arch: str | None) -> None:
        self._find, self._arch = find, arch
        self._cubins: dict[int, Cubin] = {}  # by device
        self._launchers: dict[tuple[type, ...], Callable[..., None]] = {}
        self._configs: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._thread = threading.local()
        self._use(self._first_launch)
        self.cubin: Cubin = find([arch]) if arch else self._module(current_device()).cubin
        """The cubin for the architecture or device that the function was made for."""

    def __get__(self, *_: object) -> Self:
        return self  # as a class attribute it must not bind, which `partial` does from Python 3.14

    def __repr__(self) -> str:
        return f"<Function of {self.cubin!r}>"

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

        That function keeps the arguments alive, and takes a `stream` of its own.

        Args:
            grid: Blocks: one to three integers.
            block: Threads of a block; by default the kernel's constant `block`.
            stream: By default the stream that is current, at each launch, in the arrays' framework.
            smem: Bytes of dynamic shared memory; by default the kernel's constant `smem`, or 0.
            cluster: Blocks of a cluster.
            pdl: Start before the previous kernel ends. This kernel must then execute
                `griddepcontrol.wait` before it touches global memory.
            cooperative: Allow grid-wide synchronisation.
            device: By default that of the torch or CuPy arguments, or else the current one.
        """
        buffer, shape = self._signature.new_buffer(), (grid, block, smem, cluster, pdl, cooperative)
        gpu, first = self._pack(buffer, args, device, stream)
        module, get_stream = self._module(gpu), stream_getter(map(type, args))
        configs = {first: module.configure(first, *shape)}
        driver_launch, handle, table = driver.api().cuLaunchKernelEx, module.handle, buffer.table

        def launch(*, stream: object = None if stream is None else first) -> None:
            queue = get_stream(gpu) if stream is None else stream_handle(stream)
            try:
                config = configs[queue]
            except KeyError:
                config = configs[queue] = module.configure(queue, *shape)
            (status,) = driver_launch(config, handle, table, 0)
            if status:
                self._launch_carefully(buffer, status, gpu, queue, shape)

        vars(launch)["keeps_alive"] = (args, stream)
        return launch

    def _first_launch(self, /, *args: Any, **keywords: Any) -> None:
        self._switch_launcher(args)(*args, **keywords)

    def _switch_launcher(self, args: tuple[Any, ...]) -> Callable[..., None]:
        """Make ready the fast path for this thread and for arguments of these types."""
        kinds = tuple(map(type, args))
        if kinds not in self._launchers:
            self._signature.check_count(len(kinds))
            self._launchers[kinds] = write_launcher(
                self._signature,
                kinds,
                thread=self._thread,
                configs=self._configs,
                configure=self._configure,
                general=self._general_launch,
            )
        if not hasattr(self._thread, "buffer"):
            self._thread.buffer = self._signature.new_buffer()
        return self._use(self._launchers[kinds])

    def _use(self, launcher: Callable[..., None]) -> Callable[..., None]:
        self.__setstate__((launcher, (), None, vars(self)))  # type: ignore[attr-defined]
        return launcher

    def _general_launch(
        self,
        tried: object,
        status: Any,
        args: tuple[Any, ...],
        device: int | None,
        stream: object,
        shape: tuple[Any, ...],
    ) -> None:
        """Take over from the launcher `tried`. `status` is the driver's answer, if it got one."""
        launcher = self._switch_launcher(args)
        if launcher is tried:
            buffer = self._thread.buffer
            self._launch_carefully(buffer, status, *self._pack(buffer, args, device, stream), shape)
        else:
            launcher(*args, device=device, stream=stream, **dict(zip(_SHAPE, shape, strict=True)))

    def _pack(
        self, buffer: ArgumentBuffer, args: tuple[Any, ...], device: int | None, stream: object
    ) -> tuple[int, int]:
        """Fill the buffer, and return the launch's device and stream."""
        if device is None:
            _, device = device_getter(map(type, args))(args)
        elif type(device) is not int or device < 0:
            raise UsageError(f"device={device!r} is not the number of a GPU")
        queue = stream_getter(map(type, args))(device) if stream is None else stream_handle(stream)
        self._signature.pack(buffer.data, args, device, queue)
        return device, queue

    def _launch_carefully(
        self, buffer: ArgumentBuffer, status: Any, device: int, stream: int, shape: tuple[Any, ...]
    ) -> None:
        """Launch under the right context, or raise for the `status` of an attempt that had it.

        The driver refuses a kernel's handle under a context that is not its own. Relying on that
        spares each launch the question of which context is current.
        """
        module = self._module(device)
        config = module.configure(stream, *shape)
        if status is None or status.name in driver.WRONG_CONTEXT:
            with driver.context_on(device):
                (status,) = driver.api().cuLaunchKernelEx(config, module.handle, buffer.table, 0)
        if status:
            raise module.launch_failure(status, config)

    def _configure(self, context: int | None, device: int, *rest: Any) -> tuple[Any, Any]:
        module = self._module(device)
        entry = (module.configure(*rest), module.handle)
        if len(self._configs) >= _MAX_CONFIGS:
            self._configs.clear()
        # Any other context may be destroyed, so its handles are kept only under its own id.
        if module.context == (driver.primary_context_id(device) if context is None else context):
            self._configs[context, device, *rest] = entry
        return entry

    def _module(self, device: int) -> Module:
        if device not in self._cubins:
            archs = compatible_archs(*driver.capability(device))
            self._cubins[device] = self.cubin if self._arch else self._find(archs)
        return Module(self._cubins[device], device)

    @cached_property
    def _signature(self) -> Signature:
        return Signature(self.cubin)

"""Function: a variant that is ready to launch."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol, Self

from ..arch import compatible_archs
from ..cubin import Cubin
from ..errors import UsageError
from . import driver
from .arguments import ArgumentBuffer, PerThread, Signature, flattened
from .arrays import may_name_a_stream, wait_for
from .frameworks import current_device, device_and_stream, stream_getter, stream_handle
from .launcher import Preset, write_launcher
from .module import Dims, LaunchShape, Module, Occupancy
from .prepared import PreparedLaunch

_MAX_CONFIGS = 4096


class BoundLaunch(Protocol):
    def __call__(self, *, stream: object = None) -> None: ...


class Function(partial[None]):
    """What `Kernel.specialize` and `lookup` return. Any thread may call it, on any device.

    `function(*args, grid=..., block=...)` checks the arguments against the compiled signature and
    launches. It takes the keywords of `bind`.
    """

    # Being a `partial` with no arguments sends a call straight to the launcher that was written for
    # the latest call's types. Python's own way to `__call__` would add a tenth to a launch.

    _preset: Preset | None = None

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

    def __new__(cls, *_: object, **__: object) -> Self:
        return super().__new__(cls, lambda: None)

    def __init__(self, find: Callable[[Sequence[str]], Cubin], arch: str | None) -> None:
        self._find, self._arch = find, arch
        self._cubins: dict[int, Cubin] = {}  # by device
        self._launchers: dict[tuple[type, ...], Callable[..., None]] = {}
        self._configs: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._use(self._first_launch)
        self.cubin: Cubin = find((arch,)) if arch else self.load_on(current_device()).cubin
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
        buffer = self._signature.new_buffer()
        gpu, given = self._pack(buffer, args, device, stream)
        shape = LaunchShape(grid, block, smem, cluster, pdl, cooperative)
        run = PreparedLaunch(partial(self.load_on, gpu), buffer, shape).run
        get_stream = stream_getter(map(type, args))
        values = [*flattened(args)]
        foreign = [it for it in values if may_name_a_stream(it)]

        def launch(*, stream: object = None if stream is None else given) -> None:
            queue = get_stream(gpu) if stream is None else stream_handle(stream)
            for array in foreign:
                wait_for(array, queue)
            run(queue)

        vars(launch)["keeps_alive"] = (args, values, stream)
        return launch

    def occupancy(
        self, *, block: Dims | None = None, smem: int | None = None, cluster: Dims | None = None
    ) -> Occupancy:
        """Return how many blocks of this shape the current device runs at once."""
        return self.load_on(current_device()).occupancy(block, smem, cluster)

    def attribute(self, name: str) -> int:
        """Return one of the driver's CU_FUNC_ATTRIBUTE_ values, such as "max_threads_per_block"."""
        return self.load_on(current_device()).attribute(name)

    def set_attribute(self, name: str, value: int) -> None:
        """Set one on the current device, such as "preferred_shared_memory_carveout"."""
        self.load_on(current_device()).set_attribute(name, value)

    @property
    def handle(self) -> int:
        """The driver's CUfunction in the current context. It is never unloaded."""
        return int(self.load_on(current_device()).handle)

    def load_on(self, device: int) -> Module:
        """Return the kernel as it is loaded on a device, from the cubin for that device."""
        if device not in self._cubins:
            archs = compatible_archs(*driver.capability(device))
            cubin = self.cubin if self._arch else self._find(archs)
            if self._cubins and _parameters(cubin) != _parameters(self.cubin):
                raise UsageError(
                    f"{cubin.name} has other parameters for {cubin.arch} than for "
                    f"{self.cubin.arch}: specialize it while device {device} is current"
                )
            self._cubins[device] = cubin
        return Module(self._cubins[device], device)

    def _first_launch(self, /, *args: Any, **keywords: Any) -> None:
        self._switch_launcher(args)(*args, **keywords)

    def _switch_launcher(self, args: tuple[Any, ...]) -> Callable[..., None]:
        """Make ready the fast path for arguments of these types."""
        kinds = tuple(map(type, args))
        if kinds not in self._launchers:
            self._signature.check_count(len(kinds))
            self._launchers[kinds] = write_launcher(
                self._signature,
                kinds,
                self._preset,
                thread=self._thread,
                configs=self._configs,
                configure=self._configure,
                general=self._general_launch,
            )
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
            if self._preset and shape[0] is None:  # its error is raised from here
                shape = (self._preset.find_grid(*args), *shape[1:])
            gpu, queue = self._pack(buffer, args, device, stream)
            self.load_on(gpu).launch_carefully(buffer.table, status, queue, LaunchShape(*shape))
        else:
            launcher(*args, device=device, stream=stream, **LaunchShape(*shape)._asdict())

    def _pack(
        self, buffer: ArgumentBuffer, args: tuple[Any, ...], device: int | None, stream: object
    ) -> tuple[int, int]:
        """Fill the buffer, and return the launch's device and stream."""
        device, queue = device_and_stream(args, device, stream)
        self._signature.pack(buffer.data, args, device, queue)
        return device, queue

    def _configure(self, context: int | None, device: int, *rest: Any) -> tuple[Any, Any]:
        module = self.load_on(device)
        entry = (module.configure(*rest), module.handle)
        if len(self._configs) >= _MAX_CONFIGS:
            self._configs.clear()
        # Any other context may be destroyed, so its handles are kept only under its own id.
        if module.context == (driver.primary_context_id(device) if context is None else context):
            self._configs[context, device, *rest] = entry
        return entry

    @cached_property
    def _signature(self) -> Signature:
        return Signature(self.cubin)

    @cached_property
    def _thread(self) -> PerThread:
        return PerThread(self._signature)


def _parameters(cubin: Cubin) -> list[tuple[str, int]]:
    return [(argument.type, argument.size) for argument in cubin.signature]

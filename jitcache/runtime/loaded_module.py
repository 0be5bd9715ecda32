"""LoadedModule: a module's variant, with its kernels ready to launch and its variables."""

from collections.abc import Callable, Sequence
from typing import Any

from ..arch import compatible_archs
from ..cubin import Cubin
from ..errors import UsageError, did_you_mean
from ..variant import bare_name
from . import driver
from .frameworks import current_archs, current_device
from .function import Function
from .variables import DeviceVariable

Find = Callable[[Sequence[str]], Cubin]


class _ByTargets(dict[Sequence[str], Cubin]):
    """Finds a cubin once for each kind of device, so that no later edit splits a module in two."""

    def __init__(self, find: Find) -> None:
        self._find = find

    def __missing__(self, archs: Sequence[str]) -> Cubin:
        return self.setdefault(archs, self._find(archs))


def ready_to_launch(
    find: Find, first: Sequence[str], arch: str | None
) -> "Function | LoadedModule":
    """Return whichever of the two the cubin for the targets `first` turns out to be."""
    cubin = find(first)
    kind = LoadedModule if cubin.module else Function
    return kind(lambda archs: cubin if archs == first else find(archs), arch)


class LoadedModule:
    """What `Module.specialize` returns, and `lookup` for a module.

    `module["name"]` is an entry's `Function`. A process has one copy of a variant's variables on
    each device, whichever object reaches them.
    """

    def __init__(self, find: Find, arch: str | None) -> None:
        self._cubins, self._arch = _ByTargets(find), arch
        self.cubin: Cubin = self._cubins[(arch,) if arch else current_archs()]
        """The cubin for the architecture or device that the module was made for."""
        entries = {written: kernel.entry for written, kernel in self.cubin.kernels.items()}
        self._functions: dict[str, Function] = {}
        bare_names = [*map(bare_name, entries)]
        for (written, entry), bare in zip(entries.items(), bare_names, strict=True):
            function = self._function(written)
            self._functions |= {written: function, entry: function}
            if bare and bare_names.count(bare) == 1:
                self._functions[bare] = function

    def __repr__(self) -> str:
        return f"<LoadedModule of {self.cubin!r}>"

    def __getitem__(self, entry: str) -> Function:
        """Return a kernel by its entry, as written or filled in, or by its bare name if unique."""
        try:
            return self._functions[entry]
        except KeyError:
            entries = ", ".join(self.cubin.kernels)
            raise UsageError(
                f"{entry!r} does not name one entry of {self.cubin.name}, which has {entries}"
            ) from None

    def write(
        self, name: str, value: Any, *, stream: object = None, device: int | None = None
    ) -> None:
        """Set a variable, in order with the launches on the stream: by default the current one."""
        self._variable(name, device).write(value, stream)

    def read(self, name: str, *, stream: object = None, device: int | None = None) -> Any:
        """Wait for the stream, and return a variable: a number, bytes for a struct, or a list."""
        return self._variable(name, device).read(stream)

    def address(self, name: str, *, device: int | None = None) -> int:
        """Return where a variable lies in the device's memory."""
        return self._variable(name, device).address

    def _function(self, written: str) -> Function:
        return Function(lambda archs: self._cubins[archs].kernels[written], self._arch)

    def _variable(self, name: str, device: int | None) -> DeviceVariable:
        device = current_device() if device is None else device
        cubin = (
            self.cubin if self._arch else self._cubins[compatible_archs(*driver.capability(device))]
        )
        variables = cubin.module["variables"] if cubin.module else {}
        if name not in variables:
            hint = did_you_mean(name, variables) or f"; it has {', '.join(variables) or 'none'}"
            raise UsageError(f"{cubin.name} has no variable {name}{hint}")
        return DeviceVariable(cubin, name, variables[name], device)

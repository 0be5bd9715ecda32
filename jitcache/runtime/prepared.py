"""PreparedLaunch: what bound launches and the operators repeat."""

from collections.abc import Callable
from typing import Any

from . import driver
from .arguments import ArgumentBuffer
from .module import LaunchShape, Module


class PreparedLaunch:
    """A launch whose shape is checked once, and whose arguments stay in a buffer of its own.

    Args:
        load: Returns the kernel as it is loaded for the calling thread.
        buffer: The arguments. An owner that is one thread may change them between launches.
    """

    def __init__(
        self, load: Callable[[], Module], buffer: ArgumentBuffer, shape: LaunchShape
    ) -> None:
        self._module = module = load()
        self._load, self._buffer, self._shape = load, buffer, shape
        self._launch, self._handle = driver.api().cuLaunchKernelEx, module.handle
        self._table = buffer.table
        self._configs = {0: module.configure(0, *shape)}  # by stream

    def run(self, stream: int, grid: tuple[int, int] | None = None) -> None:
        """Launch. A `grid` is for an owner that is one thread, and passes one every time."""
        config = self._configs.get(stream) or self._configure(stream)
        if grid:
            config.gridDimX, config.gridDimY = grid
        (status,) = self._launch(config, self._handle, self._table, 0)
        if status:
            shape = self._shape._replace(grid=grid or self._shape.grid)
            self._load().launch_carefully(self._buffer.table, status, stream, shape)

    def _configure(self, stream: int) -> Any:
        return self._configs.setdefault(stream, self._module.configure(stream, *self._shape))

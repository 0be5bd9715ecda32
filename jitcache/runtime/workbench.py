"""Workbench: the memory, copies and events that it takes to try kernels out on a stream."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from . import driver


class Workbench(ExitStack):
    """Its device's context is current inside a `with`, and what it made is freed at the end."""

    def __init__(self, device: int, stream: int) -> None:
        super().__init__()
        self.device, self.stream = device, stream
        self._cu = driver.api()
        self._events: list[Any] = []
        self.enter_context(driver.context_on(device))

    def allocate(self, size: int) -> int:
        pointer = driver.check(self._cu.cuMemAlloc(size), f"allocating {size:,} bytes to autotune")
        self.callback(self._cu.cuMemFree, pointer)
        return int(pointer)

    def copy(self, target: int, source: int, size: int) -> None:
        driver.check(self._cu.cuMemcpyDtoDAsync(target, source, size, self.stream), "copying")

    def zero(self, target: int, size: int) -> None:
        driver.check(self._cu.cuMemsetD8Async(target, 0, size, self.stream), "clearing memory")

    def read(self, source: int, size: int) -> bytearray:
        data = bytearray(size)
        driver.check(self._cu.cuMemcpyDtoHAsync(data, source, size, self.stream), "copying")
        self.wait("copying")
        return data

    def wait(self, doing: str) -> None:
        driver.check(self._cu.cuStreamSynchronize(self.stream), doing)

    def wait_for_all_streams(self) -> None:
        driver.check(self._cu.cuCtxSynchronize(), "waiting for the GPU")

    def time(
        self, launches: Sequence[Callable[[], object]], before: Callable[[], None]
    ) -> list[float]:
        """Return each launch's microseconds on the GPU. `before` precedes each, untimed."""
        cu = self._cu
        while len(self._events) < 2 * len(launches):
            self._events.append(driver.check(cu.cuEventCreate(0), "creating an event"))
            self.callback(cu.cuEventDestroy, self._events[-1])
        pairs = [self._events[2 * i : 2 * i + 2] for i in range(len(launches))]
        for launch, (start, end) in zip(launches, pairs, strict=True):
            before()
            driver.check(cu.cuEventRecord(start, self.stream), "timing")
            launch()
            driver.check(cu.cuEventRecord(end, self.stream), "timing")
        self.wait("timing")
        return [1000 * driver.check(cu.cuEventElapsedTime(*pair), "timing") for pair in pairs]

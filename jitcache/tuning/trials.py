"""Runs candidates on the caller's own arrays, compares and times them, and puts all back."""

import logging
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..cache.registry import Registry
from ..dtypes import DTYPES
from ..errors import DriverError
from ..kernel import Module
from ..runtime import driver
from ..runtime.loaded_module import LoadedModule
from ..runtime.workbench import Workbench
from .operands import Span

_log = logging.getLogger("jitcache")

Launch = Callable[[], object]

# A few roundings of each type, or for the wide ones a long sum in another order.
_RTOL = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}
_RTOL |= {"float8_e4m3fn": 0.13, "float8_e5m2": 0.26}
_BYTES = "uint8"  # as which every other type is compared, exactly
_ITEMSIZE = {dtype.name: dtype.size for dtype in DTYPES}

_DIFFERENCES = struct.Struct("<QQf4x")
_PAUSE_NS_PER_STEP = 10_000  # more than the host takes to queue a copy, an event or a launch


class Settings(NamedTuple):
    """The keywords of `autotune` that bear on a trial."""

    cold_l2: bool
    check: bool
    rtol: float | None
    atol: float | None


def helper_types(spans: Sequence[Span]) -> list[str]:
    return sorted({_compared_as(span) for span in spans}) or [_BYTES]


def helpers(registry: Registry) -> Module:
    source = Path(__file__).with_name("helpers.cu")
    return Module(source, ["pause", "compare<{T}>"], name="autotune_helpers", registry=registry)


def _compared_as(span: Span) -> str:
    return span.dtype if span.dtype in _RTOL else _BYTES


@dataclass
class _Watched:
    """An array, with the addresses of two copies of it."""

    span: Span
    original: int
    expected: int  # what the default leaves in it
    is_output: bool = True  # the default is known to write to it
    starts_as_zeros: bool = False
    rtol: float = 0.0
    atol: float = 0.0


class Trials:
    """Every run starts from the same contents. The arrays are restored as `bench` is closed."""

    def __init__(
        self,
        bench: Workbench,
        spans: Sequence[Span],
        kernels: Mapping[str, LoadedModule],  # `helpers`, for each of `helper_types`
        settings: Settings,
    ) -> None:
        self._bench, self._kernels, self._settings = bench, kernels, settings
        self._total = bench.allocate(_DIFFERENCES.size)
        self._l2_bytes = (
            2 * driver.device_attribute(bench.device, "L2_CACHE_SIZE") * settings.cold_l2
        )
        self._l2_filler = self._l2_bytes and bench.allocate(self._l2_bytes)
        self._arrays = [
            _Watched(it, bench.allocate(it.size), bench.allocate(it.size)) for it in spans
        ]
        bench.wait_for_all_streams()
        for array in self._arrays:
            bench.copy(array.original, array.span.address, array.span.size)
        bench.callback(self._restore)

    def learn_from(self, default: Launch, name: str) -> None:
        """Run the default, whose result the others must give."""
        self.start(default)
        self.finish(name)
        for array in self._arrays:
            self._bench.copy(array.expected, array.span.address, array.span.size)
            array.is_output = self._set_tolerance(array, array.original)
        if not self._settings.check:
            return
        for array in self._arrays:
            if not array.is_output and array.span.dtype in _RTOL:  # integers may be addresses
                self._try_from_zeros(array, default, name)
        if not any(array.is_output for array in self._arrays):
            _log.warning("%s changed no argument, so that no result can be checked", name)

    def start(self, launch: Launch) -> None:
        self._reset(self._arrays)
        launch()

    def finish(self, name: str) -> None:
        """An error here is a fault in the kernel, which leaves the GPU's context unusable."""
        self._bench.wait(f"running {name}")

    def disagreement(self) -> str | None:
        """Say how the last run's result differs from the default's, if it does."""
        for array in self._arrays if self._settings.check else ():
            if wrong := self._compare(array, array.expected)[1]:
                exact = _compared_as(array.span) == _BYTES
                how = "bytes" if exact else f"elements (rtol={array.rtol:g}, atol={array.atol:g})"
                return f"{array.span.label} differs from the default's in {wrong} {how}"
        return None

    def time(self, launches: Sequence[Launch]) -> list[float]:
        """Run each once, and return their microseconds."""
        outputs = [it for it in self._arrays if it.is_output or not self._settings.check]

        def prepare() -> None:
            self._reset(outputs)
            if self._l2_bytes:
                self._bench.zero(self._l2_filler, self._l2_bytes)

        steps = len(launches) * (4 + len(outputs))
        pause = next(iter(self._kernels.values()))["pause"]
        pause(steps * _PAUSE_NS_PER_STEP, grid=1, block=1, stream=self._bench.stream)
        return self._bench.time(launches, prepare)

    def _try_from_zeros(self, array: _Watched, default: Launch, name: str) -> None:
        """An output may hold the result already, and a candidate that wrote nothing would agree.

        If the default gives the same when the array starts as zeros, then so it shall start.
        """
        array.starts_as_zeros = True
        self.start(default)
        self.finish(name)
        array.is_output = array.starts_as_zeros = not self.disagreement()
        if array.is_output:
            self._bench.zero(array.expected, array.span.size)
            self._set_tolerance(array, array.expected)
            self._bench.copy(array.expected, array.span.address, array.span.size)

    def _set_tolerance(self, array: _Watched, before: int) -> bool:
        """Take the array's scale from the elements that the default changed. Say if any were."""
        changed, _, magnitude = self._compare(array, before)
        if array.span.dtype in _RTOL:
            rtol, atol = self._settings.rtol, self._settings.atol
            array.rtol = _RTOL[array.span.dtype] if rtol is None else rtol
            scale = min(magnitude / changed, 1.0) if changed else 0.0
            array.atol = array.rtol * scale if atol is None else atol
        return bool(changed)

    def _compare(self, array: _Watched, other: int) -> tuple[int, int, float]:
        bench, span, dtype = self._bench, array.span, _compared_as(array.span)
        bench.zero(self._total, _DIFFERENCES.size)
        args = (span.address, other, span.size // _ITEMSIZE[dtype], array.rtol, array.atol)
        compare = self._kernels[dtype]["compare"]
        compare(self._total, *args, grid=512, block=256, stream=bench.stream)
        return _DIFFERENCES.unpack(bench.read(self._total, _DIFFERENCES.size))

    def _reset(self, arrays: Sequence[_Watched]) -> None:
        for array in arrays:
            if array.starts_as_zeros:
                self._bench.zero(array.span.address, array.span.size)
            else:
                self._bench.copy(array.span.address, array.original, array.span.size)

    def _restore(self) -> None:
        with suppress(DriverError):  # only after a fault, whose own error is on its way
            for array in self._arrays:
                self._bench.copy(array.span.address, array.original, array.span.size)
            self._bench.wait("restoring the arguments")

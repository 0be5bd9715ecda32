"""`jitcache.autotune`, and the functions that it gives."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

from ..cache import recording
from ..cache.registry import Registry, default_registry
from ..cubin import Cubin, Problem
from ..errors import UsageError, did_you_mean
from ..kernel import Kernel
from ..runtime import driver
from ..runtime.frameworks import current_archs, current_device, device_and_stream
from ..runtime.function import BoundLaunch, Function
from ..runtime.launcher import Preset
from ..runtime.module import Dims
from ..variant import canonical_params
from .candidates import (
    Candidate,
    as_list,
    checked_candidate,
    launch_keywords,
    problem_values,
    space_digest,
)
from .operands import Span, changeable
from .ranking import DEFAULT
from .search import Search
from .trials import Settings


class TunedFunction(Function):
    """Launches a problem's winner, in that candidate's own shape: `function(*args)`.

    If none is stored, its first launch outside a graph capture tunes on that launch's arguments.
    """

    candidate: Candidate
    """What it launches now. `cubin.tuning` has the timings, once there is a winner."""

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **keywords: Any) -> None: ...

    def __init__(self, tuner: "Autotuned", search: Search, *, default_only: bool = False) -> None:
        self._tuner, self._search, self._lock = tuner, search, threading.Lock()
        winner = None if default_only else search.stored()
        self._become(winner)
        is_open = not winner and not default_only and search.can_run()
        self._stand_in = TunedFunction(tuner, search, default_only=True) if is_open else None

    def bind(self, *args: Any, **keywords: Any) -> BoundLaunch:
        """Like `Function.bind`, with the candidate's shape."""
        function = self._settled(args, keywords)
        find_grid, preset = function._preset
        return Function.bind(function, *args, **{"grid": find_grid(*args), **preset, **keywords})

    def _first_launch(self, /, *args: Any, **keywords: Any) -> None:
        Function._first_launch(self._settled(args, keywords), *args, **keywords)

    def _settled(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> "TunedFunction":
        """Tune if that is due. A capture cannot, and with no winner gets the default this once."""
        with self._lock:
            if self._stand_in:
                if not (winner := self._winner(args, keywords)):
                    return self._stand_in
                self._become(winner)
                self._stand_in = None
        return self

    def _winner(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Cubin | None:
        search, changes = self._search, self._tuner._changes
        device, stream = device_and_stream(args, keywords.get("device"), keywords.get("stream"))
        if stream and driver.capture_id(stream) is not None:
            return search.stored()
        if driver.model(device) != search.problem["gpu"]:
            raise UsageError(
                f"cannot autotune {search} on device {device}, which is of another kind: "
                "specialize it while that device is current"
            )

        def bind(number: int, cubin: Cubin) -> tuple[BoundLaunch, list[Span]]:
            find_grid, shape = self._preset_of(number)
            place: dict[str, Any] = {"grid": find_grid(*args), "device": device, "stream": stream}
            launch = Function(lambda _: cubin, cubin.arch).bind(*args, **place, **shape)
            return launch, changeable(cubin, args, changes(*args) if changes else None, device)

        return search.run(bind, device, stream)

    def _preset_of(self, number: int) -> Preset:
        candidate = self._search.candidates[number]
        values = problem_values(self._search.problem) | candidate
        return Preset(partial(self._tuner._grid, values), launch_keywords(candidate))

    def _become(self, winner: Cubin | None) -> None:
        search = self._search
        number = winner.tuning["winner"] if winner and winner.tuning else DEFAULT
        variant = search.variant(number)

        def find(archs: Sequence[str]) -> Cubin:
            if winner and winner.arch in archs:
                return winner
            return search.registry._get(variant.template, variant.params, archs)

        self.candidate = {**search.candidates[number]}
        self._preset: Preset = self._preset_of(number)
        super().__init__(find, None)


class Autotuned:
    """What `autotune` returns."""

    def __init__(
        self,
        kernel: Kernel,
        candidates: list[Candidate],
        key: tuple[str, ...],
        grid: Callable[..., Dims],
        changes: Callable[..., Iterable[Any]] | None,
        settings: Settings,
    ) -> None:
        self._kernel, self._candidates, self._key = kernel, candidates, key
        self._grid, self._changes, self._settings = grid, changes, settings
        self._space = space_digest(kernel._template, candidates, *settings)
        self._functions: dict[tuple[object, ...], TunedFunction] = {}
        recording.forget_on_start(self)

    def __repr__(self) -> str:
        return f"<Autotuned {self._kernel.name}, of {len(self._candidates)} candidates>"

    def specialize(self, /, **values: object) -> TunedFunction:
        """Return the function for one problem, on the current device's kind of GPU.

        `values` are those that `key` names, and the parameters that the candidates do not set. A
        repeated call is a dictionary lookup.
        """
        registry, gpu = self._kernel._registry or default_registry(), driver.model(current_device())
        call = (registry, gpu, *values.items(), *map(type, values.values()))
        try:
            return self._functions[call]
        except (KeyError, TypeError):
            search = self._search(values, gpu, registry)
        return self._functions.setdefault(call, TunedFunction(self, search))

    def _forget(self) -> None:
        self._functions.clear()

    def _search(self, given: Mapping[str, object], gpu: str, registry: Registry) -> Search:
        template, values = self._kernel._template, canonical_params(given)
        known = template.parameters | {*self._key}
        for name in sorted(values.keys() - known):
            hint = did_you_mean(name, known)
            raise UsageError(f"{template.name}: {name} is no placeholder, nor named in key{hint}")
        for name in sorted({*self._key} - values.keys()):
            raise UsageError(f"{template.name}: the key {name} has no value")
        for name in sorted(values.keys() & {name for it in self._candidates for name in it}):
            raise UsageError(f"{template.name}: {name} is for the candidates to set")
        problem = Problem(
            space=self._space,
            params={name: it for name, it in values.items() if name in template.parameters},
            key={name: it for name, it in values.items() if name not in template.parameters},
            gpu=gpu,
        )
        search = Search(
            template, self._candidates, self._settings, problem, current_archs(), registry
        )
        for number in range(len(self._candidates)):
            search.variant(number)  # raises for a placeholder with no value, rather than drop it
        return search


def autotune(
    kernel: Kernel,
    candidates: Iterable[Mapping[str, Any]],
    *,
    grid: Callable[..., Dims],
    key: str | Iterable[str] = (),
    cold_l2: bool = False,
    check: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    changes: Callable[..., Iterable[Any]] | None = None,
) -> Autotuned:
    """Pick the fastest candidate for each kind of GPU and each problem, and keep the choice.

    Args:
        candidates: Dicts of parameters, further "options", and "block", "smem", "cluster" or
            "cooperative". The first is the default, whose result the others must give.
        grid: `grid(values, *args)` returns a launch's grid. `values` holds the candidate's and
            those given to `specialize`.
        key: Names of the values, such as sizes, that tell one problem from another.
        cold_l2: Empty the L2 cache before each timed launch.
        check: Drop the candidates that do not agree with the default.
        rtol: The relative tolerance for floats; by default it goes by the dtype.
        atol: The absolute one; by default `rtol` times the results' mean size, or times 1 if less.
        changes: `changes(*args)` returns the arrays that the kernel writes to through addresses,
            tables of pointers, or structs that are given as bytes.
    """
    if not isinstance(kernel, Kernel):
        raise UsageError(f"autotune takes a Kernel, not a {type(kernel).__name__}")
    if not callable(grid):
        raise UsageError("grid must be a function, such as lambda values, *args: 132")
    if changes is not None and not callable(changes):
        raise UsageError("changes must be a function, such as lambda *args: [out]")
    checked = [checked_candidate(it, kernel._template) for it in as_list(candidates)]
    if not checked:
        raise UsageError("autotune needs at least one candidate")
    names = tuple(as_list(key))
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"key must be the names of values that specialize is given, not {key!r}")
    settings = Settings(cold_l2, check, _tolerance("rtol", rtol), _tolerance("atol", atol))
    return Autotuned(kernel, checked, names, grid, changes, settings)


def _tolerance(name: str, value: object) -> float | None:
    if value is None:
        return None
    if not (isinstance(value, Real) and float(value) >= 0):
        raise UsageError(f"{name} must be a number from 0, not {value!r}")
    return float(value)

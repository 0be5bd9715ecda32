"""Search: one problem's way from its candidates to a stored winner."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

from ..cache.registry import Registry
from ..compiler.keys import winner_key
from ..compiler.parallel import side_by_side
from ..compiler.sources import Seen, Sources
from ..cubin import Cubin, Problem, Trial, Tuning
from ..errors import Error
from ..runtime.function import Function
from ..runtime.launcher import Preset
from ..runtime.workbench import Workbench
from ..store import Found
from ..variant import Template, Variant
from .candidates import Candidate, as_winner, describe_candidate, launch_keywords, variant_of
from .operands import Span, changeable
from .ranking import DEFAULT, rank
from .trials import Launch, Settings, Trials, helper_types, helpers

_log = logging.getLogger("jitcache")

_one_at_a_time = threading.Lock()  # two searches on the GPU would spoil each other's timings


@dataclass
class Search:
    template: Template
    candidates: Sequence[Candidate]
    find_grid: Callable[..., Any]
    changes: Callable[..., Iterable[Any]] | None
    settings: Settings
    problem: Problem
    archs: Sequence[str]
    registry: Registry

    def __str__(self) -> str:
        values = describe_candidate(self.problem["params"] | self.problem["key"])
        return f"{self.template.name}({values}) on {self.problem['gpu']}"

    def variant(self, number: int) -> Variant:
        return variant_of(
            self.candidates[number], self.template, self.problem["params"], self.archs[0]
        )

    def preset(self, number: int) -> Preset:
        candidate = self.candidates[number]
        values = self.problem["params"] | self.problem["key"] | candidate
        return Preset(partial(self.find_grid, values), launch_keywords(candidate))

    def stored(self) -> Cubin | None:
        sources = Sources.if_there(self.template)
        found = self.registry._tiers.winner(self.problem, self.template, sources)
        return self.registry._serve(found, self.template) if found else None

    def can_run(self) -> bool:
        has_compiler = not self.registry.frozen and self.registry._tiers.installed_toolchain
        return bool(has_compiler and Sources.if_there(self.template))

    def run(self, args: Sequence[Any], device: int, stream: int) -> Cubin:
        """Tune on these arguments, unless another thread, process or node does so first."""
        tiers, sources = self.registry._tiers, Sources(self.template)
        key = tiers.build_key(winner_key(self.problem, sources), sources)
        with tiers.disk.building(key, self.registry._limits.seconds * len(self.candidates)):
            if winner := self.stored():
                return winner
            start = time.perf_counter()
            cubins, tuning = self._compare_candidates(args, device, stream)
            seconds, chosen = time.perf_counter() - start, tuning["winner"]
            _log.info("tuned %s in %.2f s: %s", self, seconds, self._name(chosen))

            now, seen = (
                Sources(self.template),
                [Seen(it.files, it.search) for it in cubins.values()],
            )
            winner = as_winner(cubins[chosen].served_from("disk"), tuning, now, seen)
            if any(map(now.changes, seen)):  # edited meanwhile, so it is for this caller alone
                return winner
            kept = tiers.keep_winner(Found(winner, "", seconds), now)
            return self.registry._serve(kept._replace(seconds=0.0), self.template)

    def _compare_candidates(
        self, args: Sequence[Any], device: int, stream: int
    ) -> tuple[dict[int, Cubin], Tuning]:
        def bind(number: int, cubin: Cubin) -> Launch:
            find_grid, keywords = self.preset(number)
            function = Function(lambda _: cubin, cubin.arch)
            return function.bind(
                *args, grid=find_grid(*args), device=device, stream=stream, **keywords
            )

        registry = self.registry._unrecorded()
        default = self._compile(registry, DEFAULT)
        launches = {DEFAULT: bind(DEFAULT, default)}  # so that wrong arguments are an error
        named = [*self.changes(*args)] if self.changes else None
        spans = changeable(default, args, named, device)
        built = self._compile_all(registry, helper_types(spans))
        cubins = {number: it for number, it in built.items() if isinstance(it, Cubin)}
        dropped = {number: str(it) for number, it in built.items() if isinstance(it, Error)}
        for number, cubin in cubins.items():
            try:
                launches[number] = bind(number, cubin)
                if changeable(cubin, args, named, device) != spans:
                    raise Error("it may change other arguments than the default")
            except Error as error:
                dropped[number] = str(error)

        entrants = {number: launches[number] for number in sorted(cubins.keys() - dropped.keys())}
        with _one_at_a_time, Workbench(device, stream) as bench:
            trials = self._trials(bench, spans, registry)
            dropped |= self._check(trials, entrants)
            winner, times = rank(
                sorted(entrants.keys() - dropped.keys()),
                lambda order: trials.time([entrants[number] for number in order]),
            )
        for number, reason in sorted(dropped.items()):
            _log.info("dropped %s: %s", self._name(number), reason)
        if dropped and len(times) == 1:
            first = min(dropped.items())[1]
            _log.warning("every candidate of %s but the default was dropped, as: %s", self, first)
        table = [
            Trial(
                candidate=candidate,
                microseconds=round(median(times[number]), 2) if number in times else None,
                runs=len(times.get(number, ())),
                dropped=dropped.get(number),
            )
            for number, candidate in enumerate(self.candidates)
        ]
        return cubins, Tuning(problem=self.problem, winner=winner, trials=table)

    def _compile(self, registry: Registry, number: int) -> Cubin:
        variant = self.variant(number)
        return registry._get(variant.template, variant.params, self.archs)

    def _compile_all(self, registry: Registry, types: Sequence[str]) -> dict[int, Cubin | Error]:
        """Compile the candidates, and beside them the helpers for these types."""
        from rich.console import Console
        from rich.progress import track

        def build(job: int | str) -> Cubin:
            if isinstance(job, str):
                return registry._get(helpers(registry)._template, {"T": job}, self.archs)
            return self._compile(registry, job)

        jobs: list[int | str] = [*types, *range(len(self.candidates))]
        stderr = Console(stderr=True)
        results = track(
            side_by_side(build, jobs),
            f"Tuning {self.template.name}",
            total=len(jobs),
            console=stderr,
            transient=True,
            disable=not stderr.is_terminal,
        )
        return {job: result for job, result in results if isinstance(job, int)}

    def _trials(self, bench: Workbench, spans: Sequence[Span], registry: Registry) -> Trials:
        kernels = {dtype: helpers(registry).specialize(T=dtype) for dtype in helper_types(spans)}
        return Trials(bench, spans, kernels, self.settings)

    def _check(self, trials: Trials, entrants: dict[int, Launch]) -> dict[int, str]:
        """Return why each one fails that cannot be launched, or that gives another result."""
        trials.learn_from(entrants[DEFAULT], self._name(DEFAULT))
        dropped = {}
        for number in sorted(entrants.keys() - {DEFAULT}):
            try:
                trials.start(entrants[number])
            except Error as error:
                dropped[number] = str(error)
                continue
            trials.finish(self._name(number))
            if reason := trials.disagreement():
                dropped[number] = reason
        return dropped

    def _name(self, number: int) -> str:
        return f"{self.template.name}'s candidate {describe_candidate(self.candidates[number])}"

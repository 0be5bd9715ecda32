"""Search: one problem's way from its candidates to a stored winner."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from ..cache.registry import Registry
from ..compiler.keys import winner_key
from ..compiler.parallel import side_by_side
from ..compiler.sources import Seen, Sources
from ..cubin import Cubin, Problem, Trial, Tuning
from ..errors import Error
from ..runtime.workbench import Workbench
from ..store import Found
from ..variant import Template, Variant
from .candidates import Candidate, as_winner, describe_candidate, describe_problem, variant_of
from .operands import Span
from .ranking import DEFAULT, rank
from .trials import Launch, Settings, Trials, helper_types, helpers

_log = logging.getLogger("jitcache")

_one_at_a_time = threading.Lock()  # two searches on the GPU would spoil each other's timings

Bind = Callable[[int, Cubin], tuple[Launch, Sequence[Span]]]
"""Given a candidate's number and cubin, it returns its launch and the memory that it may change."""


@dataclass
class Search:
    template: Template
    candidates: Sequence[Candidate]
    settings: Settings
    problem: Problem
    archs: Sequence[str]
    registry: Registry

    def __str__(self) -> str:
        return describe_problem(self.template.name, self.problem)

    def variant(self, number: int) -> Variant:
        return variant_of(
            self.candidates[number], self.template, self.problem["params"], self.archs[0]
        )

    def stored(self) -> Cubin | None:
        sources = Sources.if_there(self.template)
        found = self.registry._tiers.winner(self.problem, self.template, sources)
        return self.registry._serve(found, self.template) if found else None

    def can_run(self) -> bool:
        has_compiler = not self.registry.frozen and self.registry._tiers.installed_toolchain
        return bool(has_compiler and Sources.if_there(self.template))

    def run(self, bind: Bind, device: int, stream: int) -> Cubin:
        """Tune, unless another thread, process or node does so first."""
        tiers, sources = self.registry._tiers, Sources(self.template)
        key = tiers.build_key(winner_key(self.problem, sources), sources)
        with tiers.disk.building(key, self.registry._limits.seconds * len(self.candidates)):
            if winner := self.stored():
                return winner
            start = time.perf_counter()
            cubins, tuning = self._compare_candidates(bind, device, stream)
            seconds, chosen = time.perf_counter() - start, tuning["winner"]
            _log.info("tuned %s in %.2f s: %s", self, seconds, self._name(chosen))

            now = Sources(self.template)
            seen = [Seen(it.files, it.search) for it in cubins.values()]
            winner = as_winner(cubins[chosen].served_from("disk"), tuning, now, seen)
            if any(map(now.changes, seen)):  # edited meanwhile, so it is for this caller alone
                return winner
            kept = tiers.keep_winner(Found(winner, "", seconds), now)
            return self.registry._serve(kept._replace(seconds=0.0), self.template)

    def _compare_candidates(
        self, bind: Bind, device: int, stream: int
    ) -> tuple[dict[int, Cubin], Tuning]:
        registry = self.registry._unrecorded()
        default, spans = bind(DEFAULT, self._compile(registry, DEFAULT))  # its errors are raised
        built = self._compile_all(registry, helper_types(spans))
        cubins = {number: it for number, it in built.items() if isinstance(it, Cubin)}
        dropped = {number: str(it) for number, it in built.items() if isinstance(it, Error)}
        launches = {DEFAULT: default}
        for number in sorted(cubins.keys() - {DEFAULT}):
            try:
                launches[number], own_spans = bind(number, cubins[number])
                if own_spans != spans:
                    dropped[number] = "it may change other arguments than the default"
            except Error as error:
                dropped[number] = str(error)

        with _one_at_a_time, Workbench(device, stream) as bench:
            trials = self._trials(bench, spans, registry)
            trials.learn_from(default, self._name(DEFAULT))
            for number in sorted(launches.keys() - dropped.keys() - {DEFAULT}):
                if reason := self._objection(trials, number, launches[number]):
                    dropped[number] = reason
            winner, times = rank(
                sorted(launches.keys() - dropped.keys()),
                lambda order: trials.time([launches[number] for number in order]),
            )
        return cubins, Tuning(
            problem=self.problem, winner=winner, trials=self._table(times, dropped)
        )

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

    def _objection(self, trials: Trials, number: int, launch: Launch) -> str | None:
        """Run a candidate once, and say why it must be dropped, if it must."""
        try:
            trials.start(launch)
        except Error as error:
            return str(error)
        trials.finish(self._name(number))
        return trials.disagreement()

    def _table(self, times: Mapping[int, list[float]], dropped: Mapping[int, str]) -> list[Trial]:
        if dropped and len(times) == 1:
            first = dropped[min(dropped)]
            _log.warning("every candidate of %s but the default was dropped, as: %s", self, first)
        return [
            Trial(
                candidate=candidate,
                microseconds=round(median(times[number]), 2) if number in times else None,
                runs=len(times.get(number, ())),
                dropped=dropped.get(number),
            )
            for number, candidate in enumerate(self.candidates)
        ]

    def _name(self, number: int) -> str:
        return f"{self.template.name}'s candidate {describe_candidate(self.candidates[number])}"

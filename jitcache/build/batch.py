"""Compiles many variants side by side."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field

from ..cache.registry import Registry
from ..compiler.parallel import side_by_side
from ..compiler.sources import Sources
from ..cubin import Cubin, name_key
from ..errors import Error
from ..variant import Variant
from .snapshots import Snapshots
from .winners import Winner, build_winners
from .workers import compile_on


@dataclass
class Outcome:
    cubins: list[Cubin] = field(default_factory=list)
    failures: list[tuple[Variant, Error]] = field(default_factory=list)
    lacking: set[str] = field(default_factory=set)  # the name keys of the entries that failed
    by_workers: int = 0  # of the compiles

    @property
    def compiled(self) -> int:
        return sum(cubin.origin == "compiled" for cubin in self.cubins)

    def add(self, variant: Variant, entry: str, result: Cubin | Error) -> None:
        """`entry` is the name key under which a bundle holds the result."""
        if isinstance(result, Error):
            self.failures.append((variant, result))
            self.lacking.add(entry)
        else:
            self.cubins.append(result)


def build_all(
    variants: Sequence[Variant],
    registry: Registry,
    threads: int | None = None,
    on_progress: Callable[[], None] = lambda: None,
    executor: Executor | None = None,
    winners: Sequence[Winner] = (),
) -> Outcome:
    """Build every variant, whichever fail. What the executor does not build is compiled here."""
    tiers, outcome = registry._tiers, Outcome()
    results: dict[Variant, Cubin | Error] = {}
    readable: dict[Variant, Sources] = {}

    def take(arriving: Iterable[tuple[Variant, Cubin | Error | None]]) -> int:
        before = len(results)
        for variant, result in arriving:
            if result:
                results[variant] = result
                on_progress()
        return len(results) - before

    def cold(among: Iterable[Variant]) -> list[Variant]:
        return [variant for variant in among if variant not in results]

    def fetch(variant: Variant) -> Cubin | None:
        return registry._fetched(variant, [variant.arch], readable[variant])

    def build(variant: Variant) -> Cubin:
        return registry._get(variant.template, variant.params, [variant.arch])

    snapshots = Snapshots()
    for variant in variants:
        with suppress(Error):  # the build will meet it again, and report it
            if sources := snapshots[variant.template]:
                take([(variant, registry._stored(variant, [variant.arch], sources))])
                readable[variant] = sources
    if tiers.remote:
        held = [(it, readable[variant]) for variant, it in results.items() if isinstance(it, Cubin)]
        deque(side_by_side(lambda pair: tiers.share(*pair), held, threads), maxlen=0)
    if executor and not registry.frozen and tiers.installed_toolchain:
        take(side_by_side(fetch, cold(readable), threads))
        wanted = [(it, readable[it]) for it in cold(readable) if not it.template.link]
        outcome.by_workers = take(compile_on(executor, wanted, registry))
    take(side_by_side(build, cold(variants), threads))

    for it in variants:
        outcome.add(it, name_key(it.template.name, it.params, it.arch), results[it])
    for winner, result in zip(winners, build_winners(winners, registry, threads), strict=True):
        outcome.add(winner.chosen, winner.name_key, result)
    return outcome

"""Compiles many variants side by side."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TypeVar

from ..cache.registry import Registry
from ..compiler.process import stop_workers
from ..compiler.sources import Sources
from ..cubin import Cubin
from ..errors import Error
from ..variant import Variant
from .snapshots import Snapshots
from .workers import compile_on

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass
class Outcome:
    cubins: list[Cubin] = field(default_factory=list)
    failures: list[tuple[Variant, Error]] = field(default_factory=list)
    by_workers: int = 0  # of the compiles

    @property
    def compiled(self) -> int:
        return sum(cubin.origin == "compiled" for cubin in self.cubins)


def build_all(
    variants: Sequence[Variant],
    registry: Registry,
    threads: int | None = None,
    on_progress: Callable[[], None] = lambda: None,
    executor: Executor | None = None,
) -> Outcome:
    """Build every variant, whichever fail. What the executor does not build is compiled here."""
    threads = threads or len(os.sched_getaffinity(0))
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
        deque(_side_by_side(lambda pair: tiers.share(*pair), held, threads), maxlen=0)
    if executor and not registry.frozen and tiers.installed_toolchain:
        take(_side_by_side(fetch, cold(readable), threads))
        wanted = [(variant, readable[variant]) for variant in cold(readable)]
        outcome.by_workers = take(compile_on(executor, wanted, registry))
    take(_side_by_side(build, cold(variants), threads))

    for variant in variants:
        if isinstance(result := results[variant], Error):
            outcome.failures.append((variant, result))
        else:
            outcome.cubins.append(result)
    return outcome


def _side_by_side(
    step: Callable[[In], Out], items: Sequence[In], threads: int
) -> Iterator[tuple[In, Out | Error]]:
    """Each thread waits on a compiler process of its own, or on the remote.

    They are daemons, unlike a pool's, so that Ctrl-C never waits for one that is itself waiting
    for another process's compile.
    """
    waiting = deque(items)
    done: SimpleQueue[tuple[In, Out | Exception]] = SimpleQueue()

    def work() -> None:
        with suppress(IndexError):
            while item := waiting.popleft():
                try:
                    done.put((item, step(item)))
                except Exception as error:
                    done.put((item, error))

    try:
        for _ in items[:threads]:
            threading.Thread(target=work, daemon=True).start()
        for _ in items:
            item, result = done.get()
            if isinstance(result, Exception) and not isinstance(result, Error):
                raise result
            yield item, result
    except BaseException:
        waiting.clear()
        stop_workers()
        raise

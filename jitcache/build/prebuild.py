"""Compiles many variants side by side."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

from ..compiler.process import stop_workers
from ..cubin import Cubin
from ..errors import Error
from ..registry import Registry
from ..variant import Variant
from .snapshots import Snapshots


@dataclass
class Outcome:
    cubins: list[Cubin] = field(default_factory=list)
    failures: list[tuple[Variant, Error]] = field(default_factory=list)

    @property
    def compiled(self) -> int:
        return sum(cubin.origin == "compiled" for cubin in self.cubins)


def prebuild(
    variants: Sequence[Variant],
    registry: Registry,
    workers: int | None = None,
    on_progress: Callable[[], None] = lambda: None,
) -> Outcome:
    """Build every variant, whichever fail."""
    results: dict[Variant, Cubin | Error] = {}
    snapshots = Snapshots()
    for variant in variants:
        with suppress(Error):  # the build will meet it again, and report it
            sources = snapshots[variant.template]
            if sources and (cubin := registry._stored(variant, [variant.arch], sources)):
                results[variant] = cubin
                on_progress()

    cold = [variant for variant in variants if variant not in results]
    for variant, result in _build_all(cold, registry, workers or len(os.sched_getaffinity(0))):
        results[variant] = result
        on_progress()

    outcome = Outcome()
    for variant in variants:
        if isinstance(result := results[variant], Error):
            outcome.failures.append((variant, result))
        else:
            outcome.cubins.append(result)
    return outcome


def _build_all(
    variants: Sequence[Variant], registry: Registry, workers: int
) -> Iterator[tuple[Variant, Cubin | Error]]:
    """Each thread waits on a compiler process of its own.

    They are daemons, unlike a pool's, so that Ctrl-C never waits for one that is itself waiting
    for another process's compile.
    """
    waiting = deque(variants)
    done: SimpleQueue[tuple[Variant, Cubin | Exception]] = SimpleQueue()

    def work() -> None:
        with suppress(IndexError):
            while variant := waiting.popleft():
                try:
                    done.put(
                        (variant, registry._get(variant.template, variant.params, [variant.arch]))
                    )
                except Exception as error:
                    done.put((variant, error))

    try:
        for _ in variants[:workers]:
            threading.Thread(target=work, daemon=True).start()
        for _ in variants:
            variant, result = done.get()
            if not isinstance(result, Cubin | Error):
                raise result
            yield variant, result
    except BaseException:
        waiting.clear()
        stop_workers()
        raise

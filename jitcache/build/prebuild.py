"""Compiles many variants side by side."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field

from ..compiler.process import stop_workers
from ..cubin import Cubin
from ..errors import Error
from ..registry import Registry
from ..variant import Variant


@dataclass
class Outcome:
    cubins: list[Cubin] = field(default_factory=list)
    failures: list[tuple[Variant, Error]] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        compiled = sum(cubin.origin == "compiled" for cubin in self.cubins)
        cached = len(self.cubins) - compiled
        return {"compiled": compiled, "cached": cached, "failed": len(self.failures)}


def prebuild(
    variants: Sequence[Variant],
    registry: Registry,
    workers: int | None = None,
    on_progress: Callable[[], None] = lambda: None,
) -> Outcome:
    """Build every variant, whichever fail. Each thread waits on a compiler process of its own."""

    def build(variant: Variant) -> Cubin | Error:
        try:
            return registry._get(variant.template, variant.params, [variant.arch])
        except Error as error:
            return error

    with ThreadPoolExecutor(workers or len(os.sched_getaffinity(0))) as pool:
        try:
            futures = [pool.submit(build, variant) for variant in variants]
            for _ in as_completed(futures):
                on_progress()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            stop_workers()
            raise

    outcome = Outcome()
    for variant, future in zip(variants, futures, strict=True):
        result = future.result()
        if isinstance(result, Error):
            outcome.failures.append((variant, result))
        else:
            outcome.cubins.append(result)
    return outcome

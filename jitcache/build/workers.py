"""Hands compiles to an executor's workers. What they do not deliver is left to the caller."""

import logging
import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import islice
from queue import Empty, SimpleQueue

from ..cache.registry import Registry
from ..compiler.sources import Sources
from ..cubin import Cubin
from ..store.entry import unpack
from ..variant import Template, Variant
from .parcel import Parcel, can_travel, compile_parcel

_log = logging.getLogger("jitcache")

_IN_FLIGHT = 1000  # each parcel carries its sources, and a scheduler holds them all
_TRAVEL_SECONDS = 30  # allowed beyond a compile's own limit


@dataclass
class _Task:
    """Unpickling it compiles the parcel.

    So only the task itself imports jitcache: a scheduler needs none, and a worker that has none
    fails the task. Given one of the package's functions, a Dask worker would exit instead.
    """

    parcel: Parcel

    def __reduce__(self) -> tuple[object, ...]:
        return compile_parcel, (self.parcel,)


def compile_on(
    executor: Executor, cold: Sequence[tuple[Variant, Sources]], registry: Registry
) -> Iterator[tuple[Variant, Cubin]]:
    """Yield each variant that a worker builds, once it is stored."""
    faults: set[str] = set()

    def warn(fault: str) -> None:
        if fault not in faults:
            faults.add(fault)
            _log.warning("%s; the compiles concerned run here instead", fault)

    parcels = _parcels(cold, registry)
    patience = registry._limits.seconds + _TRAVEL_SECONDS
    pending: dict[Future[bytes | None], Parcel] = {}
    done: SimpleQueue[Future[bytes | None]] = SimpleQueue()
    try:
        while True:
            for parcel in islice(parcels, _IN_FLIGHT - len(pending)):
                try:
                    future = executor.submit(pickle.loads, pickle.dumps(_Task(parcel)))
                except Exception as error:
                    warn(f"the workers take no more ({_describe(error)})")
                    parcels = iter(())
                    break
                pending[future] = parcel
                future.add_done_callback(done.put)
            if not pending:
                return
            parcel = pending.pop(future := done.get(timeout=patience))
            try:
                built = unpack(parcel.key, future.result(), "compiled")
            except Exception as error:
                warn(f"a worker is gone or unfit ({_describe(error)})")
                continue
            if built:
                yield parcel.variant, registry._keep(parcel.variant, built)
    except Empty:
        warn(f"no worker has answered for {patience:g} s")
    finally:
        for future in pending:
            future.cancel()


def _parcels(cold: Sequence[tuple[Variant, Sources]], registry: Registry) -> Iterator[Parcel]:
    tiers = registry._tiers
    travels: dict[Template, bool] = {}
    for variant, sources in cold:
        if variant.template not in travels:
            travels[variant.template] = can_travel(variant.template, sources, tiers.toolchain)
        if travels[variant.template]:
            key = tiers.build_key(variant, sources)
            yield Parcel(variant, sources, key, tiers.toolchain, registry._limits)


def _describe(error: Exception) -> str:
    """Dask's own errors name their task, and would make a warning of each."""
    own = type(error).__module__.startswith("distributed")
    return type(error).__name__ if own else str(error) or type(error).__name__

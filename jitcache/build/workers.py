"""Hands compiles to an executor's workers. What they do not deliver is left to the caller."""

import logging
import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from queue import Empty, SimpleQueue

from ..cache.registry import Registry
from ..compiler.job import Project
from ..compiler.nvrtc import Build
from ..compiler.sources import Sources
from ..cubin import Cubin
from ..errors import Error
from ..variant import Template, Variant
from .parcel import Parcel, Reply, compile_parcel, release_of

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
    pending: dict[Future[Reply | None], Parcel] = {}
    done: SimpleQueue[Future[Reply | None]] = SimpleQueue()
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
                reply = future.result()
                build = reply and Build(Cubin.from_bytes(reply[0], "compiled"), *reply[1:3])
            except Exception as error:
                warn(f"a worker is gone or unfit ({_describe(error)})")
                continue
            with suppress(Error):  # the caller's own build will meet it again, and report it
                if reply and build and (cubin := registry._keep(parcel.variant, build, reply[3])):
                    yield parcel.variant, cubin
    except Empty:
        warn(f"no worker has answered for {patience:g} s")
    finally:
        for future in pending:
            future.cancel()


def _parcels(cold: Sequence[tuple[Variant, Sources]], registry: Registry) -> Iterator[Parcel]:
    toolchain = registry._tiers.toolchain
    projects: dict[Template, Project] = {}
    for variant, sources in cold:
        with suppress(Error):  # a file that cannot be read
            if variant.template not in projects:
                projects[variant.template] = Project.packed(sources)
            project = projects[variant.template]
            yield Parcel(variant, project, toolchain, release_of(toolchain), registry._limits)


def _describe(error: Exception) -> str:
    """Dask's own errors name their task, and would make a warning of each."""
    own = type(error).__module__.startswith("distributed")
    return type(error).__name__ if own else str(error) or type(error).__name__

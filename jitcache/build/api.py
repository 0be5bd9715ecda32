"""`jitcache.prebuild`."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ..cache.registry import Registry
from ..cubin import Cubin
from ..errors import CompileError, UsageError
from ..settings import StrPath
from ..store.bundle import check_target

if TYPE_CHECKING:
    from concurrent.futures import Executor


def prebuild(
    files: StrPath | Iterable[StrPath],
    *,
    archs: str | Iterable[str] = (),
    bundle: StrPath | None = None,
    executor: "Executor | None" = None,
    registry: Registry | None = None,
) -> list[Cubin]:
    """Build the variants of manifests and records, as `jitcache prebuild` does, and return them.

    If some fail, the rest are stored and bundled, and then one CompileError names every failure.
    For each of those the bundle keeps the entry that it had.

    Args:
        files: Manifests and records.
        archs: Build for these, not the files' own.
        bundle: Write the cubins to this file.
        executor: Compile on its workers, which need jitcache and this NVRTC, but none of the files.
        registry: Where to find and keep cubins; by default the environment's caches.
    """
    from concurrent.futures import Executor  # none of these is wanted on the cache-hit path

    from .batch import build_all
    from .bundling import bundle_outcome
    from .inputs import gather

    if executor is not None and not isinstance(executor, Executor):
        raise UsageError(
            f"executor is a {type(executor).__name__}, and no concurrent.futures.Executor; "
            "of a Dask client, pass client.get_executor()"
        )
    paths = [Path(path) for path in ([files] if isinstance(files, str | os.PathLike) else files)]
    if not paths:
        raise UsageError("name a manifest or a record")
    target = check_target(bundle, paths) if bundle else None
    inputs = gather(paths, [archs] if isinstance(archs, str) else list(archs))
    registry = registry or Registry(bundles=(), frozen=False, record="")
    outcome = build_all(inputs.variants, registry, executor=executor, winners=inputs.winners)
    for note in inputs.notes:
        logging.getLogger("jitcache").warning("%s", note)
    notes = []
    if target and outcome.cubins:
        bundled = bundle_outcome(target, outcome, unknown_failures=bool(inputs.faults))
        notes = [bundled.warning] if bundled.kept else []
    if errors := [*inputs.faults, *(error for _, error in outcome.failures)]:
        raise CompileError.of_several(errors, len(errors) + len(outcome.cubins), *notes)
    return outcome.cubins

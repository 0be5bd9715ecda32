"""The registry: serves a variant from its stores, or else compiles it, once."""

import copy
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from .. import settings
from ..arch import parse_arch, stand_ins
from ..compiler import diagnostics, nvrtc
from ..compiler.job import Project
from ..compiler.keys import request_key, with_keys
from ..compiler.process import Limits
from ..compiler.sources import Sources
from ..cubin import Cubin
from ..errors import CacheMiss, CompileError, UsageError, printable
from ..locks import fork_safe_lock
from ..runtime.frameworks import current_archs
from ..runtime.function import Function
from ..runtime.loaded_module import LoadedModule, ready_to_launch
from ..runtime.preload import load_best
from ..settings import StrPath
from ..store import Found
from ..store.remote import Remote
from ..store.usage import Stats, UsageLog
from ..variant import Template, Value, Variant, canonical_params
from . import recording
from .explain import Wanted
from .tiers import Tiers

_COMPILE_ATTEMPTS = 3
_STORE_SECONDS = 30  # a waiter allows the builder this much beyond the compile's own limit

_log = logging.getLogger("jitcache")


class Registry:
    """The stores that kernels are found in. An argument left out comes from the environment.

    Args:
        dir: The disk cache's folder (`JITCACHE_DIR`; `~/.cache/jitcache`).
        bundles: Bundles to search, in order (`JITCACHE_BUNDLE`, a path list).
        remote: A folder or `s3://bucket/prefix` that nodes share (`JITCACHE_REMOTE`).
        remote_read_only: Add nothing to the remote (`JITCACHE_REMOTE_READ_ONLY`).
        remote_timeout: Seconds that one request to it may take (`JITCACHE_REMOTE_TIMEOUT`; 5).
        frozen: Raise CacheMiss instead of compiling, and write nothing (`JITCACHE_FROZEN`).
        record: A file to add every variant to, for `jitcache prebuild` (`JITCACHE_RECORD`).
        max_size: The disk cache's cap (`JITCACHE_MAX_SIZE`; `"2GiB"`).
        nvrtc: The compiler's major version (`JITCACHE_NVRTC`; 12 if it is installed, else 13).
        compile_timeout: Seconds that one compile may take (`JITCACHE_COMPILE_TIMEOUT`; 300).
        compile_memory: Memory that one compile may take (`JITCACHE_COMPILE_MEMORY`; `"8GiB"`).
    """

    def __init__(
        self,
        dir: StrPath | None = None,
        *,
        bundles: StrPath | Iterable[StrPath] | None = None,
        remote: StrPath | None = None,
        remote_read_only: bool | None = None,
        remote_timeout: float | None = None,
        frozen: bool | None = None,
        record: StrPath | None = None,
        max_size: int | str | None = None,
        nvrtc: int | None = None,
        compile_timeout: float | None = None,
        compile_memory: int | str | None = None,
    ) -> None:
        self.dir = settings.cache_dir(dir)
        self.frozen = settings.flag("JITCACHE_FROZEN", frozen)
        major = settings.positive_number("JITCACHE_NVRTC", nvrtc)
        location = settings.remote_location(remote)
        read_only = settings.flag("JITCACHE_REMOTE_READ_ONLY", remote_read_only) or self.frozen
        timeout = settings.positive_number("JITCACHE_REMOTE_TIMEOUT", remote_timeout) or 5
        self._tiers = Tiers(
            self.dir,
            settings.bundle_paths(bundles),
            Remote(location, read_only=read_only, timeout=timeout) if location else None,
            settings.size_limit("JITCACHE_MAX_SIZE", max_size, "2GiB"),
            None if major is None else int(major),
            read_only=self.frozen,
        )
        self._limits = Limits(
            settings.positive_number("JITCACHE_COMPILE_TIMEOUT", compile_timeout) or 300,
            settings.size_limit("JITCACHE_COMPILE_MEMORY", compile_memory, "8GiB"),
        )
        record = settings.environment("JITCACHE_RECORD") if record is None else record
        self._recorders = [recording.Recorder(record)] if record else []
        self._is_recorded = True
        self._stats = Stats()
        self._usage = None if self.frozen else UsageLog(self._tiers.folder)
        self._named: dict[tuple[object, ...], Function | LoadedModule] = {}
        recording.forget_on_start(self)

    def lookup(self, name: str, /, *, arch: str | None = None, **params: object) -> Any:
        """Return a prebuilt `Function` or `LoadedModule` by name, with no source and no compiler.

        The bundles answer; where there are none, the disk cache's latest build of that name does.
        `arch` stands in for the current device, and then no GPU is needed before the first launch.
        """
        archs = arch or current_archs()
        call = (name, archs, *params.items(), *map(type, params.values()))
        try:
            if known := self._named.get(call):
                return known
        except TypeError:  # a parameter cannot be hashed, and is refused below
            pass
        target = None if arch is None else parse_arch(arch)
        find = partial(self._by_name, name, canonical_params(params), target)
        launchable = ready_to_launch(find, (target,) if target else archs, target)
        return self._named.setdefault(call, launchable)

    def preload(self) -> list[Cubin]:
        """Load each bundled variant's best cubin onto the current device, and return those.

        No later `specialize`, `lookup` or operator call then waits for the driver to load one.
        """
        return load_best(cubin for bundle in self._tiers.bundles for cubin in bundle)

    def stats(self) -> Stats:
        """Return how this registry has served its requests so far."""
        return copy.deepcopy(self._stats)

    def _forget(self) -> None:
        self._named.clear()

    def _unrecorded(self) -> "Registry":
        """Return the same stores and counters, for variants that no bundle will need."""
        twin = copy.copy(self)
        twin._is_recorded = False
        return twin

    def _forget_lookups(self, latest: Cubin) -> None:
        """Let `lookup` answer anew for a variant of which another build is now the latest."""
        for call, function in list(self._named.items()):
            old = function.cubin
            if old.name == latest.name and old.params == latest.params and old.key != latest.key:
                self._named.pop(call, None)

    def _by_name(
        self, name: str, params: dict[str, Value], target: str | None, archs: Sequence[str]
    ) -> Cubin:
        wanted = Wanted(name, params, stand_ins(target) if target else archs)
        found = self._tiers.by_name(wanted)
        if not found:
            raise self._miss(wanted, "lookup never compiles")
        return self._serve(found, None)

    def _get(self, template: Template, params: Mapping[str, object], archs: Sequence[str]) -> Cubin:
        """Return a stored cubin for the first of `archs` that has one, or compile for the first."""
        best = template.variant(archs[0], params)
        for _ in range(_COMPILE_ATTEMPTS):
            try:
                sources = Sources(template)
            except FileNotFoundError:
                return self._without_source(best, archs)
            if cubin := self._stored(best, archs, sources) or self._build(best, archs, sources):
                return cubin
        raise CompileError(f"cannot compile {best}: its files keep changing during the compile")

    def _stored(self, best: Variant, archs: Sequence[str], sources: Sources) -> Cubin | None:
        found = self._tiers.by_source(best, archs, sources)
        return self._serve(found, best.template) if found else None

    def _fetched(self, best: Variant, archs: Sequence[str], sources: Sources) -> Cubin | None:
        found = self._tiers.from_remote(best, archs, sources)
        return self._serve(found, best.template) if found else None

    def _without_source(self, best: Variant, archs: Sequence[str]) -> Cubin:
        template = best.template
        if found := self._tiers.by_recipe(best, archs):
            return self._serve(found, template)
        if self.frozen or self._tiers.bundles:
            wanted = Wanted(template.name, best.params, archs, template)
            raise self._miss(wanted, f"its source {template.path} is not there")
        raise UsageError(f"cannot compile {best}: there is no file {template.path}")

    def _build(self, variant: Variant, archs: Sequence[str], sources: Sources) -> Cubin | None:
        """Fetch or compile, unless another thread or process does so first."""
        wanted = Wanted(variant.template.name, variant.params, archs, variant.template, sources)
        if self.frozen:
            if cubin := self._fetched(variant, archs, sources):
                return cubin
            raise self._miss(wanted, "a frozen registry never compiles")
        key = self._tiers.build_key(request_key(variant, sources), sources)
        with self._tiers.disk.building(key, self._limits.seconds + _STORE_SECONDS):
            cubin = self._stored(variant, archs, sources) or self._fetched(variant, archs, sources)
            if cubin:
                return cubin
            if _log.isEnabledFor(logging.INFO):
                _log.info("compiling %s: %s", variant, self._tiers.explainer()(wanted))
            return self._compile(variant, sources, archs[1:])

    def _compile(
        self, variant: Variant, sources: Sources, next_best: Sequence[str]
    ) -> Cubin | None:
        """If this NVRTC lacks the target, the first of `next_best` that it has is taken."""
        project, start = Project.on_disk(sources), time.perf_counter()
        toolchain = self._tiers.toolchain_for(variant.template)
        try:
            build = nvrtc.compile_variant(variant, project, toolchain, self._limits)
        except CompileError as error:
            if next_best and diagnostics.lacks_arch(error.log):
                return self._compile(variant.for_arch(next_best[0]), sources, next_best[1:])
            self._count("failed")
            raise
        return self._keep(variant, build, time.perf_counter() - start)

    def _keep(self, variant: Variant, build: nvrtc.Build, seconds: float) -> Cubin | None:
        """Store and serve a build, whoever compiled it, unless the files are otherwise by now."""
        try:
            sources = Sources(variant.template)
        except FileNotFoundError:
            return None
        toolchain = self._tiers.toolchain_for(variant.template)
        cubin = with_keys(build.cubin, build.readings, variant, sources, toolchain)
        if not cubin:
            return None
        _log.info("compiled %s in %.2f s", variant, seconds)
        kept = self._tiers.keep(Found(cubin, "", seconds), sources, build.ptx)
        return self._serve(kept, variant.template)

    def _serve(self, found: Found, template: Template | None) -> Cubin:
        """Count and record a cubin on its way to the caller."""
        cubin = found.cubin
        if template:
            self._tiers.remember(found)
            if found.key and not found.is_latest:
                self._forget_lookups(cubin)
        self._count(cubin.origin, found.seconds, found.key)
        _log.debug("serving %r", cubin)
        for recorder in self._recorders + recording.active if self._is_recorded else ():
            recorder.add(cubin, template)
        return cubin

    def _count(self, event: str, seconds: float = 0.0, key: str = "") -> None:
        self._stats.add(event, seconds)
        if self._usage:
            self._usage.add(event, seconds, key)

    def _miss(self, wanted: Wanted, reason: str) -> CacheMiss:
        self._count("missed")
        with_disk = not self._tiers.bundles or wanted.sources is not None
        explanation = self._tiers.explainer(with_disk=with_disk)(wanted)
        return CacheMiss(
            printable(f"{wanted} is not in {self._tiers}, and {reason}; {explanation}\n")
            + "Build it with `jitcache prebuild`.",
            explanation.differences,
        )


_default: Registry | None = None
_default_lock = fork_safe_lock()


def default_registry() -> Registry:
    """Return the process's registry; unless one was set, the first call reads the environment."""
    global _default
    if _default is None:
        with _default_lock:
            _default = _default or Registry()
    return _default


def set_default_registry(registry: Registry | None) -> None:
    """Make `lookup`, the operators and kernels without a registry of their own use this one.

    None goes back to the environment.
    """
    global _default
    _default = registry


def lookup(name: str, /, *, arch: str | None = None, **params: object) -> Any:
    """Return a prebuilt kernel or module from the default registry: see `Registry.lookup`."""
    return default_registry().lookup(name, arch=arch, **params)


def preload() -> list[Cubin]:
    """Load the default registry's bundles onto the current device: see `Registry.preload`."""
    return default_registry().preload()


def stats() -> Stats:
    """Return the default registry's counters."""
    return default_registry().stats()

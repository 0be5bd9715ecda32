"""The registry: finds a variant in memory, a bundle or the disk cache, or else compiles it."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from . import settings
from .arch import parse_arch
from .compiler import nvrtc
from .compiler.sources import Sources
from .compiler.toolchain import Toolchain, find_toolchain
from .cubin import Cubin, name_key
from .errors import CacheMiss, CompileError, ToolchainError, UsageError
from .runtime.function import Function
from .settings import StrPath
from .store.bundle import Bundle
from .variant import Template, Variant, canonical_params, describe

if TYPE_CHECKING:
    from .store.disk import DiskStore

_DEFAULT_COMPILE_TIMEOUT = 300.0
_COMPILE_ATTEMPTS = 3


class Registry:
    """The stores that kernels are found in. An argument left out comes from the environment.

    Args:
        dir: The disk cache's folder (`JITCACHE_DIR`; `~/.cache/jitcache`).
        bundles: Bundles to search, in order (`JITCACHE_BUNDLE`, a path list).
        frozen: Raise CacheMiss instead of compiling (`JITCACHE_FROZEN`).
        nvrtc: The compiler's major version (`JITCACHE_NVRTC`; 12 if it is installed, else 13).
        compile_timeout: Seconds that one compile may take (`JITCACHE_COMPILE_TIMEOUT`; 300).
    """

    def __init__(
        self,
        dir: StrPath | None = None,
        *,
        bundles: StrPath | Iterable[StrPath] | None = None,
        frozen: bool | None = None,
        nvrtc: int | None = None,
        compile_timeout: float | None = None,
    ) -> None:
        self.dir = settings.cache_dir(dir)
        self.frozen = settings.flag("JITCACHE_FROZEN", frozen)
        self._bundles = [Bundle(path) for path in settings.bundle_paths(bundles)]
        self._nvrtc = settings.positive_number("JITCACHE_NVRTC", nvrtc)
        timeout = settings.positive_number("JITCACHE_COMPILE_TIMEOUT", compile_timeout)
        self._compile_timeout = timeout or _DEFAULT_COMPILE_TIMEOUT
        self._memory: dict[str, Cubin] = {}  # by request key
        self._named: dict[tuple[object, ...], Function] = {}

    def lookup(self, name: str, /, *, arch: str | None = None, **params: object) -> Function:
        """Return a prebuilt kernel by name, with no source and no compiler.

        The bundles answer; where there are none, the disk cache's latest build of that name does.
        `arch` picks a target in place of the current device's best, and then no GPU is needed
        before the first launch.
        """
        call = (name, arch, *params.items(), *map(type, params.values()))
        try:
            return self._named[call]
        except (KeyError, TypeError):
            values = canonical_params(params)

        def find(archs: Sequence[str]) -> Cubin:
            for key in (name_key(name, values, arch) for arch in archs):
                cubin = self._from_bundles(key) if self._bundles else self._disk.get_by_name(key)
                if cubin:
                    return cubin._replace(name=name)
            raise self._miss(describe(name, values, archs[0]), "lookup never compiles")

        function = self._named[call] = Function(find, None if arch is None else parse_arch(arch))
        return function

    def _get(self, template: Template, params: Mapping[str, object], archs: Sequence[str]) -> Cubin:
        """Return a stored cubin for the first of `archs` that has one, or compile for the first."""
        for _ in range(_COMPILE_ATTEMPTS):
            best = template.variant(archs[0], params)
            try:
                sources = Sources(template)
            except FileNotFoundError:
                return self._without_source(best, archs)
            cubin = self._stored(best, archs, sources) or self._compile(best, sources)
            if cubin:
                return cubin
        raise CompileError(f"cannot compile {best}: its files keep changing during the compile")

    def _stored(self, best: Variant, archs: Sequence[str], sources: Sources) -> Cubin | None:
        name = best.template.name
        for cubin in self._candidates(best, archs, sources):
            if cubin and sources.still_has(cubin.computed_includes):
                return self._keep(cubin if cubin.name == name else cubin._replace(name=name))
        return None

    def _candidates(
        self, best: Variant, archs: Sequence[str], sources: Sources
    ) -> Iterator[Cubin | None]:
        """Ask each tier in turn; the disk is opened only if no bundle has a usable target."""
        requests = []
        for arch in archs:
            requests.append(nvrtc.request_key(best.for_arch(arch), sources))
            yield self._memory.get(requests[-1])
            yield self._from_bundles(requests[-1])
        yield from map(self._from_disk, requests)

    def _without_source(self, best: Variant, archs: Sequence[str]) -> Cubin:
        for variant in map(best.for_arch, archs):
            cubin = self._from_bundles(name_key(best.template.name, best.params, variant.arch))
            if cubin and cubin.recipe == variant.recipe:
                return cubin
        if self.frozen:
            raise self._miss(str(best), f"its source {best.template.path} is not there")
        raise UsageError(f"cannot compile {best}: there is no file {best.template.path}")

    def _compile(self, variant: Variant, sources: Sources) -> Cubin | None:
        """Compile and store. Return None if a file changed meanwhile, which voids the key."""
        if self.frozen:
            stale = self._from_bundles(
                name_key(variant.template.name, variant.params, variant.arch)
            )
            reason = "the bundle's build has other sources or options, and " if stale else ""
            raise self._miss(str(variant), f"{reason}a frozen registry never compiles")
        cubin = nvrtc.compile_variant(variant, sources, self._toolchain, self._compile_timeout)
        if not sources.unchanged():
            return None
        self._disk.put(nvrtc.build_key(cubin.request, self._toolchain), cubin)
        return self._keep(cubin)

    def _keep(self, cubin: Cubin) -> Cubin:
        if cubin.origin != "memory":
            self._memory[cubin.request] = cubin._replace(origin="memory")
        if cubin.origin in ("disk", "compiled") and not self.frozen:
            self._disk.remember_name(nvrtc.build_key(cubin.request, self._toolchain), cubin)
        return cubin

    def _from_bundles(self, key: str) -> Cubin | None:
        for bundle in self._bundles:
            if cubin := bundle.get(key):
                return cubin
        return None

    def _from_disk(self, request: str) -> Cubin | None:
        try:
            return self._disk.get(nvrtc.build_key(request, self._toolchain))
        except ToolchainError:
            return None

    def _miss(self, variant: str, reason: str) -> CacheMiss:
        places = ", ".join(bundle.path for bundle in self._bundles) or f"the cache {self.dir}"
        return CacheMiss(
            f"{variant} is not in {places}: {reason}. Build it with `jitcache prebuild`."
        )

    @cached_property
    def _toolchain(self) -> Toolchain:
        return find_toolchain(None if self._nvrtc is None else int(self._nvrtc))

    @cached_property
    def _disk(self) -> "DiskStore":
        from .store.disk import DiskStore  # a process that lives on bundles never loads SQLite

        return DiskStore(self.dir)


_default: Registry | None = None
_default_lock = threading.Lock()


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


def lookup(name: str, /, *, arch: str | None = None, **params: object) -> Function:
    """Return a prebuilt kernel by name from the default registry: see `Registry.lookup`."""
    return default_registry().lookup(name, arch=arch, **params)

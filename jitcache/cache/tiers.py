"""A registry's memory, bundles, disk cache and remote, and the order in which they are searched."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from .. import settings
from ..compiler.keys import build_key, request_key, winner_key
from ..compiler.sources import Sources
from ..compiler.toolchain import Toolchain, find_toolchain, with_linker
from ..cubin import Cubin, Problem, name_key, problem_key
from ..errors import ToolchainError
from ..store import Found
from ..store.bundle import Bundle
from ..store.disk import DiskStore
from ..store.location import host_folder
from ..store.remote import Remote
from ..variant import Template, Variant, digest
from .explain import Explainer, Store, Wanted
from .legacy import LegacyScan, doubt_of_recipe


class Tiers:
    """Finds what is stored. Nothing here compiles, counts or records."""

    def __init__(
        self,
        directory: Path,
        bundles: Sequence[str],
        remote: Remote | None,
        max_size: int,
        nvrtc_major: int | None,
        read_only: bool,
    ) -> None:
        self.folder = host_folder(directory, settings.host_name())
        self.bundles = [Bundle(path) for path in bundles]
        self.disk = DiskStore(self.folder, max_size, read_only=read_only)  # opens on first use
        self.remote = remote
        self._memory: dict[str, list[Found]] = {}  # by request key, the latest first
        self._latest_scan: LegacyScan | None = None
        self._nvrtc_major = nvrtc_major
        self._read_only = read_only

    def __str__(self) -> str:
        return ", ".join(bundle.path for bundle in self.bundles) or f"the cache {self.folder}"

    @property
    def toolchain(self) -> Toolchain:
        return find_toolchain(self._nvrtc_major)

    @property
    def installed_toolchain(self) -> Toolchain | None:
        try:
            return self.toolchain
        except ToolchainError:
            return None

    def toolchain_for(self, template: Template) -> Toolchain:
        return with_linker(self.toolchain) if template.link else self.toolchain

    def installed_for(self, template: Template) -> Toolchain | None:
        try:
            return self.toolchain_for(template)
        except ToolchainError:
            return None

    def build_key(self, request: str, sources: Sources) -> str:
        return build_key(request, self.toolchain_for(sources.template))

    def by_source(self, best: Variant, archs: Sequence[str], sources: Sources) -> Found | None:
        """Return this node's build of these very files, for the first of `archs` that has one.

        The disk is opened only if no bundle has a usable target.
        """
        name, requests = best.template.name, {}
        for arch in archs if self.bundles else archs[:1]:
            variant = best.for_arch(arch)
            request = requests[arch] = request_key(variant, sources)
            found = self._in_memory(request, sources)
            if found := found or self._bundled_build(request, variant, sources):
                return _named(found, name)
        if not (toolchain := self.installed_for(best.template)):
            return None
        for arch in archs:
            request = requests.get(arch) or request_key(best.for_arch(arch), sources)
            key = build_key(request, toolchain)
            if found := self._on_disk(key, sources, name_key(name, best.params, arch)):
                return _named(found, name)
        return None

    def from_remote(self, best: Variant, archs: Sequence[str], sources: Sources) -> Found | None:
        """Like `by_source`, for the remote. A hit is kept on disk."""
        if not self.remote or not self.installed_for(best.template):
            return None
        for variant in map(best.for_arch, archs):
            key = self.build_key(request_key(variant, sources), sources)
            if found := _walk(self.remote.get, key, sources)[1]:
                found = _named(found, best.template.name)
                return found if self._read_only else self._keep_on_disk(found, sources)
        return None

    def keep(self, built: Found, sources: Sources, ptx: str = "") -> Found:
        """Store a new build, for this node and for the others."""
        kept = self._keep_on_disk(built, sources, ptx)
        self._keep_on_remote(built, sources)
        return kept

    def winner(self, problem: Problem, template: Template, sources: Sources | None) -> Found | None:
        """Return the winner for these very files; where they are not here, a bundle's."""
        if not sources:
            return self._bundled(problem_key(problem, template.name))
        request = winner_key(problem, sources)
        if found := self._in_memory(request, sources) or self._bundled(request, sources.match):
            return _named(found, template.name)
        if not self.installed_toolchain:
            return None
        key = self.build_key(request, sources)
        kept = self._on_disk(key, sources)
        if not kept and self.remote and (kept := _walk(self.remote.get, key, sources)[1]):
            kept = kept if self._read_only else self._keep_on_disk(kept, sources)
        return kept and _named(kept, template.name)

    def keep_winner(self, tuned: Found, sources: Sources) -> Found:
        """Store a winner, unless another node was quicker: then return that one's."""
        if self.remote:
            key = self.build_key(tuned.cubin.request, sources)
            keys, first = _walk(self.remote.get, key, sources)
            first = first or self.remote.put_first(keys[-1], tuned.cubin, tuned.seconds)
            if first and sources.match(first.cubin):
                tuned = _named(first, tuned.cubin.name)
        return self._keep_on_disk(tuned, sources)

    def share(self, cubin: Cubin, sources: Sources) -> None:
        """Copy the disk cache's build of this cubin to the remote, unless a sound one is there."""
        if self.remote and not self.remote.read_only and self.installed_for(sources.template):
            key = self.build_key(cubin.request, sources)
            if found := _walk(self.disk.get, key, sources)[1]:
                self._keep_on_remote(found, sources)

    def remember(self, found: Found) -> None:
        """Keep a build that is being served in memory, and make it the latest of its name."""
        cubin = found.cubin
        if cubin.origin != "memory" and cubin.search is not None:
            self._memory.setdefault(cubin.request, []).insert(0, found)
        if found.key and not found.is_latest:
            self.disk.make_latest(found.key, cubin.name_key)

    def is_current(self, cubin: Cubin, variant: Variant, sources: Sources) -> bool:
        """Whether a bundle's cubin is what a compile of these files would give."""
        if cubin.search is not None:
            return cubin.request == request_key(variant, sources) and sources.match(cubin)
        scan = self.legacy_scan(sources)
        return cubin.request == scan.request_key(variant) and not scan.doubt(variant, cubin)

    def by_recipe(self, best: Variant, archs: Sequence[str]) -> Found | None:
        """Return a bundle's build of a kernel whose source is not here."""
        for variant in map(best.for_arch, archs):
            key = name_key(best.template.name, best.params, variant.arch)
            if found := self._bundled(key, partial(_has_recipe, variant)):
                return found
        return None

    def by_name(self, wanted: Wanted) -> Found | None:
        """Ask the bundles; where there are none, ask for the disk cache's latest build."""
        for arch in wanted.archs:
            key = name_key(wanted.name, wanted.params, arch)
            if found := self._bundled(key):
                return found
            if not self.bundles and (found := self.disk.get_by_name(key)):
                return _named(found, wanted.name)
        return None

    def legacy_scan(self, sources: Sources) -> LegacyScan:
        scan = self._latest_scan  # a kernel's variants come one after the other
        if scan is None or scan.sources is not sources:
            scan = self._latest_scan = LegacyScan(sources, self.installed_toolchain)
        return scan

    def explainer(self, *, with_disk: bool = True) -> Explainer:
        stores: list[Store] = [*self.bundles, *([self.disk] if with_disk else [])]
        return Explainer(stores, self.installed_for, self.legacy_scan)

    def _in_memory(self, request: str, sources: Sources) -> Found | None:
        for found in self._memory.get(request, ()):
            if sources.match(found.cubin):
                return Found(found.cubin.served_from("memory"), found.key)
        return None

    def _bundled(self, key: str, fits: Callable[[Cubin], bool] | None = None) -> Found | None:
        for bundle in self.bundles:
            if cubin := bundle.get(key, fits):
                return Found(cubin)
        return None

    def _bundled_build(self, request: str, variant: Variant, sources: Sources) -> Found | None:
        for bundle in self.bundles:
            cubin = bundle.get(request, sources.match) or self._legacy(bundle, variant, sources)
            if cubin:
                return Found(cubin)
        return None

    def _legacy(self, bundle: Bundle, variant: Variant, sources: Sources) -> Cubin | None:
        """A legacy key takes a scan, so it is made only for a bundle that shows a legacy entry."""
        name = name_key(variant.template.name, variant.params, variant.arch)
        if not any(it and it.search is None for it in (bundle.first, bundle.get(name))):
            return None
        request = self.legacy_scan(sources).request_key(variant)
        return bundle.get(request, lambda cubin: self.is_current(cubin, variant, sources))

    def _on_disk(self, key: str, sources: Sources, name: str | None = None) -> Found | None:
        keys, found = _walk(lambda it: self.disk.get(it, name), key, sources)
        if found and len(keys) > 1:
            self.disk.touch(keys[:-1])  # they lead to it, so they must not be evicted first
        return found

    def _keep_on_disk(self, found: Found, sources: Sources, ptx: str = "") -> Found:
        keys, _ = _walk(self.disk.get, self.build_key(found.cubin.request, sources), sources)
        self.disk.put(keys[-1], found.cubin, found.seconds, ptx)
        return Found(found.cubin, keys[-1], found.seconds)

    def _keep_on_remote(self, found: Found, sources: Sources) -> None:
        if self.remote and not self.remote.read_only:
            key = self.build_key(found.cubin.request, sources)
            keys, there = _walk(self.remote.get, key, sources)
            if not there:
                self.remote.put(keys[-1], found.cubin, found.seconds)


def _walk(
    get: Callable[[str], Found | None], key: str, sources: Sources
) -> tuple[list[str], Found | None]:
    """Search a store for the build of these files. Return the keys tried, and the build if any.

    A request's first build lies under its build key. If the files have changed since, the changes
    and that key make the next key, and so on. A new build belongs under the last key tried. So
    builds of other headers live side by side, with no index for two writers to fight over.
    """
    keys = [key]
    while (found := get(keys[-1])) and (changes := sources.changes(found.cubin)):
        keys.append(digest(keys[-1], [*changes.items()]))
    return keys, found


def _has_recipe(variant: Variant, cubin: Cubin) -> bool:
    doubted = cubin.search is None and doubt_of_recipe(variant)
    return cubin.recipe == variant.recipe and not doubted


def _named(found: Found, name: str) -> Found:
    """A name is no part of a key, so the same build may have been stored under another."""
    cubin = found.cubin
    return found if cubin.name == name else found._replace(cubin=cubin._replace(name=name))

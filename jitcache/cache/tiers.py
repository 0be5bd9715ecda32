"""A registry's bundles, disk cache and remote, and the order in which they are searched."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from .. import settings
from ..compiler import nvrtc
from ..compiler.sources import Sources
from ..compiler.toolchain import Toolchain, find_toolchain
from ..cubin import Cubin, name_key
from ..errors import ToolchainError
from ..store import Found
from ..store.bundle import Bundle
from ..store.disk import DiskStore
from ..store.location import host_folder
from ..store.remote import Remote
from ..variant import Variant
from .explain import Explainer, Store, Wanted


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
        self.memory: dict[str, Cubin] = {}  # by request key
        self.disk = DiskStore(self.folder, max_size, read_only=read_only)  # opens on first use
        self.remote = remote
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

    def build_key(self, variant: Variant, sources: Sources) -> str:
        return nvrtc.build_key(nvrtc.request_key(variant, sources), self.toolchain)

    def by_source(self, best: Variant, archs: Sequence[str], sources: Sources) -> Found | None:
        """Return this node's build of these very sources, for the first of `archs` that has one."""
        for found in self._candidates(best, archs, sources):
            if sources.still_has(found.cubin.computed_includes):
                return _named(found, best.template.name)
        return None

    def from_remote(self, best: Variant, archs: Sequence[str], sources: Sources) -> Found | None:
        """Like `by_source`, for the remote. A hit is kept on disk."""
        if not self.remote or not self.installed_toolchain:
            return None
        for arch in archs:
            found = self.remote.get(self.build_key(best.for_arch(arch), sources))
            if found and sources.still_has(found.cubin.computed_includes):
                found = _named(found, best.template.name)
                if not self._read_only:
                    self.disk.put(found.key, found.cubin, found.seconds)
                return found
        return None

    def keep(self, built: Found) -> None:
        """Store a new build, for this node and for the others."""
        self.disk.put(built.key, built.cubin, built.seconds)
        if self.remote:
            self.remote.put(built.key, built.cubin, built.seconds)

    def share(self, cubin: Cubin) -> None:
        """Copy the disk cache's build of this cubin to the remote, unless a sound one is there."""
        if self.remote and not self.remote.read_only and self.installed_toolchain:
            key = nvrtc.build_key(cubin.request, self.toolchain)
            if (found := self.disk.get(key)) and not self.remote.get(key):
                self.remote.put(key, found.cubin, found.seconds)

    def by_recipe(self, best: Variant, archs: Sequence[str]) -> Found | None:
        """Return a bundle's build of a kernel whose source is not here."""
        for variant in map(best.for_arch, archs):
            for cubin in self._from_bundles(
                name_key(best.template.name, best.params, variant.arch)
            ):
                if cubin.recipe == variant.recipe:
                    return Found(cubin)
        return None

    def by_name(self, wanted: Wanted) -> Found | None:
        """Ask the bundles; where there are none, ask for the disk cache's latest build."""
        for arch in wanted.archs:
            key = name_key(wanted.name, wanted.params, arch)
            for cubin in self._from_bundles(key):
                return Found(cubin)
            if not self.bundles and (found := self.disk.get_by_name(key)):
                return _named(found, wanted.name)
        return None

    def explainer(self, *, with_disk: bool = True) -> Explainer:
        stores: list[Store] = [*self.bundles, *([self.disk] if with_disk else [])]
        toolchain = self.installed_toolchain if with_disk else None
        return Explainer(stores, toolchain.description if toolchain else "not installed")

    def _candidates(self, best: Variant, archs: Sequence[str], sources: Sources) -> Iterator[Found]:
        """Ask each tier in turn; the disk is opened only if no bundle has a usable target."""
        requests = (nvrtc.request_key(best.for_arch(arch), sources) for arch in archs)
        for_disk = []
        for request in requests:
            for_disk.append(request)
            if request in self.memory:
                yield Found(self.memory[request])
            if not self.bundles:
                break
            yield from map(Found, self._from_bundles(request))
        if toolchain := self.installed_toolchain:
            for arch, request in zip(archs, chain(for_disk, requests), strict=True):
                name = name_key(best.template.name, best.params, arch)
                if found := self.disk.get(nvrtc.build_key(request, toolchain), name):
                    yield found

    def _from_bundles(self, key: str) -> Iterator[Cubin]:
        for bundle in self.bundles:
            if cubin := bundle.get(key):
                yield cubin


def _named(found: Found, name: str) -> Found:
    """A name is no part of a key, so the same build may have been stored under another."""
    cubin = found.cubin
    return found if cubin.name == name else found._replace(cubin=cubin._replace(name=name))

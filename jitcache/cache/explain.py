"""Explains a miss: finds the nearest stored variant, and says exactly how it differs."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple, Protocol

from ..compiler import linker
from ..compiler.packages import FOLDER_NAMES
from ..compiler.sources import FOLDER, NOTHING, SAME_AS, UNREADABLE, Seen, Sources
from ..compiler.toolchain import Toolchain
from ..compiler.worker.files import split_label
from ..cubin import Cubin
from ..errors import did_you_mean
from ..variant import Template, Value, Variant, describe, digest
from .legacy import LegacyScan, doubt_of_recipe
from .nearest import Neighbours

_MAX_COMPARED = 8  # of the variants that are equally near by their parameters


class Store(Protocol):
    def scan(self, wanted: Callable[[str], bool]) -> Iterator[Cubin]: ...


class Wanted(NamedTuple):
    """A request. What is None was not known, and is not compared."""

    name: str
    params: Mapping[str, Value]
    archs: Sequence[str]  # any of them would do
    template: Template | None = None
    sources: Sources | None = None

    def __str__(self) -> str:
        return describe(self.name, self.params, self.archs[0])


class Explanation(NamedTuple):
    nearest: Cubin | None
    differences: list[str]

    def __str__(self) -> str:
        if self.nearest is None:
            return self.differences[0]
        name = describe(self.nearest.name, self.nearest.params, self.nearest.arch)
        heading = f"the nearest is {name}, key {self.nearest.key[:12]}, in {self.nearest.origin}:"
        return "\n  ".join([heading, *self.differences])


@dataclass
class Explainer:
    """Explains misses in some stores, and reads each kernel's entries once."""

    stores: Sequence[Store]
    toolchain: Callable[[Template], Toolchain | None]  # only the disk cache matches on it
    legacy_scan: Callable[[Sources], LegacyScan]
    _by_name: dict[str, Neighbours] = field(default_factory=dict)
    _names: set[str] = field(default_factory=set)

    def __call__(self, wanted: Wanted) -> Explanation:
        stored = self._stored(wanted.name)
        if not stored:
            hint = did_you_mean(wanted.name, self._names - {wanted.name})
            return Explanation(None, [f"no kernel named {wanted.name} is stored{hint}"])
        close = islice(stored.nearest(wanted.params, wanted.archs), _MAX_COMPARED)
        explanations = (Explanation(cubin, list(self._compare(wanted, cubin))) for cubin in close)
        nearest, differences = min(explanations, key=lambda it: len(it.differences))
        otherwise = "it was built by another release of jitcache, or could not be read"
        return Explanation(nearest, differences or [otherwise])

    def _stored(self, name: str) -> Neighbours:
        def is_wanted(other: str) -> bool:
            self._names.add(other)
            return other == name

        if name not in self._by_name:
            cubins = (cubin for store in self.stores for cubin in store.scan(is_wanted))
            variants = [it._replace(data=b"", log="") for it in cubins if not it.tuning]
            self._by_name[name] = Neighbours(variants)
        return self._by_name[name]

    def _compare(self, wanted: Wanted, cubin: Cubin) -> Iterator[str]:
        template, sources = wanted.template, wanted.sources
        yield from _table("parameter", wanted.params, cubin.params)
        if cubin.arch not in wanted.archs:
            yield _difference("the architecture", wanted.archs[0], cubin.arch)
        if not template:
            return
        # Compare at the cubin's own parameters, so that what follows from those is not repeated.
        same_names = template.parameters == cubin.params.keys()
        variant = template.variant(cubin.arch, cubin.params if same_names else wanted.params)
        if same_names and variant.recipe != cubin.recipe:
            yield from _recipe(variant, cubin)
        if cubin.search is None:
            yield from self._legacy(variant, sources, cubin)
        elif sources:
            yield from _files(sources, cubin)
        if cubin.origin == "disk":
            if not sources:
                yield "the source is not here, and without it only a bundle can serve"
                return
            toolchain = self.toolchain(template)
            here = toolchain.description if toolchain else "not installed"
            if cubin.toolchain != here:
                yield _difference("the compiler", here, cubin.toolchain)

    def _legacy(self, variant: Variant, sources: Sources | None, cubin: Cubin) -> Iterator[str]:
        doubt = doubt_of_recipe(variant)
        if sources and (missing := [*_missing_folders(sources, sources.folders)]):
            yield from missing
        elif sources:
            scan = self.legacy_scan(sources)
            gone = [label for label, it in cubin.files.items() if it not in scan.checksums]
            yield from (f"{_kind(label, cubin)} {label} has changed" for label in gone)
            doubt = scan.doubt(variant, cubin)
            if not gone and variant.recipe == cubin.recipe:
                doubt = doubt or (
                    "its key does not say where each header was found"
                    if cubin.request == scan.request_key(variant)
                    else "other headers are reached now"
                )
        if doubt:
            yield f"an earlier release of jitcache built it, and {doubt}"


def _difference(what: str, wanted: object, stored: object) -> str:
    return f"{what} is {wanted} here, and {stored} there"


def _table(kind: str, wanted: Mapping[str, object], stored: Mapping[str, object]) -> Iterator[str]:
    for name in sorted(wanted.keys() | stored.keys()):
        here, there = (str(table.get(name, "not set")) for table in (wanted, stored))
        if here != there:
            yield _difference(f"{kind} {name}", here, there)


def _recipe(variant: Variant, cubin: Cubin) -> Iterator[str]:
    template = variant.template
    if variant.entry != cubin.entry:
        yield _difference("the entry", variant.entry, cubin.entry)
    yield from _table("define", variant.defines, cubin.defines)
    here, there = template.options, tuple(cubin.options)
    if set(here) != set(there):
        yield from _table("option", dict.fromkeys(here, "set"), dict.fromkeys(there, "set"))
    elif here != there:
        yield _difference("the order of the options", " ".join(here), " ".join(there))
    alike = replace(variant, entry=cubin.entry, defines=cubin.defines)
    if replace(alike, template=replace(template, options=there)).recipe == cubin.recipe:
        return
    if template.is_module != bool(cubin.module):
        kinds = ["a module" if it else "a kernel" for it in (template.is_module, cubin.module)]
        yield _difference("it", *kinds)
    elif template.link or template.structs or cubin.structs or "nvJitLink" in cubin.toolchain:
        link = [*map(os.path.basename, template.link)]
        structs = [it.name for it in template.structs]
        yield (
            f"link, structs or the constants differ: here they are {link}, {structs} and "
            f"{variant.constants}"
        )
    else:
        yield f"the constants differ: here they are {variant.constants or 'not set'}"


def _files(sources: Sources, cubin: Cubin) -> Iterator[str]:
    filename, then = next(iter(cubin.files.items()))
    changes = sources.changes(cubin)
    if filename != sources.filename:
        yield _difference("the source's name", sources.filename, filename)
        changes.pop(filename, None)
    elif then == sources.checksum and digest(cubin.recipe, *sources.outline) != cubin.request:
        template = sources.template
        yield (
            f"the search path differs: here it has {len(template.include_dirs)} include_dirs "
            f"and the include_packages {list(template.include_packages)}"
        )
        return  # a label may mean another folder
    yield from _described(changes, sources, cubin)


def file_changes(sources: Sources, seen: Seen) -> Iterator[str]:
    """Say what is otherwise now than a compile found it."""
    return _described(sources.changes(seen), sources, seen)


def _described(changes: dict[str, str], sources: Sources, cubin: Cubin | Seen) -> Iterator[str]:
    folders = {split_label(label)[0] for label in changes if label[0] != "/"}
    if missing := [*_missing_folders(sources, sorted(folders))]:
        yield from missing
        return
    for label, now in changes.items():
        before = cubin.files.get(label) or (cubin.search or {})[label]
        yield f"{_kind(label, cubin)} {label} {_how_changed(before, now)}"


def _missing_folders(sources: Sources, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        path = sources.path(f"{name}/")
        if path is None and name in FOLDER_NAMES:
            yield f"the package with the include folder {name} is not installed"
        elif path and not os.path.isdir(path):
            yield f"the include folder {path.rstrip('/')} is missing"


def _kind(label: str, cubin: Cubin | Seen) -> str:
    is_source = label == next(iter(cubin.files))
    if label.startswith("<link[") and label.endswith(linker.SUFFIXES):
        return "the linked file"
    return "the source" if is_source else "the folder" if label.endswith("/") else "header"


def _how_changed(before: str, now: str) -> str:
    if now in (NOTHING, FOLDER, UNREADABLE):
        return {NOTHING: "is gone", FOLDER: "is new", UNREADABLE: "cannot be read"}[now]
    if before == NOTHING:
        return "is new"
    if now.startswith(SAME_AS):
        return f"is now the same file as {now[1:]}"
    return f"is no longer the same file as {before[1:]}" if before[0] == SAME_AS else "has changed"

"""Explains a miss: finds the nearest stored variant, and says exactly how it differs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from ..compiler.sources import Sources
from ..cubin import Cubin
from ..errors import did_you_mean
from ..variant import Template, Value, describe, digest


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
    toolchain: str  # this machine's; only the disk cache matches on it
    _by_name: dict[str, list[Cubin]] = field(default_factory=dict)
    _names: set[str] = field(default_factory=set)

    def __call__(self, wanted: Wanted) -> Explanation:
        stored = self._stored(wanted.name)
        if not stored:
            hint = did_you_mean(wanted.name, self._names - {wanted.name})
            return Explanation(None, [f"no kernel named {wanted.name} is stored{hint}"])
        distances = [len(cubin.params.items() ^ wanted.params.items()) for cubin in stored]
        least = min(distances)
        close = (cubin for cubin, far in zip(stored, distances, strict=True) if far == least)
        explanations = (Explanation(cubin, list(self._compare(wanted, cubin))) for cubin in close)
        nearest, differences = min(explanations, key=lambda it: len(it.differences))
        otherwise = "it was built by another release of jitcache, or could not be read"
        return Explanation(nearest, differences or [otherwise])

    def _stored(self, name: str) -> list[Cubin]:
        def is_wanted(other: str) -> bool:
            self._names.add(other)
            return other == name

        if name not in self._by_name:
            cubins = (cubin for store in self.stores for cubin in store.scan(is_wanted))
            self._by_name[name] = [cubin._replace(data=b"", log="") for cubin in cubins]
        return self._by_name[name]

    def _compare(self, wanted: Wanted, cubin: Cubin) -> Iterator[str]:
        yield from _table("parameter", wanted.params, cubin.params)
        if cubin.arch not in wanted.archs:
            yield _difference("the architecture", wanted.archs[0], cubin.arch)
        if wanted.template and wanted.template.parameters == cubin.params.keys():
            yield from _recipe(wanted.template, cubin)
        if wanted.sources:
            yield from _files(wanted.sources, cubin)
        if wanted.template and cubin.origin == "disk":
            if not wanted.sources:
                yield "the source is not here, and without it only a bundle can serve"
            elif cubin.toolchain != self.toolchain:
                yield _difference("the compiler", self.toolchain, cubin.toolchain)


def _difference(what: str, wanted: object, stored: object) -> str:
    return f"{what} is {wanted} here, and {stored} there"


def _table(kind: str, wanted: Mapping[str, object], stored: Mapping[str, object]) -> Iterator[str]:
    for name in sorted(wanted.keys() | stored.keys()):
        here, there = (str(table.get(name, "not set")) for table in (wanted, stored))
        if here != there:
            yield _difference(f"{kind} {name}", here, there)


def _recipe(template: Template, cubin: Cubin) -> Iterator[str]:
    """Compare at the cubin's own parameters, so that what follows from those is not repeated."""
    variant = template.variant(cubin.arch, cubin.params)
    if variant.entry != cubin.entry:
        yield _difference("the entry", variant.entry, cubin.entry)
    yield from _table("define", variant.defines, cubin.defines)
    here, there = template.options, tuple(cubin.options)
    if set(here) != set(there):
        yield from _table("option", dict.fromkeys(here, "set"), dict.fromkeys(there, "set"))
    elif here != there:
        yield _difference("the order of the options", " ".join(here), " ".join(there))
    alike = replace(variant, entry=cubin.entry, defines=cubin.defines)
    if replace(alike, template=replace(template, options=there)).recipe != cubin.recipe:
        yield f"the constants differ: here they are {variant.constants or 'not set'}"


def _files(sources: Sources, cubin: Cubin) -> Iterator[str]:
    here = {label: sources.digest_of(label) for label in cubin.computed_includes}
    there = dict(cubin.computed_includes)
    if digest(cubin.recipe, sources.digest) != cubin.request:
        here |= _without_moved(sources.files, cubin.files)
        there |= _without_moved(cubin.files, sources.files)
        if here == there:
            yield "the same files are included in another order"
    for label in sorted(here.keys() | there.keys()):
        now, then = here.get(label, ""), there.get(label, "")
        if now != then:
            state = "has changed" if now and then else "is new" if now else "is not reached here"
            yield f"{'the source' if label == sources.filename else 'header'} {label} {state}"


def _without_moved(files: Mapping[str, str], others: Mapping[str, str]) -> dict[str, str]:
    contents = set(others.values())
    return {label: it for label, it in files.items() if label in others or it not in contents}

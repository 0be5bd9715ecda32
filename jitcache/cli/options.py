"""The options that commands share, and what they select."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated, Self

import typer

from ..arch import parse_arch
from ..cache.registry import Registry
from ..cache.tiers import Tiers
from ..cubin import Cubin
from ..errors import UsageError
from ..variant import Value, canonical_params

Bundles = Annotated[
    list[Path] | None,
    typer.Option("--bundle", help="Read this bundle, not JITCACHE_BUNDLE and the cache."),
]
Archs = Annotated[
    list[str] | None, typer.Option("--arch", help="Only this architecture; may be repeated.")
]
Name = Annotated[str | None, typer.Option("--name", help="Only kernels of this name or pattern.")]
Params = Annotated[
    list[str] | None,
    typer.Option("--param", metavar="NAME=VALUE", help="Only this value; may be repeated."),
]
SourceRoot = Annotated[
    Path | None,
    typer.Option(
        exists=True, file_okay=False, help="The folder that stands for a record's working folder."
    ),
]


def open_tiers(bundles: Sequence[Path] | None) -> Tiers:
    """Return the named bundles, or else the environment's, with the cache."""
    return Registry(bundles=bundles, record="")._tiers


def parse_params(pairs: Iterable[str] | None) -> dict[str, Value]:
    params = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise UsageError(f"{pair!r} is not a parameter; write it like BLOCK=256")
        params[name.strip()] = value
    return canonical_params(params)


@dataclass(frozen=True)
class Filter:
    name: str
    archs: frozenset[str]
    params: dict[str, Value]

    @classmethod
    def parse(cls, name: str | None, archs: list[str] | None, params: list[str] | None) -> Self:
        pattern = "*" if name is None else name
        return cls(pattern, frozenset(map(parse_arch, archs or ())), parse_params(params))

    def has_name(self, name: str) -> bool:
        return fnmatchcase(name, self.name)

    def has(self, name: str, values: Mapping[str, Value]) -> bool:
        return self.has_name(name) and self.params.items() <= values.items()

    def __call__(self, cubin: Cubin) -> bool:
        arch_fits = not self.archs or cubin.arch in self.archs
        values = cubin.params | cubin.tuning["problem"]["key"] if cubin.tuning else cubin.params
        return arch_fits and self.has(cubin.name, values)


def select(bundles: list[Path] | None, wanted: Filter) -> list[Cubin]:
    """Return what passes the filter: in the named bundles, or else in all that is configured."""
    tiers, has_name = open_tiers(bundles), cache(wanted.has_name)
    cubins = [cubin for bundle in tiers.bundles for cubin in bundle.scan(has_name)]
    if not bundles:
        cubins += tiers.disk.scan(has_name)
    return sorted(filter(wanted, cubins), key=_listing_order)


def _listing_order(cubin: Cubin) -> tuple[object, ...]:
    values = [(name, isinstance(value, str), value) for name, value in cubin.params.items()]
    return cubin.name, values, cubin.arch, cubin.key

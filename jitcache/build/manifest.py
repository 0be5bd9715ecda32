"""Reads a manifest and expands its matrices into variants."""

import itertools
import math
import os
import tomllib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ..arch import parse_arch
from ..errors import UsageError, did_you_mean
from ..kernel import Kernel, KernelOptions, Module
from ..ops.catalog import OPERATORS
from ..ops.host.checks import require_known
from ..variant import Variant, canonical_params
from .reading import Location, invalid

MAX_VARIANTS = 100_000

T = TypeVar("T")
Several = Annotated[list[T], BeforeValidator(lambda x: x if isinstance(x, list) else [x])]
Params = dict[str, Any]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Matrix(_Table):
    matrix: dict[str, Annotated[Several[Any], Field(min_length=1)]] = {}
    exclude: Several[dict[str, Several[Any]]] = []
    rows: Several[Params] = []

    @abstractmethod
    def expand(self, folder: Path, arch: str) -> Iterator[tuple[Kernel | Module, Params]]:
        """Yield a kernel and its parameters for each variant; paths start from `folder`."""

    @property
    def has_matrix(self) -> bool:
        """An empty matrix has one combination, unless there are `rows` in its place."""
        return bool(self.matrix or not self.rows)

    def all_rows(self) -> Iterator[Params]:
        """Yield each combination that no `exclude` matches in all of its keys, and then `rows`."""
        rules = [self._rule(rule) for rule in self.exclude if rule]
        if self.has_matrix:
            for values in itertools.product(*self.matrix.values()):
                row = canonical_params(dict(zip(self.matrix, values, strict=True)))
                if not any(all(row[name] in rule[name] for name in rule) for rule in rules):
                    yield row
        yield from map(canonical_params, self.rows)

    def _rule(self, rule: dict[str, list[Any]]) -> dict[str, list[Any]]:
        for name in sorted(rule.keys() - self.matrix.keys()):
            hint = did_you_mean(name, self.matrix)
            raise UsageError(f"exclude names {name}, which is not in the matrix{hint}")
        return {name: [canonical_params({name: it})[name] for it in rule[name]] for name in rule}


class _SourceTable(_Matrix):
    source: str
    name: str | None = None
    defines: Params = {}
    constants: dict[str, str] = {}
    structs: dict[str, Params] = {}
    include_dirs: Several[str] = []
    include_packages: Several[str] = []
    options: Several[str] = []

    def keywords(self, folder: Path) -> KernelOptions:
        return KernelOptions(
            name=self.name,
            defines=self.defines,
            constants=self.constants,
            structs=self.structs,
            include_dirs=[_path(folder, path) for path in self.include_dirs],
            include_packages=self.include_packages,
            options=self.options,
        )


class _KernelTable(_SourceTable):
    entry: str

    def expand(self, folder: Path, arch: str) -> Iterator[tuple[Kernel | Module, Params]]:
        kernel = Kernel(_path(folder, self.source), self.entry, **self.keywords(folder))
        return ((kernel, row) for row in self.all_rows())


class _ModuleTable(_SourceTable):
    entries: Several[str]
    link: Several[str] = []

    def expand(self, folder: Path, arch: str) -> Iterator[tuple[Kernel | Module, Params]]:
        source, link = _path(folder, self.source), [_path(folder, it) for it in self.link]
        module = Module(source, self.entries, link=link, **self.keywords(folder))
        return ((module, row) for row in self.all_rows())


class _OpTable(_Matrix):
    name: str

    def expand(self, folder: Path, arch: str) -> Iterator[tuple[Kernel | Module, Params]]:
        require_known([self.name], OPERATORS, "operator")
        operator = OPERATORS[self.name]
        for given in [self.matrix, *self.rows] if self.has_matrix else self.rows:
            require_known(given, operator.fields, f"{self.name} field")
            for name in operator.required:
                if name not in given:
                    raise UsageError(f"{self.name} needs the field {name}")
        for row in self.all_rows():
            yield from operator.builds(row, arch)


class _Manifest(_Table):
    archs: Several[Annotated[str, BeforeValidator(parse_arch)]] = []
    kernel: Several[_KernelTable] = []
    module: Several[_ModuleTable] = []
    op: Several[_OpTable] = []


_TABLES: dict[str, type[_Table]] = {
    "kernel": _KernelTable,
    "module": _ModuleTable,
    "op": _OpTable,
}


def load_variants(path: Path, text: str, archs: Sequence[str] = ()) -> list[Variant]:
    """Return the manifest's variants. `archs`, if given, replace the manifest's own."""
    manifest = _parse(path, text)
    archs = [parse_arch(arch) for arch in archs] or manifest.archs
    if not archs:
        raise UsageError(f'{path} names no architecture: add archs = ["sm_90a"] or pass --arch')
    if not (every := [*manifest.kernel, *manifest.module, *manifest.op]):
        raise UsageError(f"{path} has no [[kernel]] and no [[op]], nor a [[module]]")
    sizes = (math.prod(map(len, it.matrix.values())) + len(it.rows) for it in every)
    if (count := sum(sizes) * len(archs)) > MAX_VARIANTS:
        raise UsageError(
            f"{path}: its matrices and archs give {count:,} variants, past the limit of "
            f"{MAX_VARIANTS:,}; list fewer values, or record those that a run uses"
        )

    variants = []
    for kind in _TABLES:
        for position, table in enumerate(getattr(manifest, kind)):
            try:
                for arch in archs:
                    for kernel, params in table.expand(path.parent, arch):
                        variants.append(kernel._template.variant(arch, params))
            except UsageError as error:
                raise UsageError(f"{path}: {kind}[{position}]: {error}") from None
    return variants


def _path(folder: Path, text: str) -> Path:
    if "\0" in text:
        raise UsageError(f"{text!r} is not a path")
    return folder / os.path.expanduser(text.replace("\\", "/"))


def _parse(path: Path, text: str) -> _Manifest:
    try:
        return _Manifest.model_validate(tomllib.loads(text))
    except ValidationError as error:
        raise invalid(path, error, _keys_at) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def _keys_at(location: Location) -> list[str]:
    keys = (_TABLES[str(location[0])] if location else _Manifest).model_fields
    return sorted(keys, key=lambda key: key == "rows")  # the least used one last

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
from ..kernel import Kernel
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

    @abstractmethod
    def expand(self, folder: Path, arch: str) -> Iterator[tuple[Kernel, Params]]:
        """Yield a kernel and its parameters for each variant; paths start from `folder`."""

    def rows(self) -> Iterator[Params]:
        """Yield each combination that no `exclude` matches in all of its keys."""
        rules = [self._rule(rule) for rule in self.exclude if rule]
        for values in itertools.product(*self.matrix.values()):
            row = canonical_params(dict(zip(self.matrix, values, strict=True)))
            if not any(all(row[name] in rule[name] for name in rule) for rule in rules):
                yield row

    def _rule(self, rule: dict[str, list[Any]]) -> dict[str, list[Any]]:
        for name in sorted(rule.keys() - self.matrix.keys()):
            hint = did_you_mean(name, self.matrix)
            raise UsageError(f"exclude names {name}, which is not in the matrix{hint}")
        return {name: [canonical_params({name: it})[name] for it in rule[name]] for name in rule}


class _KernelTable(_Matrix):
    source: str
    entry: str
    name: str | None = None
    defines: Params = {}
    constants: dict[str, str] = {}
    include_dirs: Several[str] = []
    include_packages: Several[str] = []
    options: Several[str] = []

    def expand(self, folder: Path, arch: str) -> Iterator[tuple[Kernel, Params]]:
        kernel = Kernel(
            _path(folder, self.source),
            self.entry,
            name=self.name,
            defines=self.defines,
            constants=self.constants,
            include_dirs=[_path(folder, path) for path in self.include_dirs],
            include_packages=self.include_packages,
            options=self.options,
        )
        return ((kernel, row) for row in self.rows())


class _OpTable(_Matrix):
    name: str

    def expand(self, folder: Path, arch: str) -> Iterator[tuple[Kernel, Params]]:
        require_known([self.name], OPERATORS, "operator")
        operator = OPERATORS[self.name]
        require_known(self.matrix, operator.fields, f"{self.name} field")
        for name in operator.required:
            if name not in self.matrix:
                raise UsageError(f"{self.name} needs the field {name}")
        for row in self.rows():
            yield from operator.builds(row, arch)


class _Manifest(_Table):
    archs: Several[Annotated[str, BeforeValidator(parse_arch)]] = []
    kernel: Several[_KernelTable] = []
    op: Several[_OpTable] = []


def load_variants(path: Path, text: str, archs: Sequence[str] = ()) -> list[Variant]:
    """Return the manifest's variants. `archs`, if given, replace the manifest's own."""
    manifest = _parse(path, text)
    archs = [parse_arch(arch) for arch in archs] or manifest.archs
    if not archs:
        raise UsageError(f'{path} names no architecture: add archs = ["sm_90a"] or pass --arch')
    if not manifest.kernel and not manifest.op:
        raise UsageError(f"{path} has no [[kernel]] and no [[op]]")
    sizes = (math.prod(map(len, it.matrix.values())) for it in (*manifest.kernel, *manifest.op))
    if (count := sum(sizes) * len(archs)) > MAX_VARIANTS:
        raise UsageError(
            f"{path}: its matrices and archs give {count:,} variants, past the limit of "
            f"{MAX_VARIANTS:,}; list fewer values, or record those that a run uses"
        )

    variants = []
    for kind, tables in (("kernel", manifest.kernel), ("op", manifest.op)):
        for position, table in enumerate(tables):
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
    if not location:
        return list(_Manifest.model_fields)
    return list((_KernelTable if location[0] == "kernel" else _OpTable).model_fields)

"""Reads a manifest and expands its matrices into variants."""

import itertools
import tomllib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ..arch import parse_arch
from ..errors import UsageError
from ..kernel import Kernel
from ..ops import OPERATORS
from ..variant import Variant, canonical_params

T = TypeVar("T")
Several = Annotated[list[T], BeforeValidator(lambda x: x if isinstance(x, list) else [x])]
Params = dict[str, Any]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Matrix(_Table):
    matrix: dict[str, Annotated[Several[Any], Field(min_length=1)]] = {}
    exclude: Several[Params] = []

    @abstractmethod
    def expand(self, folder: Path) -> Iterator[tuple[Kernel, Params]]:
        """Yield a kernel and its parameters for each variant; paths start from `folder`."""

    def rows(self) -> Iterator[Params]:
        """Yield each combination that no `exclude` matches in all of its keys."""
        excluded = [canonical_params(rule) for rule in self.exclude]
        for rule in excluded:
            if unknown := rule.keys() - self.matrix.keys():
                raise UsageError(f"exclude names {min(unknown)}, which is not in the matrix")
        for values in itertools.product(*self.matrix.values()):
            row = canonical_params(dict(zip(self.matrix, values, strict=True)))
            if not any(rule and rule.items() <= row.items() for rule in excluded):
                yield row


class _KernelTable(_Matrix):
    source: str
    entry: str
    name: str | None = None
    defines: Params = {}
    constants: dict[str, str] = {}
    include_dirs: Several[str] = []
    options: Several[str] = []

    def expand(self, folder: Path) -> Iterator[tuple[Kernel, Params]]:
        kernel = Kernel(
            folder / self.source,
            self.entry,
            name=self.name,
            defines=self.defines,
            constants=self.constants,
            include_dirs=[folder / path for path in self.include_dirs],
            options=self.options,
        )
        return ((kernel, row) for row in self.rows())


class _OpTable(_Matrix):
    name: str

    def expand(self, folder: Path) -> Iterator[tuple[Kernel, Params]]:
        if self.name not in OPERATORS:
            raise UsageError(f"there is no operator {self.name!r}; choose from {list(OPERATORS)}")
        for row in self.rows():
            yield from OPERATORS[self.name](row)


class _Manifest(_Table):
    archs: Several[Annotated[str, AfterValidator(parse_arch)]] = []
    kernel: Several[_KernelTable] = []
    op: Several[_OpTable] = []


def load_variants(path: Path, archs: Sequence[str] = ()) -> list[Variant]:
    """Return the manifest's distinct variants. `archs`, if given, replace the manifest's own."""
    manifest = _parse(path)
    archs = [parse_arch(arch) for arch in archs] or manifest.archs
    if not archs:
        raise UsageError(f'{path} names no architecture: add archs = ["sm_90a"] or pass --arch')
    if not manifest.kernel and not manifest.op:
        raise UsageError(f"{path} has no [[kernel]] and no [[op]]")

    variants = {}
    for kind, tables in (("kernel", manifest.kernel), ("op", manifest.op)):
        for position, table in enumerate(tables):
            try:
                for (kernel, params), arch in itertools.product(table.expand(path.parent), archs):
                    template = kernel._template
                    variant = template.variant(arch, params)
                    identity = (template.name, template.path, template.include_dirs, variant.recipe)
                    variants[identity] = variant
            except UsageError as error:
                raise UsageError(f"{path}: {kind}[{position}]: {error}") from None
    return list(variants.values())


def _parse(path: Path) -> _Manifest:
    try:
        return _Manifest.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UsageError(f"cannot read the manifest {path}: {error.strerror}") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        faults = (f"{path}: {_place(fault['loc'])}: {fault['msg']}" for fault in error.errors())
        raise UsageError("\n".join(faults)) from None


def _place(location: Sequence[int | str]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)[1:]

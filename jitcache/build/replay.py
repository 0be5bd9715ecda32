"""Turns a record back into variants, on a machine that may keep the sources elsewhere."""

import json
import os
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..arch import parse_arch
from ..cache import recording
from ..cache.explain import Wanted
from ..compiler.sources import Seen
from ..cubin import Tuning
from ..errors import Error, UsageError
from ..kernel import Kernel, KernelOptions, Module
from ..ops.catalog import KERNELS_SRC, SHIPPED
from ..tuning.candidates import checked_candidate
from ..tuning.ranking import DEFAULT
from ..variant import Template, Value, Variant, canonical_params
from .reading import invalid
from .winners import Winner

Move = tuple[str, str]
"""A folder on the recording machine, and where it is here."""


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Problem(_Fields):
    space: str
    params: dict[str, Value]
    key: dict[str, Value]
    gpu: str


class _Trial(_Fields):
    candidate: dict[str, Any]
    microseconds: float | None
    runs: int
    dropped: str | None


class _Tuning(_Fields):
    """`Tuning` itself is a TypedDict of `typing`, which pydantic cannot check on Python 3.11."""

    problem: _Problem
    winner: int
    trials: list[_Trial]


class _Winner(_Fields):
    tuning: _Tuning
    request: str
    files: Annotated[dict[str, str], Field(min_length=1)]
    search: dict[str, str]


class _Line(_Fields):
    jitcache: int
    name: str
    params: dict[str, Any]
    arch: str
    entry: str | list[str] | None = None  # a list for a module, and None for a lookup by name
    source: str | None = None
    text: str | None = None
    defines: dict[str, str] = {}
    constants: dict[str, str] = {}
    structs: dict[str, dict[str, Any]] = {}
    link: list[str] = []
    include_dirs: list[str] = []
    include_packages: list[str] = []
    options: list[str] = []
    winner: _Winner | None = None
    folder: str = "/"
    cwd: str = "/"
    package: str = "/"


@dataclass
class Replay:
    variants: list[Variant] = field(default_factory=list)
    lookups: list[Wanted] = field(default_factory=list)
    winners: list[Winner] = field(default_factory=list)
    faults: list[Error] = field(default_factory=list)  # one for each line that cannot be used


def is_record(text: str) -> bool:
    return text.lstrip().startswith("{") and '"jitcache"' in text  # TOML never starts so


def replay(path: Path, text: str, archs: Sequence[str], source_root: Path | None) -> Replay:
    """Return what the record lists. `archs`, if given, replace those that were recorded."""
    result = Replay()
    templates: dict[str, Template] = {}
    for number, raw in enumerate(text.split("\n"), start=1):
        if not raw.strip():
            continue
        try:
            line = _parse(raw)
            targets = archs or [parse_arch(line.arch)]
            if line.entry is None:
                result.lookups.append(Wanted(line.name, canonical_params(line.params), targets))
                continue
            kernel = repr(line.model_dump(exclude={"params", "arch", "winner"}))
            if kernel not in templates:
                moves = [*_moves(line, path, source_root)]
                templates[kernel] = _operators_own(line) or _template(line, line.entry, moves)
            if not line.winner:
                result.variants += [
                    templates[kernel].variant(arch, line.params) for arch in targets
                ]
                continue
            winner = _winner(line.winner, templates[kernel], parse_arch(line.arch))
            result.variants += map(winner.variant(DEFAULT).for_arch, targets)
            result.winners.append(winner)
        except UsageError as error:
            result.faults.append(UsageError(f"{path}, line {number}: {error}"))
    return result


def _parse(raw: str) -> _Line:
    try:
        fields = json.loads(raw)
        version = fields["jitcache"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise UsageError("it is cut short or is no record of a variant: delete the line") from None
    if version != recording.VERSION:
        raise UsageError(f"it has format {version!r}, and this jitcache reads {recording.VERSION}")
    try:
        return _Line.model_validate(fields)
    except ValidationError as error:
        raise invalid("it is not valid", error, lambda _: _Line.model_fields) from None


def _winner(line: _Winner, template: Template, arch: str) -> Winner:
    """Raises UsageError unless every candidate is a variant of the template."""
    tuning = cast(Tuning, line.tuning.model_dump())
    if tuning["winner"] not in range(len(tuning["trials"])):
        raise UsageError("its winner is malformed: delete the line")
    winner = Winner(template, arch, tuning, line.request, Seen(line.files, line.search))
    for number, trial in enumerate(tuning["trials"]):
        trial["candidate"] = checked_candidate(trial["candidate"], template)
        winner.variant(number)
    return winner


def _kernels_src(line: _Line) -> str | None:
    """Return the recording jitcache's own folder of kernels, if the source was in it."""
    wheel_and_checkout = (line.package, os.path.dirname(line.package))
    folders = (os.path.join(it, "kernels_src", "") for it in wheel_and_checkout)
    return next((it for it in folders if (line.source or "").startswith(it)), None)


def _operators_own(line: _Line) -> Template | None:
    """An operator's kernel goes by its name, since its path and entry change between releases."""
    is_plain = not (line.defines or line.options or line.include_dirs or line.link)
    kernel = SHIPPED.get(line.name) if is_plain and _kernels_src(line) else None
    return kernel.template if kernel else None


def _moves(line: _Line, record: Path, source_root: Path | None) -> Iterator[Move]:
    """Yield the ways in which the source may have moved, the likeliest first."""
    if operators := _kernels_src(line):
        yield operators, str(KERNELS_SRC)
    if source_root:
        yield line.cwd, str(source_root)
    if "/site-packages/" in (line.source or ""):
        yield _installed(line.source or "")
    if not line.source:  # include folders are weak clues: the record's own always exists
        yield "/", "/"
    yield line.folder, os.path.dirname(os.path.realpath(record))
    yield "/", "/"
    yield line.cwd, os.getcwd()


def _installed(path: str) -> Move:
    """A package's files are in this environment's packages; any other stays where it was."""
    environment, packages, _ = path.partition("/site-packages/")
    return (environment + packages, sysconfig.get_path("purelib")) if packages else ("/", "/")


def _moved(path: str, move: Move) -> str:
    return os.path.abspath(os.path.join(move[1], os.path.relpath(path or ".", move[0] or "/")))


def _template(line: _Line, entry: str | list[str], moves: Sequence[Move]) -> Template:
    """Take the first move that finds the source, and take the include folders along with it."""
    clues = [line.source] if line.source else [*line.include_dirs, *line.link]
    finding = (move for move in moves if all(os.path.exists(_moved(it, move)) for it in clues))
    move = next(finding, ("/", "/"))

    def locate(path: str) -> str:
        places = (_moved(path, move), _moved(path, _installed(path)))
        return next(filter(os.path.exists, places), path)

    keywords = KernelOptions(
        name=line.name,
        defines=line.defines,
        constants=line.constants,
        structs=line.structs,
        include_dirs=map(locate, line.include_dirs),
        include_packages=line.include_packages,
        options=line.options,
    )
    source, text = line.source and locate(line.source), line.text or ""
    if source and not os.path.exists(source):
        raise UsageError(
            f"there is no file {source}: pass --source-root with the folder that stands for "
            f"{line.cwd}, where the record was made"
        )
    if isinstance(entry, str):
        make_kernel = Kernel if source else Kernel.from_source
        return make_kernel(source or text, entry, **keywords)._template
    make_module = Module if source else Module.from_source
    return make_module(source or text, entry, link=map(locate, line.link), **keywords)._template

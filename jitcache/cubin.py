"""A compiled variant, and the checksummed bytes that every store keeps it as."""

import hashlib
import json
import re
import struct
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, Literal, NamedTuple, TypedDict

from .variant import Value, describe, digest

Origin = Literal["memory", "bundle", "disk", "remote", "compiled"]

_PREFIX = struct.Struct("<32sI")  # SHA-256 of all that follows it; length of the description
_NAME_FIELD = re.compile(rb'\{"name":("[\w.\-\\]+")')

NAME_BYTES = 1300
"""How much of a serialised cubin `peek_name` needs."""


def peek_name(head: bytes) -> str | None:
    """Return the kernel's name from the start of a serialised cubin, with no check of the rest."""
    match = _NAME_FIELD.match(head, _PREFIX.size)
    try:
        return str(_decode(match[1].decode())[0]) if match else None
    except ValueError:
        return None


def name_key(name: str, params: Mapping[str, Value], arch: str) -> str:
    """The key under which a variant is found without its source."""
    return digest("name", name, sorted(params.items()), arch)


class Argument(NamedTuple):
    """One parameter of a kernel's C++ signature."""

    type: str  # as the compiler spells it
    base: str  # the same without cv-qualifiers, and with an enum as its integer type
    offset: int
    size: int


class StructInfo(TypedDict):
    """A struct that can be given by field name."""

    fields: Mapping[str, Any]  # as `Kernel` was given them
    pointers: dict[str, list[str]]  # of each that is a pointer, an `Argument`'s type and base


class Variable(TypedDict):
    """A module's `__constant__` or `__device__` variable."""

    symbol: str
    size: int
    element: str | None  # its type, or its elements' if it is an array; None if no source told
    base: str | None  # as in `Argument`
    length: int | None  # the elements of an array, over all of its dimensions
    const: bool


class ModuleInfo(TypedDict):
    entries: dict[str, dict[str, Any]]
    """For each entry as it was written, with placeholders, the fields of a Cubin of its own."""
    variables: dict[str, Variable]


class Trial(TypedDict):
    """How one candidate fared."""

    candidate: dict[str, Any]
    microseconds: float | None  # the median
    runs: int
    dropped: str | None  # the reason


class Problem(TypedDict):
    """What one round of autotuning answers."""

    space: str  # the digest of the kernel's description and of its candidates
    params: dict[str, Value]  # those that are not tuned
    key: dict[str, Value]
    gpu: str


class Tuning(TypedDict):
    problem: Problem
    winner: int  # an index of `trials`, where 0 is the default
    trials: list[Trial]


def problem_key(problem: Problem, *more: object) -> str:
    tables = (sorted(problem["params"].items()), sorted(problem["key"].items()))
    return digest("winner", problem["space"], *tables, problem["gpu"], *more)


class Cubin(NamedTuple):
    """GPU machine code for one variant, with what is known about it."""

    name: str
    params: dict[str, Value]
    arch: str
    key: str  # covers the request, the toolchain, `files` and `search`
    request: str  # covers the recipe, the source and the shape of the search path
    recipe: str
    toolchain: str
    entry: str
    symbol: str
    defines: dict[str, str]
    options: list[str]
    files: dict[str, str]  # checksums of the source and of each header that was read, by label
    computed_includes: dict[str, str]  # empty, but in a legacy entry
    signature: list[Argument]
    constants: dict[str, Any]  # ints and floats
    registers: int
    stack_bytes: int
    spill_bytes: int
    shared_bytes: int  # static shared memory
    log: str
    data: bytes
    origin: Origin
    search: dict[str, str] | None = None
    """The other places that the compiler tried, by label. Each held nothing, or `=` and the label
    in `files` of the same file. None in a legacy entry, which an earlier release wrote."""
    structs: dict[str, StructInfo] | None = None  # by their names, as the compiler spells them
    module: ModuleInfo | None = None  # where it is set, `symbol` and `signature` are empty
    tuning: Tuning | None = None  # where it is set, this cubin is stored as a problem's winner

    def __repr__(self) -> str:
        return f"<Cubin {describe(self.name, self.params, self.arch)}, {self.origin}>"

    @property
    def compiler_version(self) -> tuple[int, ...]:
        """NVRTC's major and minor version."""
        return tuple(map(int, re.findall(r"\d+", self.toolchain)[:2]))

    @property
    def name_key(self) -> str:
        """The key under which it is found without its source."""
        if self.tuning:
            return problem_key(self.tuning["problem"], self.name)
        return name_key(self.name, self.params, self.arch)

    @property
    def kernels(self) -> dict[str, "Cubin"]:
        """A module's entries as they were written, each as a cubin with the same code."""
        if not self.module:
            return {self.entry: self}
        kernels = {}
        for written, fields in self.module["entries"].items():
            kernel = self._replace(module=None, **fields)
            kernels[written] = kernel._replace(signature=[*map(Argument._make, kernel.signature)])
        return kernels

    def served_from(self, origin: Origin) -> "Cubin":
        """The same as `_replace(origin=origin)`, which is too slow for a hit."""
        fields = [*self]
        fields[_ORIGIN] = origin
        return tuple.__new__(Cubin, fields)

    def to_bytes(self) -> bytes:
        """Serialise. Equal cubins give equal bytes, wherever they came from."""
        fields = {name: value for name, value in self._asdict().items() if value is not None}
        del fields["data"], fields["origin"]
        description = json.dumps(fields, separators=(",", ":")).encode()
        body = struct.pack("<I", len(description)) + description + self.data
        return hashlib.sha256(body).digest() + body

    @classmethod
    def from_bytes(cls, record: bytes | memoryview, origin: Origin) -> "Cubin":
        """Read what `to_bytes` wrote, and raise ValueError for anything else."""
        try:
            checksum, length = _PREFIX.unpack_from(record)
            if hashlib.sha256(memoryview(record)[32:]).digest() != checksum:
                raise ValueError("an entry fails its checksum")
            end = _PREFIX.size + length
            fields = _decode(str(record[_PREFIX.size : end], "utf-8"))[0]
            fields["signature"] = [*map(Argument._make, fields["signature"])]
            optional = map(fields.get, _OPTIONAL)
            return tuple.__new__(cls, (*_in_order(fields), bytes(record[end:]), origin, *optional))
        except (struct.error, TypeError, KeyError) as error:
            raise ValueError(f"an entry is malformed ({error})") from None


_decode = json.JSONDecoder().raw_decode
_in_order = itemgetter(*Cubin._fields[: Cubin._fields.index("data")])
_ORIGIN = Cubin._fields.index("origin")
_OPTIONAL = tuple(Cubin._field_defaults)

"""A compiled variant, and the checksummed bytes that every store keeps it as."""

import hashlib
import json
import re
import struct
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, Literal, NamedTuple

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

    def __repr__(self) -> str:
        return f"<Cubin {describe(self.name, self.params, self.arch)}, {self.origin}>"

    @property
    def compiler_version(self) -> tuple[int, ...]:
        """NVRTC's major and minor version."""
        return tuple(map(int, re.findall(r"\d+", self.toolchain)[:2]))

    def to_bytes(self) -> bytes:
        """Serialise. Equal cubins give equal bytes, wherever they came from."""
        fields = self._asdict()
        del fields["data"], fields["origin"]
        if self.search is None:
            del fields["search"]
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
            return cls._make(
                (*_in_order(fields), bytes(record[end:]), origin, fields.get("search"))
            )
        except (struct.error, TypeError, KeyError) as error:
            raise ValueError(f"an entry is malformed ({error})") from None


_decode = json.JSONDecoder().raw_decode
_in_order = itemgetter(*Cubin._fields[:-3])

"""Layout: a C++ struct's fields by name, so that no launch packs its parameters by position."""

import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Union

from ..dtypes import find_dtype
from ..errors import UsageError, did_you_mean
from ..variant import digest

_FORMATS = {"pointer": "Q", "bool": "?", "float32": "f", "float64": "d"}
_FORMATS |= {"int8": "b", "int16": "h", "int32": "i", "int64": "q"}
_FORMATS |= {"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"}

# They follow a kernel's source, where a define such as T or N is in force.
_TRAITS = """
template <class Type_> char takes_pointer(Type_*);
long long takes_pointer(...);
template <class Type_> constexpr bool is_pointer = sizeof(takes_pointer(Type_())) == 1;
template <class Type_> constexpr bool is_bool = Type_(2) == Type_(1);
template <class Type_> constexpr bool is_float = !is_bool<Type_> && Type_(0.5) > Type_(0);
template <class Type_> constexpr bool is_signed = Type_(-1) < Type_(1);
template <class Type_> struct Element;
template <class Type_, int Count_> struct Element<Type_[Count_]> { using type = Type_; };
"""


class Opaque(NamedTuple):
    """A field that is given as bytes, such as a tensor map."""

    size: int
    alignment: int


class Repeated(NamedTuple):
    """An array. It is given as a sequence or as bytes, and either may stop short."""

    element: "FieldType"
    length: int


FieldType = Union[str, "Layout", Opaque, Repeated]


class Leaf(NamedTuple):
    """One number, or one run of bytes, of a filled-in struct."""

    offset: int
    format: str  # as the `struct` module has it
    value: Any


class Layout:
    """The fields of a C++ struct, in order, at the offsets that C++ gives them.

    Args:
        name: The struct's C++ name. One that is only a field of others needs none.
        base: The layout of the struct that it derives from.
        fields: The type of each: "pointer", a number's dtype such as "int32", or a `Layout`,
            `Opaque` or `Repeated`.
    """

    def __init__(self, name: str = "", base: "Layout | None" = None, /, **fields: FieldType):
        self.name = name
        self.fields: dict[str, FieldType] = {**base.fields, **fields} if base else fields
        self.offsets: dict[str, int] = dict(base.offsets) if base else {}
        self.alignment: int = base.alignment if base else 1
        self._members = len(fields) + bool(base)
        end = base.size if base else 0
        for field, kind in fields.items():
            size, alignment = _size_and_alignment(kind)
            self.offsets[field] = end + -end % alignment
            self.alignment = max(self.alignment, alignment)
            end = self.offsets[field] + size
        self.size: int = end + -end % self.alignment

    @classmethod
    def parse(cls, name: str, fields: Mapping[str, Any]) -> "Layout":
        """Read fields as `Kernel`'s `structs` has them: `{"x": "pointer", "taps": "int32[4]"}`."""
        if not isinstance(fields, Mapping) or not fields:
            raise UsageError(f"the struct {name} needs its fields' types by name, not {fields!r}")
        for field in fields:
            if not re.fullmatch(r"[A-Za-z_]\w*", str(field)):
                raise UsageError(f"{name}: {field!r} is not the name of a field")
        return cls(name, **{it: _parse_kind(f"{name}.{it}", fields[it]) for it in fields})

    def places(self) -> Iterator[tuple[str, int, FieldType]]:
        """Yield the path, offset and type of each number and pointer."""
        for field, kind in self.fields.items():
            yield from _places(field, self.offsets[field], kind)

    def pack(self, values: Mapping[str, Any]) -> bytes:
        """Return the struct's bytes. Every field needs a value, and None stands for zeros."""
        data = bytearray(self.size)
        for leaf in self.leaves(values):
            try:
                struct.pack_into("<" + leaf.format, data, leaf.offset, leaf.value)
            except (struct.error, OverflowError) as error:
                raise UsageError(f"{self.name}: cannot pack {leaf.value!r}: {error}") from None
        return bytes(data)

    def name_in_order(self, values: Sequence[Any]) -> dict[str, Any]:
        """Name the values for a struct whose order is its meaning, such as a tensor's strides."""
        return dict(zip(self.fields, values, strict=True))

    def leaves(self, values: Mapping[str, Any], start: int = 0) -> Iterator[Leaf]:
        """Yield where each value goes, with nested structs and arrays taken apart."""
        owner = self.name or "the struct"
        for field in values.keys() - self.fields.keys():
            raise UsageError(f"{owner} has no field {field}{did_you_mean(field, self.fields)}")
        for field, kind in self.fields.items():
            if field not in values:
                raise UsageError(f"{owner} needs a value for its field {field}")
            yield from _leaves(field, kind, values[field], start + self.offsets[field])

    def assertions(self) -> str:
        """Return C++ that compiles only if the struct has just these fields, types and offsets."""
        checks = "\n".join(_assertions(self, self.name, self.name))
        return f"namespace jitcache_layout_{digest(self.name)[:16]} {{{_TRAITS}{checks}\n}}\n"


def _parse_kind(label: str, kind: Any) -> FieldType:
    if not isinstance(kind, str):
        return Layout.parse(label, kind)
    if array := re.fullmatch(r"(\w+)\[([1-9]\d{0,4})\](.*)", kind):
        return Repeated(_parse_kind(label, array[1] + array[3]), int(array[2]))
    return dtype.name if (dtype := find_dtype(kind)) else kind


def _places(path: str, offset: int, kind: FieldType) -> Iterator[tuple[str, int, FieldType]]:
    if isinstance(kind, Layout):
        yield from ((f"{path}.{rest}", offset + at, it) for rest, at, it in kind.places())
    elif isinstance(kind, Repeated):
        size, _ = _size_and_alignment(kind.element)
        for index in range(kind.length):
            yield from _places(f"{path}[{index}]", offset + index * size, kind.element)
    else:
        yield path, offset, kind


def _size_and_alignment(kind: FieldType) -> tuple[int, int]:
    if isinstance(kind, Repeated):
        size, alignment = _size_and_alignment(kind.element)
        return size * kind.length, alignment
    if not isinstance(kind, str):
        return kind.size, kind.alignment
    if kind not in _FORMATS:
        raise UsageError(f"there is no field type {kind}; choose from {', '.join(_FORMATS)}")
    size = struct.calcsize("<" + _FORMATS[kind])
    return size, size


def _leaves(field: str, kind: FieldType, value: Any, offset: int) -> Iterator[Leaf]:
    if value is None:
        return
    size, _ = _size_and_alignment(kind)
    if isinstance(kind, str):
        yield Leaf(offset, _FORMATS[kind], value)
    elif isinstance(kind, Layout) and isinstance(value, Mapping):
        yield from kind.leaves(value, offset)
    elif isinstance(value, bytes):
        if len(value) > size or (len(value) < size and not isinstance(kind, Repeated)):
            raise UsageError(f"the field {field} takes {size} bytes, not {len(value)}")
        yield Leaf(offset, f"{size}s", value)
    elif isinstance(kind, Repeated) and isinstance(value, Sequence):
        if len(value) > kind.length:
            raise UsageError(f"the field {field} holds {kind.length} elements, not {len(value)}")
        for index, element in enumerate(value):
            yield from _leaves(field, kind.element, element, offset + index * size // kind.length)
    else:
        yield Leaf(offset, f"{size}s", value)


def _assertions(kind: FieldType, cpp: str, label: str) -> Iterator[str]:
    """Yield the checks that the C++ type `cpp` is of this kind."""

    def check(condition: str, fault: str) -> str:
        return f'static_assert({condition}, "{label} {fault}");'

    size, _ = _size_and_alignment(kind)
    yield check(f"sizeof({cpp}) == {size}", f"does not have {size} bytes")
    if kind == "pointer":
        yield check(f"is_pointer<{cpp}>", "is no pointer")
    elif kind == "bool":
        yield check(f"is_bool<{cpp}>", "is no bool")
    elif isinstance(kind, str):
        floating, signed = (str(it).lower() for it in ("float" in kind, not kind.startswith("u")))
        same = f"is_float<{cpp}> == {floating} && is_signed<{cpp}> == {signed}"
        yield check(same, f"is no {kind}")
    elif isinstance(kind, Repeated):
        yield from _assertions(kind.element, f"Element<{cpp}>::type", label + "[]")
    elif isinstance(kind, Layout):
        for field, offset in kind.offsets.items():
            member = f"(({cpp}*)0)->{field}"
            yield check(f"__INTADDR__(&{member}) == {offset}", f"has {field} at another offset")
            yield from _assertions(kind.fields[field], f"decltype({member})", f"{label}.{field}")
        # A field that was added in padding moves nothing, but takes one more initialiser.
        test, braces = f"longer_{digest(label)[:16]}", ", ".join(["{}"] * (kind._members + 1))
        yield f"template <class Type_, class = decltype(Type_{{{braces}}})> char {test}(int);"
        yield f"template <class Type_> long long {test}(...);"
        yield check(f"sizeof({test}<{cpp}>(0)) > 1", "has a field that its layout lacks")

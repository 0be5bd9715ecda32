"""A kernel template, and the variant that parameters and an architecture make of it."""

import hashlib
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from operator import index
from typing import Any, NamedTuple

from .dtypes import find_dtype
from .errors import UsageError, did_you_mean

Value = int | bool | float | str
"""A parameter's value in canonical form: a string is a dtype's name or a C++ name."""

PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}", re.ASCII)
_CPP_NAME = re.compile(r"(::)?[A-Za-z_][\w:<>,*&\- ]*", re.ASCII)
_ENTRY_NAME = re.compile(r"(?:::)?(?:\w+::)*(\w+)\s*(?:<.*>)?", re.DOTALL)
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,19})", re.ASCII)
_FLOAT = re.compile(r"-?(\d+\.\d+|\d+(\.\d+)?e[-+]?\d+)", re.ASCII)

ENTRY_SEPARATOR = "; "
"""What stands between a module's entries, where they are one text."""


def digest(*parts: object) -> str:
    """Hash strings, numbers, and lists and tuples of them."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def canonical_params(params: Mapping[str, object]) -> dict[str, Value]:
    """Give each value its one spelling, so that `bf16` and `torch.bfloat16` share a key."""
    return {name: _canonical(name, params[name]) for name in sorted(params)}


def _canonical(name: str, value: Any) -> Value:
    if isinstance(value, bool) or (type(value) is int and -(2**63) <= value < 2**64):
        return value
    if isinstance(value, str):
        text = " ".join(value.split())
        if dtype := find_dtype(text):
            return dtype.name
        if text in ("true", "false"):
            return text == "true"
        if _INTEGER.fullmatch(text):
            return _canonical(name, int(text))
        if _FLOAT.fullmatch(text):
            return _canonical(name, float(text))
        if _CPP_NAME.fullmatch(text) and _is_one_name(text):
            return text
    elif hasattr(type(value), "__index__"):
        try:
            if -(2**63) <= index(value) < 2**64:
                return int(value)
        except TypeError:  # an array of several elements, or of floats
            pass
    elif isinstance(value, numbers.Real):
        if math.isfinite(value):
            return float(value) + 0.0  # -0.0 becomes 0.0, which a dictionary takes for the same
    elif dtype := find_dtype(value):
        return dtype.name
    raise UsageError(
        f"parameter {name}={value!r} is not a 64-bit int, a finite float, a bool, a dtype or a "
        "C++ type name"
    )


def _is_one_name(text: str) -> bool:
    """Whether the text stays one template argument, with no sign outside its own brackets."""
    while (outer := re.sub(r"<[^<>]*>", "", text)) != text:
        text = outer
    return not re.search(r"[<>,\-]", text)


@lru_cache(maxsize=1024, typed=True)
def _to_cpp(value: Value) -> str:
    if not isinstance(value, str):
        return str(value).lower()
    dtype = find_dtype(value)
    return dtype.cpp if dtype else str(value)


@lru_cache(maxsize=1024)
def bare_name(entry: str) -> str | None:
    """Return `scale` for `ns::scale<{T}>`."""
    match = _ENTRY_NAME.fullmatch(entry)
    return match[1] if match else None


def describe(name: str, params: Mapping[str, Value], arch: str) -> str:
    """Name a variant in a message: `scale(BLOCK=256, T=float16) for sm_90a`."""
    return f"{name}({', '.join(f'{key}={value}' for key, value in params.items())}) for {arch}"


class Struct(NamedTuple):
    """A struct that launches give by field name. Its C++ may hold placeholders."""

    name: str
    fields: Mapping[str, Any]  # as `Kernel` was given them
    assertions: str  # C++ that compiles only if the struct has those fields
    pointers: tuple[str, ...]  # the fields that are pointers, such as `rows[0].data`


@dataclass(eq=False, slots=True)
class Template:
    """A kernel's description. `entry`, `defines` and `constants` may hold `{NAME}` placeholders."""

    name: str
    entry: str
    path: str | None  # the source file, absolute; None where `text` is the source
    text: str | None
    defines: Mapping[str, str]
    constants: Mapping[str, str]
    include_dirs: tuple[str, ...]
    options: tuple[str, ...]
    include_packages: tuple[str, ...] = ()
    structs: tuple[Struct, ...] = ()
    is_module: bool = False  # then `entry` holds all of its entries
    link: tuple[str, ...] = ()  # the files that a module is linked with, absolute

    @property
    def entries(self) -> list[str]:
        return self.entry.split(ENTRY_SEPARATOR) if self.is_module else [self.entry]

    @property
    def filename(self) -> str:
        """What the compiler calls the source. For text it is not `name`, which no key covers."""
        if self.path:
            return os.path.basename(self.path)
        return f"{bare_name(self.entries[0]) or 'kernel'}.cu"

    @property
    def additions(self) -> list[object]:
        """What a recipe covers besides. It is empty for a plain kernel."""
        if not (self.structs or self.is_module):
            return []
        structs: list[object] = [(it.name, [*it.fields.items()]) for it in self.structs]
        return (
            [*structs, "module", *map(os.path.basename, self.link)] if self.is_module else structs
        )

    @property
    def parameters(self) -> frozenset[str]:
        texts = (self.entry, *self.defines.values(), *self.constants.values())
        if self.structs:
            texts += tuple(struct.name for struct in self.structs)
        return _placeholders(" ".join(texts))

    def variant(self, arch: str, params: Mapping[str, object]) -> "Variant":
        """Fill in the placeholders. `params` must name exactly those."""
        wanted = self.parameters
        if wanted != params.keys():
            unset = sorted(wanted - params.keys())
            faults = [
                f"no placeholder is named {name}{did_you_mean(name, unset)}"
                for name in sorted(params.keys() - wanted)
            ]
            faults += (f"{{{name}}} has no value" for name in unset)
            raise UsageError(
                f"{self.name}: {'; '.join(faults).replace('?;', '?')} "
                f"(its parameters: {', '.join(sorted(wanted)) or 'none'})"
            )
        values = canonical_params(params)

        if not values:
            return Variant(self, values, arch, self.entry, {**self.defines}, {**self.constants})
        if float in map(type, values.values()):
            self._check_floats(values)
        fill = _filler(values)
        return Variant(
            self,
            values,
            arch,
            fill(self.entry),
            {name: fill(text) for name, text in self.defines.items()},
            {name: fill(text) for name, text in self.constants.items()},
        )

    def _check_floats(self, values: Mapping[str, Value]) -> None:
        if not re.search(r"c\+\+2\d", " ".join(self.options)):
            for name in PLACEHOLDER.findall(self.entry):
                if isinstance(values[name], float):
                    raise UsageError(
                        f"parameter {name}={values[name]} is not a template argument before "
                        "C++20: pass a float through defines, or add the option -std=c++20"
                    )


@lru_cache(maxsize=1024)
def _placeholders(text: str) -> frozenset[str]:
    return frozenset(PLACEHOLDER.findall(text))


def _filler(values: Mapping[str, Value]) -> Callable[[str], str]:
    spelled = {name: _to_cpp(value) for name, value in values.items()}
    return partial(PLACEHOLDER.sub, lambda match: spelled[match[1]])


@dataclass(eq=False)
class Variant:
    """A template with its placeholders filled in, for one architecture."""

    template: Template
    params: dict[str, Value]
    arch: str
    entry: str
    defines: dict[str, str]
    constants: dict[str, str]

    def __str__(self) -> str:
        return describe(self.template.name, self.params, self.arch)

    def fill(self, text: str) -> str:
        return _filler(self.params)(text)

    def for_arch(self, arch: str) -> "Variant":
        return self if arch == self.arch else replace(self, arch=arch)

    @property
    def recipe(self) -> str:
        """The digest of all that decides the cubin, apart from the sources and the compiler."""
        tables = map(sorted, (self.params.items(), self.defines.items(), self.constants.items()))
        template = self.template
        return digest(self.entry, *tables, template.options, self.arch, *template.additions)

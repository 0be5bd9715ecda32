"""Kernel and Module: CUDA C++ templates that can be compiled and launched."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack

from .arch import parse_arch
from .cache import recording
from .cache.registry import Registry, default_registry
from .compiler.linker import checked_input
from .compiler.options import checked_link_option, checked_option
from .compiler.packages import checked_package
from .compiler.parallel import map_side_by_side
from .cubin import Cubin
from .errors import CompileError, Error, UsageError, did_you_mean
from .runtime.frameworks import current_archs
from .runtime.function import Function
from .runtime.layout import Layout
from .runtime.loaded_module import Find, LoadedModule
from .settings import StrPath
from .variant import ENTRY_SEPARATOR, Struct, Template, bare_name

_NAME = re.compile(r"\w[\w.\-]{0,99}")

Launchable = TypeVar("Launchable")


class KernelOptions(TypedDict, total=False):
    name: str | None
    defines: Mapping[str, object]
    constants: Mapping[str, str]
    structs: Mapping[str, Mapping[str, Any]]
    include_dirs: Iterable[StrPath]
    include_packages: Iterable[str]
    options: Iterable[str]
    registry: Registry | None


class ModuleOptions(KernelOptions, total=False):
    link: Iterable[StrPath]


class _Compilable(Generic[Launchable]):
    """What a kernel and a module have in common."""

    _launchable: Callable[[Find, str | None], Launchable]

    def _describe(
        self,
        path: str | None,
        text: str | None,
        entry: str,
        link: tuple[str, ...] | None,  # None for a kernel
        /,
        *,
        name: str | None = None,
        defines: Mapping[str, object] = {},
        constants: Mapping[str, str] = {},
        structs: Mapping[str, Mapping[str, Any]] = {},
        include_dirs: Iterable[StrPath] = (),
        include_packages: Iterable[str] = (),
        options: Iterable[str] = (),
        registry: Registry | None = None,
        **unknown: object,
    ) -> None:
        kind = "Kernel" if link is None else "Module"
        for keyword in unknown:
            hint = did_you_mean(keyword, ModuleOptions.__optional_keys__)
            hint = "; a Module does" if keyword == "link" else hint
            raise TypeError(f"{kind} takes no keyword {keyword}{hint}")
        if path and "\n" in path:
            raise UsageError(f"{kind} takes a file's path; for source text use {kind}.from_source")
        self._template = Template(
            name=_checked_name(name, entry),
            entry=entry,
            path=path,
            text=text,
            defines={_macro_name(key): _macro_value(key, value) for key, value in defines.items()},
            constants=dict(constants),
            include_dirs=_each(_absolute, include_dirs),
            options=_each(checked_link_option if link else checked_option, options),
            include_packages=_each(checked_package, include_packages),
            structs=_structs(structs) if structs else (),
            is_module=link is not None,
            link=link or (),
        )
        self._registry = registry
        self._specialized: dict[tuple[object, ...], Launchable] = {}
        recording.forget_on_start(self)

    def _forget(self) -> None:
        self._specialized.clear()

    @property
    def name(self) -> str:
        return self._template.name

    def __repr__(self) -> str:
        kind = "Module" if self._template.is_module else "Kernel"
        return f"<{kind} {self._template.entry} in {self._template.path or 'a string'}>"

    def compile(self, /, *, arch: str | None = None, **params: object) -> Cubin:
        """Return the variant's cubin, from a store or newly compiled.

        With `arch` it needs no GPU and no driver; without, the target is the current device. The
        files are read on every call, so an edit is never missed.
        """
        archs = current_archs() if arch is None else [parse_arch(arch)]
        return (self._registry or default_registry())._get(self._template, params, archs)

    def compile_all(
        self, variants: Iterable[Mapping[str, object]], *, arch: str | None = None
    ) -> list[Cubin]:
        """Like `compile` for each set of parameters, with one compile for each core.

        If some fail, the rest are stored, and then one CompileError names every failure.
        """
        archs = current_archs() if arch is None else [parse_arch(arch)]
        registry, rows = self._registry or default_registry(), list(variants)
        for row in rows:  # so that a mistake is named before any compile
            if not isinstance(row, Mapping):
                raise UsageError(f"compile_all takes a list of dicts of parameters, not of {row!r}")
            self._template.variant(archs[0], row)
        results = map_side_by_side(partial(registry._get, self._template, archs=archs), rows)
        if errors := [it for it in results if isinstance(it, Error)]:
            raise CompileError.of_several(errors, len(rows))
        return [it for it in results if isinstance(it, Cubin)]

    def save_source(self, folder: StrPath) -> Path:
        """Write the text of `from_source` to the file that a profiler looks for, and return it."""
        if self._template.text is None:
            raise UsageError(f"{self.name}'s source is a file already: {self._template.path}")
        path, content = Path(folder, self._template.filename), os.fsencode(self._template.text)
        if path.exists() and path.read_bytes() != content:
            raise UsageError(f"{path} holds other text, and is left as it is: name another folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    def specialize(self, /, *, arch: str | None = None, **params: object) -> Launchable:
        """Return the variant ready to launch, for the current device unless `arch` is given.

        A repeated call is a dictionary lookup that reads no file.
        """
        registry = self._registry or default_registry()
        call = (registry, arch or current_archs(), *params.items(), *map(type, params.values()))
        try:
            if known := self._specialized.get(call):
                return known
        except TypeError:  # a parameter cannot be hashed, and is refused below
            pass
        arch = None if arch is None else parse_arch(arch)
        launchable = self._launchable(partial(registry._get, self._template, params), arch)
        return self._specialized.setdefault(call, launchable)


class Kernel(_Compilable[Function]):
    """A kernel template. Nothing is read or compiled before it is needed.

    Args:
        source: The `.cu` file.
        entry: The kernel's C++ name, with a `{NAME}` placeholder for each parameter.
        name: What `lookup` and the command line call it; by default the entry's bare name.
        defines: Macros, as `-D` gives them. Their values may hold placeholders.
        constants: C++ constant expressions, which the compile evaluates into `Cubin.constants`.
            Those named `block` and `smem` become the launch's defaults.
        structs: By a struct's C++ name, its fields' types, which the compile checks. A launch
            then takes that struct as a dict.
        include_dirs: Folders searched for headers, after the source's own.
        include_packages: Header libraries that pip installed: "cutlass" or "curand".
        options: Further options, as NVRTC or nvcc takes them.
        registry: Where to find and keep cubins; by default the process's registry.
    """

    _launchable = Function

    def __init__(self, source: StrPath, entry: str, **keywords: Unpack[KernelOptions]) -> None:
        self._describe(_absolute(source), None, _entry(entry), None, **keywords)

    @classmethod
    def from_source(cls, text: str, entry: str, **keywords: Unpack[KernelOptions]) -> Self:
        """Make a kernel from source held in a string. Its headers come from `include_dirs`."""
        kernel = cls.__new__(cls)
        kernel._describe(None, text, _entry(entry), None, **keywords)
        return kernel


class Module(_Compilable[LoadedModule]):
    """Several kernels that are compiled once, and share their source's variables.

    It takes `Kernel`'s keywords, and these:

    Args:
        entries: The kernels' C++ names, with placeholders.
        name: By default the source file's, without its suffix.
        link: Further sources, objects, PTX and LTO-IR to link with. That needs nvJitLink.
    """

    _launchable = LoadedModule

    def __init__(
        self, source: StrPath, entries: Iterable[str], **keywords: Unpack[ModuleOptions]
    ) -> None:
        self._describe_module(_absolute(source), None, entries, keywords)

    @classmethod
    def from_source(
        cls, text: str, entries: Iterable[str], **keywords: Unpack[ModuleOptions]
    ) -> Self:
        """Make a module from source held in a string. Its default name is its first entry's."""
        module = cls.__new__(cls)
        module._describe_module(None, text, entries, keywords)
        return module

    def _describe_module(
        self, path: str | None, text: str | None, entries: Iterable[str], keywords: ModuleOptions
    ) -> None:
        listed = _each(_entry, entries)
        if not listed or not all(listed) or any(";" in entry for entry in listed):
            raise UsageError(f"a module needs a list of its kernels' names, not {entries!r}")
        if twice := [entry for entry in listed if listed.count(entry) > 1]:
            raise UsageError(f"the entry {twice[0]} is listed twice")
        rest: dict[str, Any] = {**keywords}
        link = tuple(map(checked_input, _each(_absolute, rest.pop("link", ()))))
        if rest.get("name") is None:
            stem = path and os.path.splitext(os.path.basename(path))[0]
            rest["name"] = (
                re.sub(r"[^\w.\-]", "_", stem) if stem else _checked_name(None, listed[0])
            )
        self._describe(path, text, ENTRY_SEPARATOR.join(listed), link, **rest)


def _entry(entry: str) -> str:
    if not isinstance(entry, str):
        raise UsageError(
            f"an entry is one kernel's C++ name, not {entry!r}; a Module takes several"
        )
    return entry.strip().removeprefix("&")


def _structs(structs: Mapping[str, Mapping[str, Any]]) -> tuple[Struct, ...]:
    if not isinstance(structs, Mapping) or not all(isinstance(name, str) for name in structs):
        raise UsageError(f"structs must give each struct's fields by its C++ name, not {structs!r}")
    return tuple(map(_struct, structs, structs.values()))


def _struct(name: str, fields: Mapping[str, Any]) -> Struct:
    layout = Layout.parse(name, fields)
    pointers = tuple(path for path, _, kind in layout.places() if kind == "pointer")
    as_stored = json.loads(json.dumps(fields, default=dict))
    return Struct(name, as_stored, layout.assertions(), pointers)


def _each(check: Callable[[Any], str], values: Any) -> tuple[str, ...]:
    """Check the values, of which one may stand for a list of one."""
    if values == ():
        return ()
    is_one = isinstance(values, str | os.PathLike) or not hasattr(values, "__iter__")
    return tuple(map(check, [values] if is_one else values))


def _checked_name(name: str | None, entry: str) -> str:
    if name is None:
        name = bare_name(entry)
        if not name or not _NAME.fullmatch(name):
            raise UsageError(f"no name can be taken from the entry {entry!r}: pass name=")
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"the name {name!r} may hold only letters, digits, '_', '.' and '-', 100 at most"
        )
    return name


def _macro_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*(\([\w, .]*\))?", name):
        raise UsageError(f"{name!r} is not a macro name")
    return name


def _macro_value(name: str, value: object) -> str:
    text = "1" if value is None else str(int(value) if isinstance(value, bool) else value)
    if "\n" in text or text.endswith("\\"):
        raise UsageError(f"the define {name} must fit on one line")
    return text


def _absolute(path: StrPath) -> str:
    """Links are left in place, so that each compile follows them to where they lead by then."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or "\0" in text:
        raise UsageError(f"{text!r} is not a path")
    return text if os.path.isabs(text) else os.path.join(os.getcwd(), text)

"""Kernel: a CUDA C++ template that can be compiled and launched."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self, TypedDict, Unpack

from .arch import parse_arch
from .cache import recording
from .cache.registry import Registry, default_registry
from .compiler.options import checked_option
from .compiler.packages import checked_package
from .cubin import Cubin
from .errors import UsageError
from .runtime.frameworks import current_archs
from .runtime.function import Function
from .settings import StrPath
from .variant import Template, bare_name

_NAME = re.compile(r"\w[\w.\-]{0,99}")


class KernelOptions(TypedDict, total=False):
    name: str | None
    defines: Mapping[str, object]
    constants: Mapping[str, str]
    include_dirs: Iterable[StrPath]
    include_packages: Iterable[str]
    options: Iterable[str]
    registry: Registry | None


class Kernel:
    """A kernel template. Nothing is read or compiled before it is needed.

    Args:
        source: The `.cu` file.
        entry: The kernel's C++ name, with a `{NAME}` placeholder for each parameter.
        name: What `lookup` and the command line call it; by default the entry's bare name.
        defines: Macros, as `-D` gives them. Their values may hold placeholders.
        constants: C++ constant expressions, which the compile evaluates into `Cubin.constants`.
            Those named `block` and `smem` become the launch's defaults.
        include_dirs: Folders searched for headers, after the source's own.
        include_packages: Header libraries that pip installed: "cutlass" or "curand".
        options: Further options, as NVRTC or nvcc takes them.
        registry: Where to find and keep cubins; by default the process's registry.
    """

    def __init__(self, source: StrPath, entry: str, **keywords: Unpack[KernelOptions]) -> None:
        if "\n" in (path := _absolute(source)):
            raise UsageError("Kernel takes a file's path; for source text use Kernel.from_source")
        self._describe(path, None, entry, **keywords)

    @classmethod
    def from_source(cls, text: str, entry: str, **keywords: Unpack[KernelOptions]) -> Self:
        """Make a kernel from source held in a string. Its headers come from `include_dirs`."""
        kernel = cls.__new__(cls)
        kernel._describe(None, text, entry, **keywords)
        return kernel

    def _describe(
        self,
        path: str | None,
        text: str | None,
        entry: str,
        *,
        name: str | None = None,
        defines: Mapping[str, object] = {},
        constants: Mapping[str, str] = {},
        include_dirs: Iterable[StrPath] = (),
        include_packages: Iterable[str] = (),
        options: Iterable[str] = (),
        registry: Registry | None = None,
    ) -> None:
        entry = entry.strip().removeprefix("&")
        self._template = Template(
            name=_checked_name(name, entry),
            entry=entry,
            path=path,
            text=text,
            defines={_macro_name(key): _macro_value(key, value) for key, value in defines.items()},
            constants=dict(constants),
            include_dirs=_each(_absolute, include_dirs),
            options=_each(checked_option, options),
            include_packages=_each(checked_package, include_packages),
        )
        self._registry = registry
        self._functions: dict[tuple[object, ...], Function] = {}
        recording.forget_on_start(self)

    def _forget(self) -> None:
        self._functions.clear()

    @property
    def name(self) -> str:
        return self._template.name

    def __repr__(self) -> str:
        return f"<Kernel {self._template.entry} in {self._template.path or 'a string'}>"

    def compile(self, /, *, arch: str | None = None, **params: object) -> Cubin:
        """Return the variant's cubin, from a store or newly compiled.

        With `arch` it needs no GPU and no driver; without, the target is the current device. The
        files are read on every call, so an edit is never missed.
        """
        archs = current_archs() if arch is None else [parse_arch(arch)]
        return (self._registry or default_registry())._get(self._template, params, archs)

    def specialize(self, /, *, arch: str | None = None, **params: object) -> Function:
        """Return the variant ready to launch, for the current device unless `arch` is given.

        A repeated call is a dictionary lookup that reads no file.
        """
        registry = self._registry or default_registry()
        call = (registry, arch or current_archs(), *params.items(), *map(type, params.values()))
        try:
            return self._functions[call]
        except (KeyError, TypeError):
            arch = None if arch is None else parse_arch(arch)
        function = Function(partial(registry._get, self._template, params), arch)
        return self._functions.setdefault(call, function)


def _each(check: Callable[[Any], str], values: Any) -> tuple[str, ...]:
    """Check the values, of which one may stand for a list of one."""
    if values == ():
        return ()
    is_one = isinstance(values, str) or hasattr(values, "__fspath__")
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
    text = os.fspath(path)
    if "\0" in text:
        raise UsageError(f"{text!r} is not a path")
    return text if os.path.isabs(text) else os.path.join(os.getcwd(), text)

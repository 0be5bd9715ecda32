"""Compile CUDA C++ templates ahead of time, find them by key, and launch them in microseconds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .build.api import prebuild
from .cache.recording import record
from .cache.registry import Registry, default_registry, lookup, preload, set_default_registry, stats
from .cubin import Cubin
from .errors import (
    BundleError,
    CacheMiss,
    CompileError,
    DriverError,
    Error,
    ToolchainError,
    UsageError,
)
from .kernel import Kernel, Module
from .runtime.function import Function
from .runtime.loaded_module import LoadedModule
from .runtime.tensormap import TensorMap
from .store.usage import Stats

if TYPE_CHECKING:
    from .tuning.autotuned import Autotuned, TunedFunction, autotune

__all__ = [
    "Autotuned",
    "BundleError",
    "CacheMiss",
    "CompileError",
    "Cubin",
    "DriverError",
    "Error",
    "Function",
    "Kernel",
    "LoadedModule",
    "Module",
    "Registry",
    "Stats",
    "TensorMap",
    "ToolchainError",
    "TunedFunction",
    "UsageError",
    "autotune",
    "default_registry",
    "lookup",
    "prebuild",
    "preload",
    "record",
    "set_default_registry",
    "stats",
]


def __getattr__(name: str) -> Any:
    """What most programs do without is imported when it is asked for."""
    if name in ("autotune", "Autotuned", "TunedFunction"):
        return getattr(import_module(".tuning.autotuned", __name__), name)
    if name == "ops":
        return import_module(".ops", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

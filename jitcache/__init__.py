"""Compile CUDA C++ templates ahead of time, find them by key, and launch them in microseconds."""

from importlib import import_module
from types import ModuleType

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
from .kernel import Kernel
from .registry import Registry, default_registry, lookup, set_default_registry
from .runtime.function import Function
from .runtime.tensormap import TensorMap

__all__ = [
    "BundleError",
    "CacheMiss",
    "CompileError",
    "Cubin",
    "DriverError",
    "Error",
    "Function",
    "Kernel",
    "Registry",
    "TensorMap",
    "ToolchainError",
    "UsageError",
    "default_registry",
    "lookup",
    "set_default_registry",
]


def __getattr__(name: str) -> ModuleType:
    if name == "ops":
        return import_module(".ops", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

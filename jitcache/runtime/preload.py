"""Loads cubins ahead of their first use."""

from collections.abc import Iterable

from ..cubin import Cubin
from .frameworks import current_archs, current_device
from .module import Module


def load_best(cubins: Iterable[Cubin]) -> list[Cubin]:
    """Load, of each variant's builds, the one that suits the current device best."""
    archs = current_archs()
    usable = (cubin for cubin in cubins if cubin.arch in archs)
    best: dict[str, Cubin] = {}
    for cubin in sorted(usable, key=lambda cubin: archs.index(cubin.arch)):
        variant = (cubin.name, cubin.params, cubin.entry, cubin.defines, cubin.options, cubin.files)
        best.setdefault(repr(variant), cubin)
    for cubin in best.values():
        for kernel in cubin.kernels.values():
            Module(kernel, current_device())
    return [*best.values()]

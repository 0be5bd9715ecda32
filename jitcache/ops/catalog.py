"""Every operator, and every kernel of theirs. Importing a module is what declares them."""

import pkgutil
from importlib import import_module

from ..variant import Template
from .host.declaration import OPERATORS
from .host.shipped import DEFAULT_ARCH, KERNELS_SRC, SHIPPED

__all__ = ["DEFAULT_ARCH", "KERNELS_SRC", "OPERATORS", "SHIPPED", "lacks_target"]

for _family in ("attention", "moe"):
    _package = import_module(f".{_family}", __package__)
    for _module in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."):
        import_module(_module.name)


def lacks_target(template: Template, arch: str) -> bool:
    """Whether this is an operator's kernel that cannot be built for `arch`."""
    kernel = SHIPPED.get(template.name)
    return bool(kernel and kernel.template.path == template.path and not kernel.archs.include(arch))

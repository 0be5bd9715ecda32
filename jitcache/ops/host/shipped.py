"""The operators' own kernels: where their sources are, and which GPUs they are for."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from ...arch import arch_number
from ...kernel import Kernel, KernelOptions
from ...variant import Template

_PACKAGE = Path(__file__).resolve().parents[2]
_INSTALLED = _PACKAGE / "kernels_src"

# A wheel holds them inside the package; a checkout, beside it.
KERNELS_SRC = _INSTALLED if _INSTALLED.is_dir() else _PACKAGE.parent / "kernels_src"

DEFAULT_ARCH = "sm_90a"

# A variant's name spells its features in this order, and any others after them by the alphabet.
_FEATURE_ORDER = (
    *("Window", "SoftCap", "Alibi", "Sinks", "Stats", "Cyclic", "PositionShift", "Drafts", "Beams"),
    *("CustomMask", "TokensOnN", "Paired", "Routed", "Gated"),
)


class Archs(NamedTuple):
    """The targets that a kernel compiles for."""

    description: str
    include: Callable[[str], bool]


HOPPER = Archs("a Hopper GPU (sm_90a)", lambda arch: arch == "sm_90a")
AMPERE_OR_LATER = Archs("sm_80 or later", lambda arch: arch_number(arch) >= 80)

SHIPPED: dict[str, "ShippedKernel"] = {}
"""By name, those of the operators that have been imported."""


class ShippedKernel(Kernel):
    """A kernel whose `source` is a path within kernels_src."""

    def __init__(self, source: str, entry: str, archs: Archs, **keywords: Unpack[KernelOptions]):
        super().__init__(KERNELS_SRC / source, entry, **keywords)
        self.archs = archs
        SHIPPED.setdefault(self.name, self)

    @property
    def template(self) -> Template:
        return self._template


class Build(NamedTuple):
    """A kernel, and the parameters of one of its variants."""

    kernel: ShippedKernel
    params: dict[str, Any]


def feature_list(tags: Iterable[str]) -> str:
    """Return the `With<...>` of kernels_src/common/features.cuh."""
    tags = set(tags)
    listed = [tag for tag in _FEATURE_ORDER if tag in tags] + sorted(tags - {*_FEATURE_ORDER})
    return f"With<{', '.join(listed)}>"

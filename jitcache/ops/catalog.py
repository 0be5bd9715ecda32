"""What the build step and the recorder need to know of the operators."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ..kernel import Kernel
from ..recording import forget_on_start
from .decode import config as decode
from .model import Model, decode_fields

ARCHS = ("sm_90a", "sm_90")
"""The targets that the operators are written for, the best first."""


class Operator(NamedTuple):
    fields: Collection[str]  # of a manifest's matrix
    variants: Callable[[Mapping[str, Any]], Iterable[tuple[Kernel, dict[str, Any]]]]  # of one row
    for_model: Callable[[Model], Mapping[str, Any]]  # gives the row


OPERATORS = {
    "decode_attention": Operator(decode._FIELDS, decode.variants, decode_fields),
}


class _Plans:
    """The `lru_cache`s of the operators' `plan` modules, which hold specialized kernels."""

    def _forget(self) -> None:
        for name, module in list(sys.modules.items()):
            if name.startswith(f"{__package__}.") and name.endswith(".plan"):
                for value in list(vars(module).values()):
                    if hasattr(value, "cache_clear"):
                        value.cache_clear()


_plans = _Plans()
forget_on_start(_plans)

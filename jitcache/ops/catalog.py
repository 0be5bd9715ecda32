"""What the build step needs to know of the operators."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ..kernel import Kernel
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

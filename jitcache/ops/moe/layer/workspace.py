"""A layer's temporary tensors, which are cut from one allocation."""

import math
from dataclasses import replace
from typing import Any

from ...host import Call, Result
from ...host.checks import E4M3
from ...host.specs import Spec, dense_strides
from ...host.symbols import ceil_div
from ..formats.block_fp8 import BLOCK, BlockFp8
from ..formats.widened import arranged_width

_ALIGNMENT = 256


class Workspace:
    """Ask for every tensor, and then `allocate`, which gives them their addresses."""

    def __init__(self) -> None:
        self._size = 0
        self._specs: list[Spec] = []

    def tensor(self, dtype: str, *shape: int) -> Spec:
        spec = Spec("a temporary", shape, dtype, dense_strides(shape), address=self._size)
        self._size += ceil_div(math.prod(shape) * spec.itemsize, _ALIGNMENT) * _ALIGNMENT
        self._specs.append(spec)
        return spec

    def activations(self, token_form: str, dtype: str, rows: int, channels: int) -> Any:
        """Return a Spec, or a BlockFp8 of them, in the form that a format multiplies."""
        if token_form == "quantized":
            values: Any = self.tensor(E4M3, rows, channels)
            scales: Any = self.tensor("float32", ceil_div(channels, BLOCK), rows)
            return BlockFp8(values, scales)
        width = arranged_width(channels) if token_form == "arranged" else channels
        return self.tensor(dtype, rows, width)

    def allocate(self, call: Call) -> None:
        whole = call.allocate(Result("the workspace", (self._size,), "uint8"))
        for spec in self._specs:
            spec.address += whole.address


def take_rows(operand: Any, first: int, count: int) -> Any:
    """Return the view of some rows. A BlockFp8's scales are packed anew, so `first` must be 0."""
    if isinstance(operand, BlockFp8):
        scales: Any = operand.scales
        shape = (scales.shape[0], count)
        scales = replace(scales, shape=shape, strides=dense_strides(shape))
        return BlockFp8(take_rows(operand.values, first, count), scales)
    return replace(operand.advance(0, first), shape=(count, *operand.shape[1:]))

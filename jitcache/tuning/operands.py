"""Finds the memory that a launch may change."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..cubin import Argument, Cubin
from ..errors import UsageError
from ..runtime.arrays import describe_array, is_array
from ..runtime.converters import Struct, converter_for
from ..runtime.layout import Layout
from ..runtime.tensormap import TensorMap

_TO_CONST = re.compile(r"const [^*]*\*[^*]*")  # with one star, so that nothing lies behind it
_TABLE_OF_OUTPUTS = re.compile(r"(?!const ).*\*.*\*.*")


class Span(NamedTuple):
    """An array's memory, from its first byte to its last."""

    label: str
    address: int
    size: int
    dtype: str


def changeable(
    cubin: Cubin, args: Sequence[Any], named: Iterable[Any] | None, device: int
) -> list[Span]:
    """Return the arrays that are not passed as const, and those `named`.

    Without `named`, refuse a launch that may also write to memory that no array describes.
    """
    arrays = {f"array {i + 1} of changes": it for i, it in enumerate(named or ())}
    for label, cpp, value in _operands(cubin, args):
        value = value.array if isinstance(value, TensorMap) else value
        if value is None or _TO_CONST.fullmatch(cpp):
            continue
        if is_array(value):
            arrays[label] = value
        if named is None and (not is_array(value) or _TABLE_OF_OUTPUTS.fullmatch(cpp)):
            raise UsageError(
                f"cannot autotune {cubin.name}: {label} ({cpp}) may lead to memory that it "
                "changes, and that could not be restored; name all such arrays with changes="
            )
    spans = (_span(label, array, device) for label, array in arrays.items())
    return [*{(it.address, it.size): it for it in spans if it.size}.values()]


def _operands(cubin: Cubin, args: Sequence[Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield a label, the C++ type and the value of each pointer, and of each struct of bytes."""
    for number, (argument, value) in enumerate(zip(cubin.signature, args, strict=True), start=1):
        if isinstance(value, Mapping):
            yield from _fields(cubin, argument, value, f"argument {number}")
        elif argument.base.endswith("*") or isinstance(converter_for(argument), Struct):
            yield f"argument {number}", argument.type, value


def _fields(
    cubin: Cubin, argument: Argument, values: Mapping[str, Any], label: str
) -> Iterator[tuple[str, str, Any]]:
    info = (cubin.structs or {})[argument.base]
    layout = Layout.parse(argument.base, info["fields"])
    paths = {offset: path for path, offset, _ in layout.places()}
    for offset, _, value in layout.leaves(values):
        if isinstance(value, bytes):
            yield f"{label}'s {paths[offset]}", "given as bytes", value
        elif types := info["pointers"].get(paths[offset]):
            yield f"{label}'s {paths[offset]}", types[0], value


def _span(label: str, value: Any, device: int) -> Span:
    if not is_array(value) or (array := describe_array(value)).device != device:
        raise UsageError(f"{label} is no array on GPU {device}")
    reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    first = array.address + sum(it for it in reach if it < 0)
    size = 0 if 0 in array.shape else sum(map(abs, reach)) + array.itemsize
    return Span(label, first, size, array.dtype)

"""Symbols: the values that may differ between two calls that share a plan.

An operator is planned by running plain Python on a first call's arguments, with a Symbol in place
of each address, size and scale. Arithmetic on a Symbol gives another, which remembers how it was
made. A branch on one follows the first call's value and leaves a guard, so the plan serves only
the calls that would have taken the same branches.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

UNKNOWN: Any = object()
"""The value of what exists only when a plan runs, such as a new tensor's address."""


def _binary(sign: str) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, numbers.Real):
            return NotImplemented
        return expression(f"{{0}} {sign} {{1}}", self, other)

    return method


def _reflected(sign: str) -> Callable[["Symbol", Any], Any]:
    return lambda self, other: expression(f"{{0}} {sign} {{1}}", other, self)


@numbers.Integral.register
class Symbol:
    """Python code over other Symbols and constants, with its value in the call being planned.

    It stands in for an int or a float, and is annotated as one. `int()` pins it to that value.
    """

    def __init__(
        self, template: str, operands: Sequence[Any], value: Any, guards: list["Symbol"]
    ) -> None:
        self.template, self.operands, self.value, self.guards = template, operands, value, guards

    @property
    def varies(self) -> bool:
        """Whether the plan works it out for each call. If not, it becomes a constant."""
        return not self.operands or any(map(varies, self.operands))

    def __bool__(self) -> bool:
        if self.value is UNKNOWN:
            raise TypeError("a plan cannot branch on what exists only when it runs")
        self.guards.append(self if self.value else expression("not {0}", self))
        return bool(self.value)

    def __index__(self) -> int:
        bool(self == self.value)
        return int(self.value)

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __repr__(self) -> str:
        return repr(self.value)

    __add__, __radd__ = _binary("+"), _reflected("+")
    __sub__, __rsub__ = _binary("-"), _reflected("-")
    __mul__, __rmul__ = _binary("*"), _reflected("*")
    __truediv__, __rtruediv__ = _binary("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _binary("//"), _reflected("//")
    __mod__, __rmod__ = _binary("%"), _reflected("%")
    __eq__, __ne__ = _binary("=="), _binary("!=")
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")


class Extent(Symbol):
    """A size or a stride of an argument. It is the same in all of a plan's calls, or it varies."""

    varies = False

    def __init__(self, extents: Symbol, axis: int) -> None:
        super().__init__("{0}[{1}]", (extents, axis), extents.value[axis], extents.guards)

    def cheapest_reading(self) -> Symbol:
        return self


class Size(Extent):
    def __init__(self, tensor: Symbol, axis: int, shape: list["Size"], strides: list[Extent]):
        super().__init__(expression("{0}.shape", tensor), axis)
        self._tensor, self._axis, self._shape, self._strides = tensor, axis, shape, strides

    def vary(self) -> None:
        """Let it vary, with the strides of the dimensions that lie outside it in memory."""
        own = self._strides[self._axis]
        self.varies = True
        for stride in self._strides:
            stride.varies |= stride is not own and stride.value >= own.value

    def cheapest_reading(self) -> Symbol:
        """`numel()` costs half of what `shape` does."""
        others = [size for size in self._shape if size is not self]
        elements = math.prod(size.value for size in others)
        if not elements or any(size.varies for size in others):
            return self
        return expression("{0} // {1}", expression("{0}.numel()", self._tensor), elements)  # type: ignore[no-any-return]


class Action(Symbol):
    """A call that a plan makes each time that it runs, such as an allocation."""

    varies = True

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        listed = ", ".join(f"{{{place + 1}}}" for place in range(len(arguments)))
        super().__init__(f"{{0}}({listed})", (function, *arguments), UNKNOWN, [])


class Memoized(Action):
    """The same for a pure function that never returns None.

    The plan keeps a result for each value of the first argument, until another argument changes.
    That suits a tensor map, since a step's layers differ in their addresses and share their sizes.
    """


def expression(template: str, *operands: Any) -> Any:
    """Return `template`, in which {0} is the first operand and so on, as a Symbol if any is one."""
    values = list(map(now, operands))
    known = all(it is not UNKNOWN for it in values)
    value = _function(template, len(values))(*values) if known else UNKNOWN
    symbol = next((it for it in operands if isinstance(it, Symbol)), None)
    return value if symbol is None else Symbol(template, operands, value, symbol.guards)


@cache
def _function(template: str, count: int) -> Callable[..., Any]:
    names = [f"x{place}" for place in range(count)]
    return eval(f"lambda {', '.join(names)}: {template.format(*names)}")  # type: ignore[no-any-return]


def as_tuple(items: Sequence[Any]) -> Any:
    return expression(f"({''.join(f'{{{place}}}, ' for place in range(len(items)))})", *items)


def now(value: Any) -> Any:
    """Return the value in the call that is being planned. That leaves no guard."""
    return value.value if isinstance(value, Symbol) else value


def varies(value: object) -> bool:
    return isinstance(value, Symbol) and value.varies


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


# Python's own conditional, min and max would branch, and so need one plan for each outcome.


def where(condition: bool, then: int, otherwise: int) -> int:
    return expression("{1} if {0} else {2}", condition, then, otherwise)  # type: ignore[no-any-return]


def minimum(a: int, b: int) -> int:
    return where(a < b, a, b)


def maximum(a: int, b: int) -> int:
    if isinstance(a, Symbol) or isinstance(b, Symbol):
        return where(a > b, a, b)
    import torch  # a shape function may be given torch's own symbolic sizes

    return torch.sym_max(a, b)  # type: ignore[no-any-return]

"""Writes a plan out as one straight Python function, which is what makes a call cheap."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from .symbols import Action, Extent, Memoized, Symbol, varies

Plan = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Takes a call's positional and keyword arguments. Returns None, having done nothing, if they
fail a guard, and otherwise launches and returns the result. Its `__doc__` is its source."""

_MAX_MEMO = 4096
_NEUTRAL = {"{0} + {1}": "0", "{0} - {1}": "0", "{0} * {1}": "1", "{0} // {1}": "1"}
_VARIABLE = re.compile(r"\bv\d+\b")


class Writer:
    """Collects the lines of a plan. Each Symbol is worked out once, where it is first needed.

    In the source, `v` names what follows from the arguments, `a` the result of an Action, and `c`
    a constant.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._scope: dict[str, Any] = {}  # the function's globals
        self._constants: dict[int, str] = {}  # by id
        self._names: dict[int, tuple[Symbol, str]] = {}  # by id
        self._variables: dict[str, str] = {}  # by their code
        self._guarded: set[str] = set()

    def guard(self, condition: Symbol) -> None:
        """Make the plan give up unless this holds."""
        if condition.varies and (name := self._name(condition)) not in self._guarded:
            self._guarded.add(name)
            self._lines.append(f"if not {name}: return None")

    def line(self, template: str, *operands: Any) -> None:
        self._lines.append(template.format(*map(self._name, operands)))

    def finish(self, name: str) -> Plan:
        source = "\n    ".join(["def plan(args, options):", *_inline_single_uses(self._lines)])
        exec(compile(source, f"<plan of {name}>", "exec"), self._scope)
        plan: Plan = self._scope["plan"]
        plan.__doc__ = source
        return plan

    def _name(self, value: Any) -> str:
        if not isinstance(value, Symbol):
            return self._constant(value)
        if id(value) not in self._names:
            name = self._variable(value) if value.varies else self._constant(value.value)
            self._names[id(value)] = (value, name)
        return self._names[id(value)][1]

    def _constant(self, value: Any) -> str:
        if value is None or type(value) in (int, bool):
            return repr(value)
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self._scope[name] = value
        return name

    def _variable(self, symbol: Symbol) -> str:
        if isinstance(symbol, Extent):
            symbol = symbol.cheapest_reading()
        names = list(map(self._name, symbol.operands))
        code = symbol.template.format(*names)
        if isinstance(symbol, Action):
            return self._act(symbol, code)
        if code.isidentifier():
            return code
        if symbol.template in _NEUTRAL and names[1] == _NEUTRAL[symbol.template]:
            return names[0]
        if code not in self._variables:
            self._variables[code] = f"v{len(self._lines)}"
            self._lines.append(f"{self._variables[code]} = {code}")
        return self._variables[code]

    def _act(self, action: Action, code: str) -> str:
        name = f"a{len(self._lines)}"
        if not isinstance(action, Memoized):
            self._lines.append(f"{name} = {code}")
            return name
        _, key, *others = action.operands
        memo, key = self._constant({}), self._name(key)
        if varying := ", ".join(map(self._name, filter(varies, others))):
            latest = f"{self._constant([None])}[0]"
            self._lines.append(f"if {latest} != ({varying}): {latest} = {varying}; {memo}.clear()")
        self._lines += [
            f"if ({name} := {memo}.get({key})) is None:",
            f"    if len({memo}) >= {_MAX_MEMO}: {memo}.clear()",
            f"    {name} = {memo}[{key}] = {code}",
        ]
        return name


def _inline_single_uses(lines: list[str]) -> list[str]:
    mentions = Counter(_VARIABLE.findall("\n".join(lines)))
    inlined: dict[str, str] = {}
    kept = []
    for line in lines:
        line = _VARIABLE.sub(lambda match: inlined.get(match[0], match[0]), line)
        name, _, code = line.partition(" = ")
        if mentions[name] == 2:
            inlined[name] = f"({code})"
        else:
            kept.append(line)
    return kept

"""Names a module's variables by their symbols, and asks the compiler for their types."""

import re
from collections import Counter
from collections.abc import Mapping

from ..cubin import Variable
from . import elf, probe

# It follows the source, where a define such as T or N is in force.
TRAITS = """
namespace jitcache_probe {
template <class Type_> struct element_of { using type = Type_; enum { is_array = 0 }; };
template <class Type_, unsigned long Count_> struct element_of<Type_[Count_]> {
  using type = typename element_of<Type_>::type;
  enum { is_array = 1 };
};
template <class Type_> struct is_const { enum { value = 0 }; };
template <class Type_> struct is_const<const Type_> { enum { value = 1 }; };
}
"""

_LIBRARIES = ("cuda::", "thrust::", "cub::", "cute::", "cutlass::", "__")


def cpp_name(symbol: str) -> str | None:
    """Return `ns::x` for `_ZN2ns1xE`.

    There is none for a variable of a template, a function, an unnamed namespace or a library.
    """
    parts = [symbol]
    if symbol.startswith("_Z"):
        parts, rest = [], symbol[2:].removeprefix("N")
        while length := re.match(r"L?(\d+)", rest):
            end = length.end() + int(length[1])
            parts.append(rest[length.end() : end])
            rest = rest[end:]
        if rest not in ("", "E") or any(part.startswith("_GLOBAL__N") for part in parts):
            return None
    name = "::".join(part for part in parts if not part.startswith("_INTERNAL_"))
    return (
        name if re.fullmatch(r"[A-Za-z_][\w:]*", name) and not name.startswith(_LIBRARIES) else None
    )


def questions(cubin: bytes) -> dict[str, str]:
    """Return a name expression for each variable that the cubin defines, by its C++ name."""
    asked = {}
    for name in filter(None, (cpp_name(symbol) for symbol, _ in elf.variables(cubin))):
        traits = f"jitcache_probe::element_of<decltype(::{name})>"
        element = f"{traits}::type"
        length = f"{traits}::is_array * sizeof(::{name}) / sizeof({element})"
        is_const = f"jitcache_probe::is_const<{element}>::value"
        asked[name] = probe.type_question(element, [length, is_const])
    return asked


def describe(cubin: bytes, answers: Mapping[str, str]) -> dict[str, Variable]:
    """Return a finished cubin's variables. A name that two linked files both have is left out."""
    named = [(cpp_name(symbol), symbol, size) for symbol, size in elf.variables(cubin)]
    counts = Counter(name for name, _, _ in named)
    variables = {}
    for name, symbol, size in named:
        if name and counts[name] == 1:
            answer = answers.get(name, "")
            [(element, base)] = probe.read_types(answer) or [("", "")]
            length, const = probe.read_constants(answer) or (0, 0)
            variables[name] = Variable(
                symbol=symbol,
                size=size,
                element=element or None,
                base=base or None,
                length=int(length) or None,
                const=bool(const),
            )
    return dict(sorted(variables.items()))

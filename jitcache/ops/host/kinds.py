"""The kinds of argument, in which an operator's table is written.

An operator's table is the signature of its public function, with the TypedDict of its `**options`
if it has one. Each annotation there has a Kind, and from these come the argument checks, the
plans' guards, the custom op's schema, the variant's features and the manifest's fields.
"""

import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ForwardRef,
    Literal,
    NamedTuple,
    get_args,
    get_origin,
)

from ...dtypes import find_dtype
from ...errors import UsageError
from .checks import MAX_TOKENS, is_number, positive, require_integer, require_known
from .specs import Spec
from .symbols import expression, now

if TYPE_CHECKING:
    from torch import Tensor as TorchTensor
    from torch import dtype as TorchDType
else:
    TorchTensor, TorchDType = (ForwardRef(name, module="torch") for name in ("Tensor", "dtype"))

_FLOAT32_MAX = 3.4e38


class Kind:
    """What one parameter takes. As it stands, that is any tensor."""

    schema = "Tensor"
    """Its type in a custom op's schema. With "float|Tensor", `x` gives `x` and `x_tensor`."""

    pair_schema = ""
    """Where it may also be a pair, the type of `x_pair`, which comes at the schema's end."""

    default: Any = None
    """What None stands for, which is the same as leaving the argument out."""

    numbers_vary = False
    """Whether one plan serves all the numbers that it may be."""

    host_data = False
    """Whether it may be a sequence on the host, which the plan reads each time that it runs."""

    parts: tuple[str, ...] = ()
    """What messages call the members of a tuple; {} is the parameter's name."""

    def check(self, name: str, value: Any) -> Any:
        """Return what the plan sees. The value is not None, and has Specs for its tensors."""
        return require_tensor(name, value)

    def to_schema(self, value: Any) -> Any:
        """Return the value as a traced call passes it to the custom op."""
        return value

    def from_schema(self, value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value


class Dense(Kind):
    """A contiguous tensor. A size is a number, or a name that `Call.check_shapes` is given."""

    def __init__(self, dtype: str, *shape: int | str) -> None:
        self.dtype, self.shape = dtype, shape


class Tensors(Kind):
    """One tensor, or a tuple of as many as there are `parts`."""

    def __init__(self, *parts: str, written: bool = False) -> None:
        self.parts, self.schema = parts, "Tensor(a!)[]" if written else "Tensor[]"

    def check(self, name: str, value: Any) -> Any:
        if not isinstance(value, tuple) or len(value) != len(self.parts):
            return super().check(name, value)
        pairs = zip(self.parts, value, strict=True)
        return tuple(require_tensor(part.format(name), it) for part, it in pairs)

    def from_schema(self, value: Any) -> Any:
        return value[0] if len(value) == 1 else tuple(value)


class Destination(Kind):
    """`out`, which `Call.results` checks."""

    schema = ""

    def check(self, name: str, value: Any) -> Any:
        return value


class Integer(Kind):
    def __init__(
        self,
        low: int = 1,
        high: int = MAX_TOKENS,
        *,
        default: int | None = None,
        varies: bool = False,
        schema: str = "SymInt",
    ) -> None:
        self.low, self.high, self.default = low, high, default
        self.numbers_vary, self.schema = varies, schema

    def check(self, name: str, value: Any) -> Any:
        require_integer(name, value, self.low, self.high)
        return value if type(now(value)) is int else expression("int({0})", value)


class Positive(Kind):
    """A number, of which 0 is the same as None."""

    schema = "float"

    def check(self, name: str, value: Any) -> Any:
        is_off = isinstance(value, numbers.Real) and value == 0
        return None if is_off else positive(name, value)


class Boolean(Kind):
    schema = "bool"

    def __init__(self, default: bool | None = None) -> None:
        self.default = default

    def check(self, name: str, value: Any) -> Any:
        is_numpy_bool = type(value).__name__ in ("bool", "bool_")
        if not (isinstance(value, numbers.Integral) or is_numpy_bool) or value not in (0, 1):
            raise UsageError(f"{name} must be True or False, not {_spelt(value)}")
        return bool(value)

    def to_schema(self, value: Any) -> Any:
        return bool(value) if isinstance(value, int) and value in (0, 1) else value


class BooleanOrTensor(Kind):
    """True for the operator to make a tensor itself."""

    def __init__(self, schema: str = "bool|Tensor") -> None:
        self.schema = schema

    def check(self, name: str, value: Any) -> Any:
        if not isinstance(value, bool | Spec):
            raise UsageError(f"{name} must be True or a torch tensor, not {_spelt(value)}")
        return value or None


class SecondResult(BooleanOrTensor):
    """Asks for a result beside `out`, or is the tensor to write it to."""

    def __init__(self) -> None:
        super().__init__("bool")


class Factor(Kind):
    """A number, or float32 on the GPU. The field that it fills says how many of those."""

    schema, numbers_vary = "float|Tensor", True

    def __init__(self, default: float | None = None) -> None:
        self.default = default

    def check(self, name: str, value: Any) -> Any:
        if isinstance(value, Spec) or (is_number(value) and -_FLOAT32_MAX < value < _FLOAT32_MAX):
            return value
        raise UsageError(f"{name} must be a finite number or a tensor, not {_spelt(value)}")


class Choice(Kind):
    """What a `Literal` of strings stands for."""

    schema = "str"

    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def check(self, name: str, value: Any) -> Any:
        require_known([value if isinstance(value, str) else _spelt(value)], self.choices, name)
        return value


class ElementType(Kind):
    """A dtype in any spelling. The plan sees its name."""

    schema = "ScalarType"

    def check(self, name: str, value: Any) -> Any:
        if dtype := find_dtype(value):
            return dtype.name
        raise UsageError(f"{name} must be a dtype, not {_spelt(value)}")


@dataclass(frozen=True)
class Feature:
    """Marks an option that is compiled in only where it is used.

    Args:
        tag: Its type in the kernel's `With<...>`.
        field: Its name in a manifest; by default the option's.
    """

    tag: str
    field: str = ""


Tensor = Annotated[TorchTensor, Kind()]
DType = Annotated[TorchDType, ElementType()]
Flag = Annotated[bool, Boolean()]
Scale = Annotated[float | TorchTensor, Factor(1.0)]
Pdl = Annotated[bool, Boolean(True)]
Out = Annotated[TorchTensor, Destination()]
Outs = Annotated[tuple[TorchTensor, ...], Destination()]


class Parameter(NamedTuple):
    kind: Kind
    feature: Feature | None
    required: bool
    positional: bool


def read_table(function: Callable[..., Any]) -> dict[str, Parameter]:
    """Return an operator's parameters in the order of its schema, where the required come first."""
    table: dict[str, Parameter] = {}
    for name, it in inspect.signature(function).parameters.items():
        if it.kind is it.VAR_KEYWORD:
            (options,) = get_args(it.annotation)
            rows: Mapping[str, Any] = options.__annotations__
            table |= {option: _parameter(row, False, False) for option, row in rows.items()}
        else:
            required, positional = it.default is it.empty, it.kind is not it.KEYWORD_ONLY
            table[name] = _parameter(it.annotation, required, positional)
    return dict(sorted(table.items(), key=lambda row: not row[1].required))


def _parameter(annotation: Any, required: bool, positional: bool) -> Parameter:
    notes = list(_notes(annotation))
    *_, kind = (it for it in notes if isinstance(it, Kind))
    feature = next((it for it in notes if isinstance(it, Feature)), None)
    return Parameter(kind, feature, required, positional)


def _notes(annotation: Any) -> Iterator[object]:
    """Yield what is attached to a type and to the types inside it, the outermost last."""
    if get_origin(annotation) is Literal:
        yield Choice(*get_args(annotation))
    elif get_origin(annotation) is Annotated:
        yield from _notes(annotation.__origin__)
        yield from annotation.__metadata__
    else:
        for inner in get_args(annotation):
            yield from _notes(inner)


def require_tensor(name: str, value: Any) -> Spec:
    if not isinstance(value, Spec):
        raise UsageError(f"{name} must be a torch tensor, not {type_name(value)}")
    return value


def type_name(value: Any) -> str:
    if type(value) is tuple:  # which a list has become too
        return f"a sequence of {len(value)}"
    return "Tensor" if isinstance(value, Spec) else type(now(value)).__name__


def _spelt(value: Any) -> str:
    return repr(value) if isinstance(value, str | numbers.Real) else type_name(value)

"""Operator: all that an operator states about itself, for calls and for the build step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from ...errors import UsageError, did_you_mean
from .checks import switch
from .kinds import Parameter, SecondResult, read_table
from .model import ModelShard
from .shipped import DEFAULT_ARCH, Build
from .specs import Spec

if TYPE_CHECKING:
    from .planning import Call

Function = TypeVar("Function", bound=Callable[..., Any])

Problem = Mapping[str, Any]
"""All that chooses a variant: a manifest's row, or the same fields of a call. A chooser also finds
"features" in it: the tags of the table's features that are on."""

OPERATORS: dict[str, "Operator"] = {}
"""By name, those that have been imported."""


class Result(NamedTuple):
    """One of the tensors that a call returns."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    row_stride: int | None = None  # for one whose rows are padded


def out_dtype_of(call: "Call", default: str) -> str:
    """Return the dtype that a call asks for, by `out_dtype` or by that of `out`."""
    out = call.out[0] if isinstance(call.out, tuple) and call.out else call.out
    return call.out_dtype or (out.dtype if isinstance(out, Spec) else default)


@dataclass(eq=False, kw_only=True)
class Operator:
    """Its `declare` decorates the public function, which is only a signature and a docstring.

    Args:
        plan: Checks a call and states its launches. It runs once for each kind of call.
        results: The shape function. It sees the arguments as `plan` does, but only the shapes and
            dtypes of tensors, and while torch.compile traces nothing has been checked yet.
        candidates: The variants that can serve a problem on an architecture, the best first.
        variants: All that a manifest's row can need, if that is not just its candidates.
        fields: What a manifest's row may have beside the table's features.
        required: What it must have.
        for_model: The rows that a model needs.
        returns: The tuple type that holds several results.
        wrap: Makes the public function out of the plain one, where it does more than launch.
    """

    plan: Callable[["Call"], None]
    results: Callable[[Any], list[Result]] = lambda _: []
    candidates: Callable[[Problem, str], Sequence[Build]]
    variants: Callable[[Problem, str], Iterable[Build]] | None = None
    fields: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    for_model: Callable[[ModelShard], Iterable[Problem]] = lambda _: ()
    returns: type = tuple
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function

    declared: Callable[..., Any] = field(init=False)
    name: str = field(init=False)
    table: dict[str, Parameter] = field(init=False)

    def declare(self, function: Function) -> Function:
        self.declared, self.name, self.table = function, function.__name__, read_table(function)
        self.positional = [name for name, it in self.table.items() if it.positional]
        seconds = (name for name, it in self.table.items() if isinstance(it.kind, SecondResult))
        self.second_result = next(seconds, "")
        self.features = {
            name: it.feature for name, it in self.table.items() if it.feature is not None
        }
        switches = (it.field or name for name, it in self.features.items())
        self.fields = tuple(dict.fromkeys((*self.required, *self.fields, *switches)))
        OPERATORS[self.name] = self
        return cast(Function, self)

    @cached_property
    def function(self) -> Callable[..., Any]:
        """The public function. Making it imports torch, and defines the custom ops."""
        from .eager import public_function

        return public_function(self)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.function(*args, **options)

    def bind(self, args: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name."""
        if len(args) > len(self.positional):
            raise UsageError(
                f"{self.name} takes only {', '.join(self.positional)} by position, "
                f"and got {len(args)} arguments so"
            )
        named = {self.positional[place]: value for place, value in enumerate(args)}
        for name, value in options.items():
            if name not in self.table:
                raise UsageError(
                    f"{self.name} has no keyword {name}{did_you_mean(name, self.table)}"
                )
            if name in named:
                raise UsageError(f"{self.name} got {name} both by position and by name")
            named[name] = value
        return named

    def choose(self, problem: Problem, arch: str) -> Build:
        """Return the best variant for a problem, or raise UsageError if there is none."""
        return self.choices(problem, arch)[0]

    def choices(self, problem: Problem, arch: str) -> list[Build]:
        """Like `choose`, and return the other variants that could serve it too."""
        builds = self.candidates(self._with_features(problem), arch)
        if usable := [build for build in builds if build.kernel.archs.include(arch)]:
            return usable
        raise UsageError(f"{self.name} needs {builds[0].kernel.archs.description}, not {arch}")

    def builds(self, row: Problem, arch: str = DEFAULT_ARCH) -> list[Build]:
        """Return all that a manifest's row can need, even of kernels that lack that target."""
        builds = (self.variants or self.candidates)(self._with_features(row), arch)
        return list({(it.kernel, *it.params.items()): it for it in builds}.values())

    def _with_features(self, problem: Problem) -> Problem:
        fields = {it.field or name: it.tag for name, it in self.features.items()}
        tags = {tag for name, tag in fields.items() if switch(name, problem.get(name))}
        return {**problem, "features": frozenset(tags)}

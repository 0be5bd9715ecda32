"""Makes an operator a `torch.library` custom op. Only traced calls go through that op."""

from collections.abc import Callable
from operator import index
from typing import Any

import torch

from ...errors import UsageError
from .capture import dtype_name
from .declaration import Operator, Result
from .scratch import own_scratch
from .specs import Spec

_LIBRARY = torch.library.Library("jitcache", "FRAGMENT")
_AS_TENSOR, _AS_PAIR = "_tensor", "_pair"

_INTEGERS = (int, torch.SymInt)

# What each type of a schema takes, and what to call that. Values are checked when the graph runs.
_TAKES: dict[str, tuple[tuple[type, ...], str]] = {
    "Tensor": ((torch.Tensor,), "a torch tensor"),
    "int": (_INTEGERS, "an integer"),
    "SymInt": (_INTEGERS, "an integer"),
    "float": ((float, torch.SymFloat, *_INTEGERS), "a number"),
    "bool": ((bool,), "True or False"),
    "str": ((str,), "a string"),
    "ScalarType": ((torch.dtype,), "a torch.dtype"),
}


class _Arguments:
    """What a shape function sees of a traced call. Dynamo cannot trace a SimpleNamespace."""

    def __init__(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)


class CustomOp:
    """Defines `torch.ops.jitcache.<name>.into`, which fills a list of results, and `.default`,
    which makes them. An operator that writes to an input has no `.default`.
    """

    def __init__(self, operator: Operator, function: Callable[..., Any]) -> None:
        self._operator, self._function = operator, function
        self._types: dict[str, str] = {}  # of the schema's parameters
        spelt = []
        for name, (kind, _, required, _) in operator.table.items():
            types = kind.schema.split("|") if kind.schema else []
            for type_, own in zip(types, (name, name + _AS_TENSOR), strict=False):
                self._types[own] = type_
                always = required and len(types) == 1  # of two, a call gives only one
                spelt.append(f"{type_} {own}" if always else f"{type_}? {own}=None")
        for name, (kind, *_) in operator.table.items():
            if kind.pair_schema:
                self._types[name + _AS_PAIR] = kind.pair_schema
                spelt.append(f"{kind.pair_schema}? {name}{_AS_PAIR}=None")
        name, listed = operator.name, ", ".join(spelt)

        filling = f"(Tensor(z!)[] results, {listed}) -> ()"
        self._into = _define(f"{name}.into", filling, self._fill_around_inductor)
        self._opaque = _define(f"_{name}", filling, self._fill, lambda *_: None)
        self._default = None
        if "!" not in listed:
            self._default = _define(name, f"({listed}) -> Tensor[]", self._make, self._allocate)

    def trace(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Trace a call of the public function."""
        arguments, second = self._operator.bind(args, options), self._operator.second_result
        out = arguments.pop("out", None)
        given = dict(enumerate([] if out is None else _as_tensors("out", out)))
        if isinstance(arguments.get(second), torch.Tensor):
            given[1], arguments[second] = arguments[second], True
        values = self._flatten(arguments)
        if self._default is not None and not given:
            return self._joined(self._default(*values))
        made = dict(enumerate(self._allocate(*values))) if second or not given else {}
        results = list({**made, **given}.values())
        self._into(results, *values)
        return self._joined(results)

    def _flatten(self, arguments: dict[str, Any]) -> list[Any]:
        """Return the schema's values."""
        flat: dict[str, Any] = {}
        for name, (kind, _, required, _) in self._operator.table.items():
            value = arguments.get(name)
            if value is None and required:
                raise UsageError(f"{self._operator.name} needs the argument {name}")
            if isinstance(value, torch.Tensor) and name + _AS_TENSOR in self._types:
                flat[name + _AS_TENSOR] = value
            elif isinstance(value, (tuple, list)) and kind.pair_schema:
                flat[name + _AS_PAIR] = _as_type(name, kind.pair_schema, kind.to_schema(value))
            elif value is not None:
                flat[name] = _as_type(name, self._types[name], kind.to_schema(value))
        return [flat.get(name) for name in self._types]

    def _restore(self, values: tuple[Any, ...]) -> dict[str, Any]:
        """Return the public function's arguments, from the schema's values."""
        arguments = {}
        for own, value in zip(self._types, values, strict=False):
            if value is not None:
                name = _parameter_of(own)
                arguments[name] = self._operator.table[name].kind.from_schema(value)
        return arguments

    def _allocate(self, *values: Any) -> list[torch.Tensor]:
        """The shape function: returns uninitialised results."""
        call = {name: it.kind.default for name, it in self._operator.table.items()}
        for own, value in zip(self._types, values, strict=False):
            name = _parameter_of(own)
            if isinstance(value, list):
                members = [_described(name, it) for it in value]
                call[name] = self._operator.table[name].kind.from_schema(members)
            elif value is not None:
                call[name] = _described(name, value)
        like = values[0][0] if isinstance(values[0], list) else values[0]
        return [_empty(like, it) for it in self._operator.results(_Arguments(call))]

    def _make(self, *values: Any) -> list[torch.Tensor]:
        results = self._allocate(*values)
        self._fill(results, *values)
        return results

    def _fill_around_inductor(self, results: list[torch.Tensor], *values: Any) -> None:
        """Inductor loses the dynamic offset of a view that a custom op writes to.

        So such a result goes through a copy. A cache is too large for that, and is made static.
        """
        for type_, value in zip(self._types.values(), values, strict=False):
            for cache in filter(_has_dynamic_offset, value if "!" in type_ else ()):
                for number in (*cache.shape, *cache.stride(), cache.storage_offset()):
                    index(number)
        targets = [it.clone() if _has_dynamic_offset(it) else it for it in results]
        self._opaque(targets, *values)
        for result, target in zip(results, targets, strict=True):
            if target is not result:
                result.copy_(target)

    def _fill(self, results: list[torch.Tensor], *values: Any) -> None:
        arguments = self._restore(values)
        if second := self._operator.second_result:
            arguments.update(zip(("out", second), [*results, None], strict=False))
        elif results:
            arguments["out"] = self._joined(results)
        with own_scratch():
            self._function(**arguments)

    def _joined(self, tensors: list[torch.Tensor]) -> Any:
        if len(tensors) == 1:
            return tensors[0]
        returns = self._operator.returns
        return tuple(tensors) if returns is tuple else returns(*tensors)


def _parameter_of(own: str) -> str:
    """Return the table's name for one of a schema's parameters."""
    return own.removesuffix(_AS_TENSOR).removesuffix(_AS_PAIR)


def _define(name: str, signature: str, run: Any, fake: Any = None) -> Any:
    """With no `fake`, the compiler traces through `run`."""
    _LIBRARY.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        torch.library.register_fake(f"jitcache::{name}", fake, lib=_LIBRARY)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.jitcache, packet), overload or "default")


def _as_type(name: str, type_: str, value: Any) -> Any:
    """Return the value for a parameter of this type, or raise where the dispatcher would."""
    if type_.startswith("Tensor") and type_.endswith("[]"):
        return _as_tensors(name, value)
    element, bracket, _ = type_.partition("[")
    takes, description = _TAKES[element]
    for it in value if bracket and isinstance(value, (tuple, list)) else [value]:
        if not isinstance(it, takes) or (isinstance(it, bool) and element != "bool"):
            raise UsageError(f"in a traced call {name} must be {description}, not {it!r}")
    return value


def _as_tensors(name: str, value: Any) -> list[torch.Tensor]:
    """A number after a tensor, such as NVFP4's global scale, becomes a tensor."""
    first, *others = value if isinstance(value, (tuple, list)) and len(value) else [value]
    tensors = [_as_type(name, "Tensor", first)]
    for it in others:
        if not isinstance(it, torch.Tensor):
            it = first.new_full((), _as_type(name, "float", it), dtype=torch.float32)
        tensors.append(it)
    return tensors


def _described(name: str, value: Any) -> Any:
    """Return a schema's value as a shape function sees it."""
    if isinstance(value, torch.Tensor):
        return Spec(name, tuple(value.shape), dtype_name(value))
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value


def _empty(like: torch.Tensor, result: Result) -> torch.Tensor:
    shape, dtype = result.shape, getattr(torch, result.dtype)
    if result.row_stride is None:
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty((*shape[:-1], result.row_stride), dtype=dtype)[..., : shape[-1]]


def _has_dynamic_offset(tensor: torch.Tensor) -> bool:
    return isinstance(tensor.storage_offset(), torch.SymInt)

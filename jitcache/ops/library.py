"""Makes an operator a `torch.library` custom op. Only traced calls go through that op."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.compiler import is_dynamo_compiling

from ..errors import UsageError
from .rope import Rope
from .scratch import own_scratch

_LIBRARY = torch.library.Library("jitcache", "FRAGMENT")
_AS_TENSOR = "_tensor"


def is_traced(x: object) -> bool:
    return is_dynamo_compiling() or type(x) is FakeTensor


class CustomOp:
    """Defines `torch.ops.jitcache.<name>.into`, which fills a list of results, and `.default`,
    which makes them. An operator that writes to an input has no `.default`.

    Args:
        function: The operator. It takes its results as `out`.
        required: Its required parameters, as a schema has them. `Tensor[]` is one or a tuple.
        optional: The others' names, by their type. "float|Tensor" gives `x` and `x_tensor`.
        make_results: The shape function: from the op's keywords to its uninitialised results.
        join: What holds several tensors, in the arguments and in the result.
        second: The keyword that takes the second result, if `out` takes only the first.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        required: str,
        optional: Mapping[str, str],
        make_results: Callable[..., list[torch.Tensor]],
        *,
        join: Callable[..., Any] = lambda *tensors: tensors,
        second: str = "",
    ) -> None:
        self._function, self._make_results = function, make_results
        self._join, self._second = join, second
        parameters = required.split(", ")
        for kinds, names in optional.items():
            for name in names.split():
                spelt = zip(kinds.split("|"), (name, name + _AS_TENSOR), strict=False)
                parameters += (f"{kind}? {it}=None" for kind, it in spelt)
        pairs = (parameter.removesuffix("=None").split() for parameter in parameters)
        self._types = {name: kind for kind, name in pairs}
        self._name, listed = function.__name__, ", ".join(parameters)

        filling = f"(Tensor(z!)[] results, {listed}) -> ()"
        self._into = _define(f"{self._name}.into", filling, self._fill_around_inductor)
        self._opaque = _define(f"_{self._name}", filling, self._fill, lambda *_: None)
        self._default = None
        if "!" not in required:
            self._default = _define(self._name, f"({listed}) -> Tensor[]", self._make, self._shapes)

    def __call__(self, out: Any, **arguments: Any) -> Any:
        """Trace a call that has the operator's own arguments."""
        given = dict(enumerate([] if out is None else _as_tensors(out)))
        if isinstance(arguments.get(self._second), torch.Tensor):
            given[1], arguments[self._second] = arguments[self._second], True
        values = self._flatten(arguments)
        if self._default is not None and not given:
            return self._joined(self._default(*values))
        made = dict(enumerate(self._shapes(*values))) if self._second or not given else {}
        results = list({**made, **given}.values())
        self._into(results, *values)
        return self._joined(results)

    def _flatten(self, arguments: dict[str, Any]) -> list[Any]:
        flat: dict[str, Any] = {}
        for name, value in arguments.items():
            if name not in self._types:
                raise UsageError(f"{self._name} has no keyword {name}")
            if isinstance(value, torch.Tensor) and name + _AS_TENSOR in self._types:
                flat[name + _AS_TENSOR] = value
            elif value is not None and self._types[name].startswith(("Tensor[]", "Tensor(a!)[]")):
                flat[name] = _as_tensors(value)
            elif self._types[name] == "ScalarType?" and isinstance(value, str):
                raise UsageError(f"in a traced call {name} must be a torch.dtype, not {value!r}")
            else:
                flat[name] = value.text if isinstance(value, Rope) else value
        return [flat.get(name) for name in self._types]

    def _shapes(self, *values: Any) -> list[torch.Tensor]:
        named = dict(zip(self._types, [*values, *[None] * len(self._types)], strict=False))
        return self._make_results(**named)

    def _make(self, *values: Any) -> list[torch.Tensor]:
        results = self._shapes(*values)
        self._fill(results, *values)
        return results

    def _fill_around_inductor(self, results: list[torch.Tensor], *values: Any) -> None:
        """Inductor loses the dynamic offset of a view that a custom op writes to.

        So such a result goes through a copy. A cache is too large for that, and is made static.
        """
        for kind, value in zip(self._types.values(), values, strict=False):
            for cache in filter(_has_dynamic_offset, value if "!" in kind else ()):
                for number in (*cache.shape, *cache.stride(), cache.storage_offset()):
                    operator.index(number)
        targets = [it.clone() if _has_dynamic_offset(it) else it for it in results]
        self._opaque(targets, *values)
        for result, target in zip(results, targets, strict=True):
            if target is not result:
                result.copy_(target)

    def _fill(self, results: list[torch.Tensor], *values: Any) -> None:
        arguments = {
            name.removesuffix(_AS_TENSOR): self._restored(name, value)
            for name, value in zip(self._types, values, strict=False)
            if value is not None
        }
        if self._second:
            arguments.update(zip(("out", self._second), [*results, None], strict=False))
        else:
            arguments["out"] = self._joined(results)
        with own_scratch():
            self._function(**arguments)

    def _restored(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return self._joined(value) if "Tensor" in self._types[name] else tuple(value)
        return Rope.from_text(value) if name == "rope" else value

    def _joined(self, tensors: list[torch.Tensor]) -> Any:
        return tensors[0] if len(tensors) == 1 else self._join(*tensors)


def _define(name: str, signature: str, run: Any, fake: Any = None) -> Any:
    """With no `fake`, the compiler traces through `run`."""
    _LIBRARY.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        torch.library.register_fake(f"jitcache::{name}", fake, lib=_LIBRARY)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.jitcache, packet), overload or "default")


def _has_dynamic_offset(tensor: torch.Tensor) -> bool:
    return isinstance(tensor.storage_offset(), torch.SymInt)


def _as_tensors(value: Any) -> list[torch.Tensor]:
    """A number in a tuple, such as NVFP4's global scale, becomes a tensor."""
    parts = list(value) if isinstance(value, tuple | list) else [value]
    return [
        it if isinstance(it, torch.Tensor) else parts[0].new_full((), it, dtype=torch.float32)
        for it in parts
    ]

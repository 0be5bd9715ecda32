"""Turns a call's arguments into Specs and Symbols, and guards all else about them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...cache.registry import default_registry
from ...errors import UsageError
from ...runtime import torch_internals
from .checks import is_number
from .codegen import Plan, Writer
from .declaration import Operator
from .kinds import Kind
from .specs import Spec
from .symbols import Action, Extent, Size, Symbol, expression

_ABSENT = object()


class Capture:
    """The arguments of the call that is being planned, checked against the operator's table."""

    def __init__(self, operator: Operator, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._structure: list[Symbol] = []  # types, lengths and constants, which are guarded first
        self._branches: list[Symbol] = []  # those that checks and the plan take
        self._tensors: dict[int, Spec] = {}  # by id
        self._shapes: list[list[Any]] = []
        self._registry = default_registry()

        positional = Symbol("args", (), args, self._branches)
        keywords = Symbol("options", (), options, self._branches)
        self._expect("len({0}) == {1}", keywords, len(options))
        self._expect("len({0}) == {1}", positional, len(args))
        sources = operator.bind(
            [expression("{0}[{1}]", positional, place) for place in range(len(args))],
            {name: expression("{0}.get({1}, {2})", keywords, name, _ABSENT) for name in options},
        )
        self.arguments: dict[str, Any] = {}
        for name, (kind, _, required, _) in operator.table.items():
            if required and name not in sources:
                raise UsageError(f"{operator.name} needs the argument {name}")
            value = self._read(name, kind, sources[name]) if name in sources else None
            is_absent = value is None and not required
            self.arguments[name] = kind.default if is_absent else kind.check(name, value)
        self.device = next(map(_device_of, self._tensors.values()), -1)
        """The first tensor's GPU, or -1."""

    def require_one_gpu(self) -> None:
        first, *_ = specs = self._tensors.values()
        for spec in specs:
            if (device := _device_of(spec)) < 0:
                raise UsageError(f"{spec.name} must be on a GPU")
            if device != self.device:
                raise UsageError(
                    f"{spec.name} is on cuda:{device}, and {first.name} on cuda:{self.device}"
                )

    def require_each_time(self, condition: Callable[[], bool]) -> None:
        """Guard the plan by something that is no argument."""
        self._branches.append(Action(condition))

    def write_guards(self, writer: Writer) -> None:
        for condition in self._structure:
            writer.guard(condition)
        specs = self._tensors.values()
        guards = torch_internals.TensorGuards(
            *(spec.tensor.value for spec in specs),
            dynamic_dims_sizes=[_fixed(spec.shape) for spec in specs],
            dynamic_dims_strides=[_fixed(spec.strides) for spec in specs],
        )
        listed = ", ".join(["{}"] * len(specs))
        tensors = (spec.tensor for spec in specs)
        writer.line(f"if not {{}}({listed}): return None", guards.check, *tensors)
        for condition in self._branches:
            writer.guard(condition)
        writer.line("if {}() is not {}: return None", default_registry, self._registry)
        writer.line(
            "if {0}() != {1}: return {2}({1}, plan, args, options)",
            *(torch_internals.current_device, self.device, _run_on),
        )

    def release(self) -> None:
        """Break the Symbols' reference cycles, which would keep the call's tensors allocated."""
        for cyclic in (self._branches, *self._shapes):
            cyclic.clear()

    def _expect(self, template: str, *operands: Any) -> None:
        self._structure.append(expression(template, *operands))

    def _read(self, name: str, kind: Kind, source: Symbol) -> Any:
        value = source.value
        if isinstance(value, torch.Tensor) and (value.is_cuda or not kind.host_data):
            return self._read_tensor(name, source)
        if value is None or isinstance(value, bool):
            self._expect("{0} is {1}", source, value)
            return value
        is_variable = kind.host_data or (kind.numbers_vary and is_number(value))
        if not is_variable and not isinstance(value, tuple | list):
            self._expect_equal(source)
            return value
        self._expect("type({0}) is {1}", source, type(value))
        if isinstance(value, torch.Tensor):
            self._expect("not {0}.is_cuda", source)
        if is_variable:
            return source
        self._expect("len({0}) == {1}", source, len(value))
        names = [*(part.format(name) for part in kind.parts), *[name] * len(value)]
        members = [
            self._read(names[place], kind, expression("{0}[{1}]", source, place))
            for place in range(len(value))
        ]
        return getattr(value, "_make", tuple)(members)

    def _expect_equal(self, source: Symbol) -> None:
        """True is equal to 1, so the type counts too."""
        template = "type({0}) is {2} and {0} == {1}"
        if type(source.value) is not int:  # comparing a Rope, for one, is slow
            template = "{0} is {1} or " + template
        operands = (source, source.value, type(source.value))
        self._structure.append(Symbol(template, operands, True, self._branches))

    def _read_tensor(self, name: str, source: Symbol) -> Spec:
        tensor = source.value
        if known := self._tensors.get(id(tensor)):  # torch's guards take each tensor only once
            self._expect("{0} is {1}", source, known.tensor)
            return replace(known, name=name)
        if not _has_plain_memory(tensor):
            raise UsageError(f"{name} must be a strided tensor that holds its own values")
        extents = expression("{0}.stride()", source)
        strides: list[Any] = [Extent(extents, axis) for axis in range(tensor.dim())]
        sizes: list[Any] = []
        sizes += [Size(source, axis, sizes, strides) for axis in range(tensor.dim())]
        self._shapes.append(sizes)
        address = expression("{0}.data_ptr()", source)
        spec = Spec(name, tuple(sizes), dtype_name(tensor), tuple(strides), address, source)
        self._tensors[id(tensor)] = spec
        return spec


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _has_plain_memory(tensor: torch.Tensor) -> bool:
    """Not so for sparse and nested tensors, lazy negations, and wrappers such as DTensor."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        return False
    try:
        return bool(tensor.data_ptr() or tensor.is_meta or not tensor.numel())
    except RuntimeError:
        return False


def _device_of(spec: Spec) -> int:
    tensor: torch.Tensor = spec.tensor.value
    return tensor.get_device() if tensor.is_cuda else -1


def _fixed(extents: tuple[Any, ...]) -> list[int | None]:
    return [None if extent.varies else extent.value for extent in extents]


def _run_on(device: int, plan: Plan, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    with torch.cuda.device(device):
        return plan(args, options)

"""Remembers an operator's plans, so that a call with known shapes checks nothing in Python."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, Generic, TypeVar

import torch
from torch._C._dynamo.guards import TensorGuards

from ..errors import UsageError
from ..recording import forget_on_start
from ..registry import Registry, default_registry
from .tensors import Spec

Plan = TypeVar("Plan")

_absent: list[torch.Tensor] = []


def absent() -> torch.Tensor:
    """Return a new stand-in, at address 0, for one optional tensor of an operator."""
    _absent.append(torch.empty(0, device="cpu"))
    return _absent[-1]


class PlanCache(Generic[Plan]):
    """Calls `make(options, *specs)` once for each set of shapes, strides, dtypes and devices.

    A model's layers mostly repeat the call before. torch.compile's own guards recognise that at a
    third of the cost of reading the tensors' attributes.
    """

    def __init__(self, make: Callable[..., Plan], *names: str) -> None:
        @lru_cache(maxsize=1024)
        def plan(registry: Registry, options: Hashable, *facts: Any) -> Plan:
            named = zip(names, facts, strict=True)
            return make(options, *(it and Spec(name, tuple(it[0]), *it[1:]) for name, it in named))

        self._plan, self._names = plan, names
        self._latest: tuple[Any, ...] = (None,) * 4
        forget_on_start(self)

    def _forget(self) -> None:
        self._plan.cache_clear()
        self._latest = (None,) * 4

    def get(self, options: Hashable, tensors: tuple[torch.Tensor, ...]) -> Plan:
        plan: Plan
        registry, same_options, same_tensors, plan = self._latest
        if registry is default_registry() and options == same_options and same_tensors(*tensors):
            return plan
        registry = default_registry()
        plan = self._plan(registry, options, *map(_facts, self._names, tensors))
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._latest = (registry, options, guards.check, plan)
        return plan


def _facts(name: str, tensor: torch.Tensor) -> tuple[Any, ...] | None:
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    device = tensor.get_device()
    if device < 0 and any(tensor is stand_in for stand_in in _absent):
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, device

"""Remembers an operator's plans, so that a call with known shapes checks nothing in Python."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, Generic, TypeVar

import torch
from torch._C._dynamo.guards import TensorGuards

from ..cache.recording import forget_on_start
from ..cache.registry import Registry, default_registry
from ..errors import UsageError
from .tensors import Spec, describe

Plan = TypeVar("Plan")

_MOST_OPTIONS = 256

_absent: dict[int, torch.Tensor] = {}


def absent() -> torch.Tensor:
    """Return a new stand-in, at address 0, for one optional tensor of an operator."""
    stand_in = torch.empty(0, device="cpu")
    return _absent.setdefault(id(stand_in), stand_in)


class PlanCache(Generic[Plan]):
    """Calls `make(options, *specs)` once for each set of shapes, strides, dtypes and devices.

    A model's layers mostly repeat the call before. torch.compile's own guards recognise that at a
    third of the cost of reading the tensors' attributes. A call may leave out the last tensors.
    """

    def __init__(self, make: Callable[..., Plan], *names: str) -> None:
        @lru_cache(maxsize=1024)
        def plan(registry: Registry, options: Hashable, *specs: Spec | None) -> Plan:
            return make(options, *specs)

        self._plan, self._names = plan, names
        self._stand_ins = [absent() for _ in names]
        self._latest: dict[Hashable, tuple[Registry, int, Callable[..., bool], Plan]] = {}
        forget_on_start(self)

    def _forget(self) -> None:
        self._plan.cache_clear()
        self._latest.clear()

    def complete(self, *given: Any) -> tuple[torch.Tensor, ...]:
        """Return these tensors, one for each name, with stand-ins for those that are None."""
        return tuple([b if a is None else a for a, b in zip(given, self._stand_ins, strict=True)])

    def get(self, options: Hashable, tensors: tuple[torch.Tensor, ...]) -> Plan:
        try:
            registry, count, same_tensors, plan = self._latest[options]
            if registry is default_registry() and count == len(tensors) and same_tensors(*tensors):
                return plan
        except KeyError:
            if len(self._latest) >= _MOST_OPTIONS:
                self._latest.clear()
        except TypeError as error:
            raise UsageError(f"an option has the wrong type ({error}): {options}") from None
        registry = default_registry()
        plan = self._plan(registry, options, *map(_spec_of, self._names, tensors))
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._latest[options] = (registry, len(tensors), guards.check, plan)
        return plan


def _spec_of(name: str, tensor: torch.Tensor) -> Spec | None:
    return None if id(tensor) in _absent else describe(name, tensor)

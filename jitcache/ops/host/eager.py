"""An operator's public function: it finds a plan that takes the call, or else makes one."""

import struct
import threading
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

from torch.compiler import is_dynamo_compiling

from ...cache.recording import forget_on_start
from ...errors import UsageError
from ...runtime.torch_internals import is_fake
from .codegen import Plan
from .custom_ops import CustomOp
from .declaration import Operator
from .planning import Call

_MAX_PLANS = 256


class _ThreadPlans(threading.local):
    """A plan packs into buffers of its own, so each thread has its own plans."""

    def __init__(self) -> None:
        self.latest: Plan = lambda args, options: None
        self.others: list[Plan] = []  # the most recently used first


class _PlanCache:
    def __init__(self, operator: Operator) -> None:
        self._operator, self.plans = operator, _ThreadPlans()
        forget_on_start(self)

    def _forget(self) -> None:
        self.plans = _ThreadPlans()

    def run_another(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Run the call with an earlier plan than the latest, or return None if none takes it."""
        plans = self.plans
        others = plans.others
        for plan in others:
            result = plan(args, options)
            if result is not None:
                others.remove(plan)
                others.insert(0, plans.latest)
                plans.latest = plan
                return result
        return None

    def run_new(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        plans, call = self.plans, Call(self._operator, args, options)
        self._operator.plan(call)
        plan = call.finish()
        plans.others = [plans.latest, *plans.others[: _MAX_PLANS - 2]]
        plans.latest = plan
        result = plan(args, options)
        if result is None:
            raise UsageError(f"{self._operator.name}'s arguments changed during the call")
        return result


def public_function(operator: Operator) -> Callable[..., Any]:
    cache = _PlanCache(operator)

    def call(*args: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            return custom_op.trace(args, options)
        try:
            result = cache.plans.latest(args, options)
            if result is None:
                result = cache.run_another(args, options)
            if result is not None:
                return result
            if any(map(_holds_fake, (*args, *options.values()))):
                return custom_op.trace(args, options)
            return cache.run_new(args, options)
        except struct.error as error:
            raise UsageError(f"{operator.name}'s tensors are too large: {error}") from None

    # Profilers and torch.compile tell functions apart by their code.
    call.__code__ = call.__code__.replace(co_name=operator.name, co_qualname=operator.name)
    custom_op = CustomOp(operator, call)
    wrap = operator.wrap if "out" in operator.table else _without_result
    function = update_wrapper(wrap(call), operator.declared)
    function.__module__ = "jitcache.ops"
    return function


def _without_result(call: Callable[..., Any]) -> Callable[..., None]:
    """A plan with no result returns an empty tuple, since None says that it did not run."""

    def function(*args: Any, **options: Any) -> None:
        call(*args, **options)

    return function


def _holds_fake(value: Any) -> bool:
    return any(map(is_fake, value)) if isinstance(value, tuple | list) else is_fake(value)

"""`moe` for the engines' adapters where there is no GPU."""

import torch

from jitcache import UsageError, ops
from support import moe_reference

_OPERATOR = ops.moe


def rehearse(*args, **options):
    """Put the call to the real operator, which checks the device last."""
    try:
        _OPERATOR(*args, **options)
    except UsageError as error:
        if "must be on a GPU" not in str(error):
            raise


def install(monkeypatch):
    """Let the reference answer the calls that the operator accepts. Return a list of their x."""
    calls = []

    def moe(x, *others, **options):
        rehearse(x, *others, **options)
        calls.append(x)
        return moe_reference.moe(x, *others, **options, dtype=torch.float32).to(x.dtype)

    monkeypatch.setattr(ops, "moe", moe)
    return calls

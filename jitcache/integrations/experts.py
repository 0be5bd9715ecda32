"""What the engines' adapters of `moe` share: a layer's trial, and the warning if it fails."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from .. import ops

_log = logging.getLogger("jitcache")


def try_layer(x: torch.Tensor, projections: Sequence[Any], top_k: int, **options: Any) -> None:
    """Run one token, so that the operator itself raises UsageError if it cannot serve the layer."""
    w_up, w_down = projections
    weights = torch.zeros(1, top_k, dtype=torch.float32, device=x.device)
    ops.moe(x, w_up, w_down, weights, torch.full_like(weights, -1, dtype=torch.int32), **options)


@cache
def report_fallback(reason: str) -> None:
    """Log it once, however many layers have the same reason."""
    _log.warning("jitcache leaves these experts to the engine's own kernels: %s", reason)

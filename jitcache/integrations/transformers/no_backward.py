"""Makes training fail, which would otherwise skip an operator's gradients in silence."""

from typing import Any

import torch

from ...errors import UsageError


def without_backward(out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """Return `out`, tied to the inputs that it was computed from by a step that raises."""
    tied: torch.Tensor = _NoBackward.apply(out, *inputs)  # type: ignore[no-untyped-call]
    return tied


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise UsageError(
            "jitcache's operators have no backward pass: "
            "train with another implementation, and compile under torch.no_grad()"
        )

"""Tells which of `moe`'s activations an experts module computes.

Each model family writes its own gate, clamps and all. So the module's function is run on some
numbers, which cannot be misread as its attributes could be.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import gelu, silu

from ...errors import UsageError

_Gated = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _gpt_oss(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


_GATED: dict[str, _Gated] = {
    "silu": lambda gate, up: silu(gate) * up,
    "gelu_tanh": lambda gate, up: gelu(gate, approximate="tanh") * up,
    "gpt_oss": _gpt_oss,
}


def find_activation(module: Any) -> dict[str, str]:
    """Return `moe`'s keywords for it, or raise UsageError."""
    own = module._apply_gate if module.has_gate else module.act_fn
    function = getattr(module, "act_fn", None)
    if not (isinstance(function, torch.nn.Module) and any(True for _ in function.parameters())):
        for keywords, rows, expected in _probes(module.has_gate):
            if torch.allclose(own(rows), expected, rtol=1e-5, atol=1e-5):
                return keywords
    raise UsageError(f"no operator has the activation of {type(module).__name__}")


def _probes(has_gate: bool) -> list[tuple[dict[str, str], torch.Tensor, torch.Tensor]]:
    """Each has the keywords, the up projection's result, and what they make of it."""
    sizes = torch.tensor([0.3, 1, 2, 3.5, 6.5, 9, 6e4], dtype=torch.float32, device="cpu")
    values = torch.cat([sizes, -sizes])
    if not has_gate:
        return [({"activation": "relu2"}, values[None], values[None].relu().square())]
    gate, up = torch.cartesian_prod(values, values).T[:, None]
    orders = {
        "first": torch.cat([gate, up], -1),
        "second": torch.cat([up, gate], -1),
        "alternating": torch.stack([gate, up], -1).flatten(1),
    }
    return [
        ({"activation": name, "gate": order}, rows.clone(), function(gate, up))
        for name, function in _GATED.items()
        for order, rows in orders.items()
    ]

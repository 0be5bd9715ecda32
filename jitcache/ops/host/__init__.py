"""What every operator's host side is made of. docs/architecture.md says how the parts fit.

Declaring an operator needs no torch: only `eager`, and the modules that it alone uses, import it.
"""

from typing import TYPE_CHECKING, Any

from .declaration import Operator, Problem, Result, out_dtype_of
from .model import AttentionLayer, Latent, ModelShard
from .shipped import Build, ShippedKernel

if TYPE_CHECKING:
    from .planning import Call
else:
    Call = Any

__all__ = [
    "AttentionLayer",
    "Build",
    "Call",
    "Latent",
    "ModelShard",
    "Operator",
    "Problem",
    "Result",
    "ShippedKernel",
    "out_dtype_of",
]

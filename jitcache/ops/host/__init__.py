"""What every operator's host side is made of. docs/architecture.md says how the parts fit.

Declaring an operator needs no torch: only `eager`, and the modules that it alone uses, import it.
"""

from typing import TYPE_CHECKING, Any

from .declaration import ModelShard, Operator, Problem, Result, out_dtype_of
from .shipped import Build, ShippedKernel

if TYPE_CHECKING:
    from .planning import Call
else:
    Call = Any

__all__ = [
    "Build",
    "Call",
    "ModelShard",
    "Operator",
    "Problem",
    "Result",
    "ShippedKernel",
    "out_dtype_of",
]

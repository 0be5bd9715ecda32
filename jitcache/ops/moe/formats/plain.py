"""Weights in the tokens' own dtype, with no scales."""

from collections.abc import Sequence
from typing import Any

from ....errors import UsageError
from ...host import Build, Call, Result
from ...host.checks import DTYPES_16BIT, E4M3
from ...host.specs import Spec
from ..halves import Halves

PART_ROWS = 128  # of W, in one copy


def values_of(operand: Any) -> Spec:
    return operand[0] if isinstance(operand, tuple) else operand  # type: ignore[no-any-return]


class PlainFormat:
    """All that the GEMM asks of a format. The others derive from it, as they do in CUDA.

    An operand is a Spec, or a `container` of Specs whose first member has the values.
    """

    name = "plain"  # in manifests
    container: Any = None
    features: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = (*DTYPES_16BIT, E4M3)  # that the tensor cores may multiply
    token_form = "plain"  # what it multiplies: a TokenForm of kernels_src/moe/layer/dispatch.cu
    widens_weights = False  # in registers, which only wgmma's M side can come from
    l2_promotion = 256  # for W's tiles

    def holds(self, w: object) -> bool:
        return self.container is not None and isinstance(w, self.container)

    def has_members(self, dtypes: Sequence[str], ranks: Sequence[int]) -> bool:
        """Whether a list of such tensors, which is all that a custom op gets, is a `container`."""
        return False

    def model_dtypes(self, dtype: str) -> tuple[str, list[str]]:
        """Return the dtype between a model's two projections, and those that are multiplied."""
        return dtype, [dtype]

    def companions(self, dtype: str) -> list[Build]:
        """Return the variants that `prepare_tokens` can launch."""
        return []

    def check_weights(self, w: Any, dtype: str, halves: Halves) -> int:
        """Check weights whose values have 3 dimensions, for tokens of `dtype`. Return K."""
        values = values_of(w)
        values.require(values.dtype == dtype, "have x's dtype")
        return values.shape[2]

    def fields(self, call: Call, w: Any, halves: Halves) -> dict[str, Any]:
        """Return the values of the GEMM's `Params` that come from the weights' scales."""
        return {}

    # The rest is for tokens that the caller of `grouped_gemm` brings.

    def check_token_type(self, x: Any) -> None:
        """Raise unless tokens of this type go with these weights."""
        if isinstance(x, tuple):
            raise UsageError(f"x is {type(x).__name__}, so w must be too")

    def check_tokens(self, x: Any) -> int:
        """Check tokens whose values have 2 dimensions. Return K."""
        return values_of(x).shape[1]

    def multiplied_dtype(self, x: Any) -> str:
        return values_of(x).dtype

    def result_scales(self, rows: int, features: int, dtype: str) -> list[Result]:
        """Return what a result of this dtype has beside its values."""
        return []

    def prepare_tokens(self, call: Call, x: Any) -> Any:
        """Return the tokens as the GEMM reads them: a Spec, or a BlockFp8 of them."""
        return x

    def token_scale(self, x: Any) -> Spec | float:
        """Return what the prepared tokens are still to be divided by."""
        return 1.0

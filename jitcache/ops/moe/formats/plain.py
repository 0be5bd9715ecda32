"""Weights in the tokens' own dtype, with no scales."""

from collections.abc import Mapping
from typing import Any

from ....errors import UsageError
from ...host import Build, Call, Result
from ...host.checks import DTYPES_16BIT, E4M3
from ...host.specs import Spec


def values_of(operand: Any) -> Spec:
    return operand[0] if isinstance(operand, tuple) else operand  # type: ignore[no-any-return]


class PlainFormat:
    """All that the grouped GEMM asks of a format. The others derive from it, as they do in CUDA.

    An operand is a Spec, or a `container` of Specs whose first member has the values.
    """

    name = "plain"  # in manifests
    container: Any = None
    features: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = (*DTYPES_16BIT, E4M3)  # that the tensor cores may multiply
    widens_weights = False  # in registers, which only wgmma's M side can come from
    gated_multiple = 2  # of a gated W's rows
    l2_promotion = 256  # for W's tiles

    def stores(self, quantization_config: Mapping[str, Any]) -> bool:
        """Whether a model with this Hugging Face config has its experts in this format."""
        return True

    def model_dtypes(self, dtype: str) -> tuple[str, list[str]]:
        """Return the dtype between a model's two projections, and those that are multiplied."""
        return dtype, [dtype]

    def companions(self, dtype: str) -> list[Build]:
        """Return the variants that `prepare_tokens` can launch."""
        return []

    def check_tokens(self, x: Any) -> None:
        """Raise unless tokens of this type go with these weights."""
        if isinstance(x, tuple):
            raise UsageError(f"x is {type(x).__name__}, so w must be too")

    def check(self, x: Any, w: Any) -> None:
        """Check the operands, whose values have 2 and 3 dimensions."""
        x, w = values_of(x), values_of(w)
        w.require(w.dtype == x.dtype, "have x's dtype")
        self.require_channels(x, x.shape[1], w.shape[2])

    @staticmethod
    def require_channels(x: Spec, own_k: int, k: int) -> None:
        x.require(own_k == k and k > 0, f"have w's K of {k}, which must not be 0")
        x.require(k * x.itemsize % 16 == 0, "have rows that are a multiple of 16 bytes")

    def multiplied_dtype(self, x: Any) -> str:
        return values_of(x).dtype

    def result_scales(self, rows: int, features: int, dtype: str) -> list[Result]:
        """Return what a result of this dtype has beside its values."""
        return []

    def prepare_tokens(self, call: Call, x: Any) -> Spec:
        """Return the tokens as the GEMM reads them."""
        return values_of(x)

    def fields(self, call: Call, x: Any, w: Any) -> dict[str, Any]:
        """Return the values of the GEMM's `Params` that depend on the format."""
        scales = ("x_scales", "x_scales_stride", "w_scales", "w_scale_rows", "w_scale_map")
        return dict.fromkeys((*scales, "x_global", "w_global"))

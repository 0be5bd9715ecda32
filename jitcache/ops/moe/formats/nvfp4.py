"""NVFP4: e2m1 values, with an e4m3 scale for each 16 channels and a global scale."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

from ....errors import UsageError
from ...host import Build, Call, Operator, Result
from ...host.checks import E4M3, require_positive
from ...host.kinds import Destination, Factor, Outs, Tensor, require_tensor
from ...host.specs import Spec
from ...host.symbols import ceil_div
from ..halves import Halves
from ..scales import half_scale_fields
from . import quantizer
from .plain import PART_ROWS, values_of
from .widened import ARRANGE, WidenedFormat, arrange

_BLOCK = 16
_PACKED = ("uint8", "float4_e2m1fn_x2")

QUANTIZE = quantizer.quantizer_kernel("jc::gemm::quantize_nvfp4<{dtype}>")


class Nvfp4(NamedTuple):
    """NVFP4: each value stands for itself times its block's scale, over the global scale.

    Libraries disagree on whether the global scale divides or multiplies, so make a checkpoint's
    weights with the method that names its library.
    """

    values: Tensor  # uint8 [..., K / 2], with the even channel in the low half of a byte
    scales: Tensor  # float8_e4m3fn [..., K / 16], not swizzled
    # float32: one, or for weights [experts], or [experts, 2] for the halves of a gated W
    global_scale: float | Tensor

    @classmethod
    def from_compressed_tensors(
        cls, values: Tensor, scales: Tensor, *, weight_global_scale: float | Tensor
    ) -> "Nvfp4":
        """Take weights whose global scale divides. Scales are copied if their rows need padding."""
        if spare := -scales.shape[-1] % 16:
            padded = scales.new_empty(*scales.shape[:-1], scales.shape[-1] + spare)
            scales = padded[..., :-spare].copy_(scales)
        return cls(values, scales, weight_global_scale)

    @classmethod
    def from_modelopt(
        cls, values: Tensor, scales: Tensor, *, weight_scale_2: float | Tensor
    ) -> "Nvfp4":
        """The same for weights whose global scale multiplies."""
        return cls.from_compressed_tensors(values, scales, weight_global_scale=1 / weight_scale_2)


class Nvfp4Format(WidenedFormat):
    """The tokens may be NVFP4 too; those are multiplied as bfloat16."""

    name = "nvfp4"
    container = Nvfp4
    features = ("Nvfp4",)

    def has_members(self, dtypes: Sequence[str], ranks: Sequence[int]) -> bool:
        return len(dtypes) == 3

    def model_dtypes(self, dtype: str) -> tuple[str, list[str]]:
        return dtype, [dtype, "bfloat16"]

    def companions(self, dtype: str) -> list[Build]:
        sources = (False, True) if dtype == "bfloat16" else (False,)
        return [Build(ARRANGE, {"dtype": dtype, "from_nvfp4": it}) for it in sources]

    def check_weights(self, w: Any, dtype: str, halves: Halves) -> int:
        k = _check_operand(w)
        w.scales.require_aligned_rows()
        half_scale_fields(w.global_scale, w.values.shape[0], halves)
        return k

    def fields(self, call: Call, w: Any, halves: Halves) -> dict[str, Any]:
        return {
            "w_scale_map": call.tensor_map(halves.view(w.scales), PART_ROWS, slab_bytes=16),
            "w_global": half_scale_fields(w.global_scale, w.values.shape[0], halves),
        }

    def check_token_type(self, x: Any) -> None:
        if isinstance(x, tuple) and not isinstance(x, Nvfp4):
            raise UsageError(f"Nvfp4 weights take 16-bit or Nvfp4 tokens, not {type(x).__name__}")

    def check_tokens(self, x: Any) -> int:
        return _check_operand(x) if isinstance(x, Nvfp4) else super().check_tokens(x)

    def multiplied_dtype(self, x: Any) -> str:
        return "bfloat16" if isinstance(x, Nvfp4) else values_of(x).dtype

    def prepare_tokens(self, call: Call, x: Any) -> Spec:
        scales: Any = x.scales if isinstance(x, Nvfp4) else None
        return arrange(call, values_of(x), self.multiplied_dtype(x), scales)

    def token_scale(self, x: Any) -> Any:
        return x.global_scale if isinstance(x, Nvfp4) else 1.0


def _check_operand(operand: Any) -> int:
    """Return K."""
    values, scales, global_scale = operand
    name, (*outer, size) = values.name, values.shape
    values.require(
        values.dtype in _PACKED and size % _BLOCK == 0,
        "be uint8 [..., K / 2], with K a multiple of 32",
    )
    require_tensor(f"{name}'s scales", scales).require_shape(E4M3, *outer, 2 * size // _BLOCK)
    scales.require_dense_rows()
    if not isinstance(global_scale, Spec):
        require_positive(f"{name}'s global_scale", global_scale)
    return 2 * size  # type: ignore[no-any-return]


def _results(call: Call) -> list[Result]:
    quantizer.require_matrix(call.x, 2 * _BLOCK)
    *outer, k = call.x.shape
    given = call.out[0] if isinstance(call.out, tuple) and call.out else None
    packed = given.dtype if isinstance(given, Spec) and given.dtype in _PACKED else "uint8"
    padded = ceil_div(k // _BLOCK, 16) * 16  # the 16 bytes of a copy
    return [
        Result("out's values", (*outer, k // 2), packed),
        Result("out's scales", (*outer, k // _BLOCK), E4M3, row_stride=padded),
    ]


def _plan(call: Call) -> None:
    x = call.x
    build = call.choose(dtype=x.dtype)
    if x.rank == 2:
        x.vary(0)
    values, scales = call.results()
    scales.require_dense_rows()
    if not isinstance(call.global_scale, Spec):
        require_positive("global_scale", call.global_scale)
    params = quantizer.fill_params(call, values, scales, call.global_scale)
    kernel = call.load(build)
    call.launch(kernel, params, grid=ceil_div(math.prod(scales.shape), kernel.constants["block"]))


def _with_global_scale(quantize: Callable[..., Any]) -> Callable[..., Nvfp4]:
    """The launch takes the global scale, and the result holds it too."""
    import torch

    def quantize_nvfp4(x: Any, global_scale: Any = None, **options: Any) -> Nvfp4:
        if global_scale is None:
            is_valid = isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)
            global_scale = default_scale(x) if is_valid and x.layout is torch.strided else 1.0
        if isinstance(options.get("out"), (tuple, list)):
            options["out"] = options["out"][:2]
        values, scales = quantize(x, global_scale, **options)
        return Nvfp4(values, scales, global_scale)

    def default_scale(x: torch.Tensor) -> Any:
        largest = torch.linalg.vector_norm(x, math.inf) if x.numel() else x.new_ones(())
        return 448 * 6 / largest.float().clamp(min=1e-12)

    return quantize_nvfp4


@Operator(
    plan=_plan,
    results=_results,
    wrap=_with_global_scale,
    candidates=lambda problem, arch: [Build(QUANTIZE, {"dtype": quantizer.input_dtype(problem)})],
    required=("dtype",),
    for_model=quantizer.rows_for(Nvfp4Format.name),
).declare
def quantize_nvfp4(
    x: Tensor,
    global_scale: Annotated[float | Tensor, Factor()] | None = None,
    *,
    out: Outs | Annotated[Nvfp4, Destination()] | None = None,
) -> Nvfp4:
    """Quantise to NVFP4, with an e4m3 scale for each 16 channels.

    Args:
        x: float16 or bfloat16 tokens `[rows, K]` or weights `[experts, F, K]`. K is a multiple
            of 32.
        global_scale: By default 448 * 6 over x's largest magnitude, which torch works out first.
        out: The values and the scales to write to, such as an earlier result.
    """

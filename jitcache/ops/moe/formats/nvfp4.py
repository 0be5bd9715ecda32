"""NVFP4: e2m1 values, with an e4m3 scale for each 16 channels and a global scale."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

from ....errors import UsageError
from ....runtime.layout import Layout
from ...host import Build, Call, Operator, Result, ShippedKernel
from ...host.checks import DTYPES_16BIT, E4M3, require_positive
from ...host.kinds import Destination, Factor, Outs, Tensor, require_tensor
from ...host.shipped import HOPPER
from ...host.specs import Spec
from ...host.symbols import ceil_div
from ..scales import expert_scale_fields
from . import quantizer
from .plain import PlainFormat, values_of

_BLOCK = 16
_PACKED = ("uint8", "float4_e2m1fn_x2")
_ARRANGED_CHANNELS = 32  # by one thread

QUANTIZE = quantizer.quantizer_kernel("jc::gemm::quantize_nvfp4<{dtype}>")

ARRANGE = ShippedKernel(
    "moe/formats/arrange.cu",
    "jc::gemm::arrange<{dtype}, {from_nvfp4}>",
    HOPPER,
    name="arrange_tokens",
    constants={"block": "jc::gemm::arrange_threads"},
)

ARRANGE_PARAMS = Layout(
    "jc::gemm::ArrangeParams",
    **dict.fromkeys(("x", "scales", "out"), "pointer"),
    x_stride="int64",
    scales_stride="int64",
    rows="int32",
    k="int32",
)


class Nvfp4(NamedTuple):
    """NVFP4: each value stands for itself times its block's scale, over the global scale."""

    values: Tensor  # uint8 [..., K / 2], with the even channel in the low half of a byte
    scales: Tensor  # float8_e4m3fn [..., K / 16]
    global_scale: float | Tensor  # float32: one, or for weights one for each expert


class Nvfp4Format(PlainFormat):
    """The tokens are 16-bit floats, or NVFP4 too; those are multiplied as bfloat16."""

    name = "nvfp4"
    container = Nvfp4
    features = ("Nvfp4",)
    dtypes = DTYPES_16BIT
    widens_weights = True
    l2_promotion = 128

    def stores(self, quantization_config: Mapping[str, Any]) -> bool:
        return bool(quantization_config.get("quant_algo") == "NVFP4")

    def model_dtypes(self, dtype: str) -> tuple[str, list[str]]:
        return dtype, [dtype, "bfloat16"]

    def companions(self, dtype: str) -> list[Build]:
        sources = (False, True) if dtype == "bfloat16" else (False,)
        return [Build(ARRANGE, {"dtype": dtype, "from_nvfp4": it}) for it in sources]

    def check_tokens(self, x: Any) -> None:
        if isinstance(x, tuple) and not isinstance(x, Nvfp4):
            raise UsageError(f"Nvfp4 weights take 16-bit or Nvfp4 tokens, not {type(x).__name__}")

    def check(self, x: Any, w: Any) -> None:
        k = _check_operand("w", w)
        w.scales.require_aligned_rows()
        own_k = _check_operand("x", x) if isinstance(x, Nvfp4) else x.shape[1]
        self.require_channels(values_of(x), own_k, k)

    def multiplied_dtype(self, x: Any) -> str:
        return "bfloat16" if isinstance(x, Nvfp4) else values_of(x).dtype

    def prepare_tokens(self, call: Call, x: Any) -> Spec:
        """A launch writes them in 16 bits, and in the order that the weights are widened in."""
        values, dtype = values_of(x), self.multiplied_dtype(x)
        scales: Any = x.scales if isinstance(x, Nvfp4) else None
        rows, k = values.shape[0], values.shape[1] * (2 if scales else 1)
        width = ceil_div(k, 64) * 64
        arranged = call.allocate(Result("x", (rows, width), dtype))
        kernel = call.load(Build(ARRANGE, {"dtype": dtype, "from_nvfp4": bool(scales)}))
        params = call.fill(
            ARRANGE_PARAMS,
            x=values,
            scales=scales,
            out=arranged,
            x_stride=values.byte_strides[0],
            scales_stride=scales and scales.strides[0],
            rows=rows,
            k=k,
        )
        block_channels = _ARRANGED_CHANNELS * kernel.constants["block"]
        call.launch(kernel, params, grid=ceil_div(rows * width, block_channels))
        return arranged

    def fields(self, call: Call, x: Any, w: Any) -> dict[str, Any]:
        experts = w.values.shape[0]
        x_global: Any = x.global_scale if isinstance(x, Nvfp4) else 1.0
        return super().fields(call, x, w) | {
            "w_scale_map": call.tensor_map(w.scales, rows=128, slab_bytes=16),
            "x_global": expert_scale_fields(x_global, experts),
            "w_global": expert_scale_fields(w.global_scale, experts),
        }


def _check_operand(name: str, operand: Any) -> int:
    """Return K."""
    values, scales, global_scale = operand
    *outer, size = values.shape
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

"""`grouped_gemm`."""

import itertools
import struct
from collections.abc import Sequence
from typing import Any, Literal

import torch

from ...errors import UsageError
from ..library import CustomOp, is_traced
from ..plans import PlanCache
from ..rules import integer, positive
from ..tensors import current_stream, require_aligned
from . import schema
from .config import MOST_EXPERTS
from .formats import BlockFp8, Nvfp4, pack_expert_scale
from .plan import SIZES, Options, Plan, plan_gemm

Sizes = torch.Tensor | Sequence[int]

# kernels_src/gemm/params.cuh
_PARAMS = struct.Struct(f"@512s 7P 96s {SIZES.size}s {4 * MOST_EXPERTS}s 20x")

_NAMES = ("x", "w", "out", "offsets or counts", "route_map")
_NAMES_OF_SCALES = ("x's scales", "w's scales", "out's scales")

_plans = PlanCache(plan_gemm, *_NAMES, *_NAMES_OF_SCALES)


def grouped_gemm(
    x: torch.Tensor | BlockFp8 | Nvfp4,
    w: torch.Tensor | BlockFp8 | Nvfp4,
    offsets: Sizes | None = None,
    *,
    counts: Sizes | None = None,
    token_tile: int = 1,
    route_map: torch.Tensor | None = None,
    scale: float | torch.Tensor = 1.0,
    gate: Literal["first", "second"] | None = None,
    gate_scale: float | torch.Tensor = 1.0,
    out: torch.Tensor | BlockFp8 | None = None,
    out_dtype: torch.dtype | None = None,
    transpose_out: bool = False,
    orientation: Literal["tokens_on_m", "tokens_on_n"] | None = None,
    pdl: bool = True,
) -> Any:
    """Multiply each expert's rows of `x` by the transpose of its weights.

    The call never waits for the GPU, and can be captured in a CUDA graph and replayed with other
    counts and routes. Rows of no expert are not written. See docs/grouped-gemm.md.

    Args:
        x: `[tokens, K]`: float16, bfloat16, float8_e4m3fn, or in a block format.
        w: `[experts, F, K]`, in x's dtype or format. NVFP4 weights also go with a 16-bit x.
        offsets: Where each expert's rows end, as `torch._grouped_mm` takes them: int32 `[experts]`
            on the GPU, or numbers on the host.
        counts: Each expert's rows, in place of `offsets`.
        token_tile: Each expert's first row is a multiple of this.
        route_map: int32 `[rows]`: the token of x that each row reads.
        scale: The result's factor: a number, or 1 or `experts` float32 on the GPU.
        gate: Which half of W's rows is the gate g; the other is u. The result is then
            `scale * u * silu(gate_scale * g)`, of width F / 2.
        gate_scale: Like `scale`.
        out: Where to write the result, `[rows, F]` of any strides.
        out_dtype: float16, bfloat16, float32 or float8_e4m3fn; by default x's if it has 16 bits,
            and else bfloat16. With BlockFp8 inputs, an e4m3 result is a BlockFp8.
        transpose_out: The result is `[F, rows]`.
        orientation: The side of the tensor cores that has the tokens; by default the faster one.
        pdl: Let the kernel set itself up while the one before it finishes.
    """
    kind, global_scales = _format_of(x, w)
    if is_traced(_split(x)[0]):
        return _OP(
            out, x=x, w=w, offsets=offsets, counts=counts, token_tile=token_tile,
            route_map=route_map, scale=scale, gate=gate, gate_scale=gate_scale,
            out_dtype=out_dtype, transpose_out=transpose_out, orientation=orientation, pdl=pdl,
        )  # fmt: skip
    if (offsets is None) == (counts is None):
        raise UsageError("pass either offsets or counts")
    sizes = counts if offsets is None else offsets
    on_gpu = isinstance(sizes, torch.Tensor) and sizes.get_device() >= 0
    (x, x_scales), (w, w_scales), (out, out_scales) = map(_split, (x, w, out))

    scale_tensors = (x_scales, w_scales, out_scales)
    tensors = _plans.complete(x, w, out, sizes if on_gpu else None, route_map, *scale_tensors)
    options = Options(kind, counts is None, token_tile, gate, out_dtype, transpose_out, orientation)
    plan = _plans.get(options, tensors)
    host_sizes = b"" if on_gpu else _pack_host_sizes(sizes, options, plan)
    if out is None:
        out, out_scales = plan.allocate_out(), plan.allocate_scales and plan.allocate_scales()

    if plan.blocks:
        x_at, w_at, _, *others = (tensor.data_ptr() for tensor in tensors[:-1])
        out_at, device = out.data_ptr(), plan.device
        scales = {"scale": scale, "gate_scale": gate_scale, **global_scales}
        packed_scales = [pack_expert_scale(*it, device, plan.experts) for it in scales.items()]
        stream = current_stream(device)
        require_aligned("x", x_at)
        if plan.arrange:
            require_aligned("w", w_at)
            require_aligned("w's scales", others[-1])
            x = plan.arrange(x_at, others[-2], stream, pdl)
            x_at = x.data_ptr()
        params = _PARAMS.pack(
            plan.encode_maps(x_at, w_at, others[-1], out_at),
            *(x_at, out_at, *others, 0 if out_scales is None else out_scales.data_ptr()),
            b"".join(packed_scales),
            plan.sizes[out_at % 16 == 0],
            host_sizes,
        )
        plan.function(
            params, grid=plan.blocks, cluster=plan.cluster, stream=stream, device=device, pdl=pdl
        )
    return out if out_scales is None else BlockFp8(out, out_scales)


def _format_of(x: object, w: object) -> tuple[str, dict[str, Any]]:
    """Also returns the two global scales."""
    if isinstance(x, BlockFp8) != isinstance(w, BlockFp8):
        raise UsageError("x and w must both be BlockFp8, or neither")
    if not isinstance(w, Nvfp4):
        if isinstance(x, Nvfp4):
            raise UsageError("an Nvfp4 x needs an Nvfp4 w")
        return "block_fp8" if isinstance(w, BlockFp8) else "plain", {}
    scales = {
        "x's global_scale": x.global_scale if isinstance(x, Nvfp4) else 1.0,
        "w's global_scale": w.global_scale,
    }
    for name, scale in scales.items():
        if not isinstance(scale, torch.Tensor):
            positive(name, scale)
    return "nvfp4", scales


def _split(operand: Any) -> tuple[Any, Any]:
    return operand[:2] if isinstance(operand, (BlockFp8, Nvfp4)) else (operand, None)


def _pack_host_sizes(sizes: Any, options: Options, plan: Plan) -> bytes:
    name = "offsets" if options.cumulative else "counts"
    sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    if not isinstance(sizes, Sequence) or len(sizes) != plan.experts:
        raise UsageError(f"{name} must have a number for each of {plan.experts} experts")
    counts = [integer(f"each of {name}", size, 0) for size in sizes]
    if options.cumulative:
        counts = [stop - start for start, stop in itertools.pairwise([0, *counts])]
        if min(counts) < 0:
            raise UsageError("offsets must not fall")
    needed = 0
    for count in filter(None, counts):
        needed += -needed % options.token_tile + count
    if needed > plan.rows:
        raise UsageError(f"{name} needs {needed} rows, and there are {plan.rows}")
    return struct.pack(f"@{len(sizes)}i", *sizes)


_OP = CustomOp(
    grouped_gemm, "Tensor[] x, Tensor[] w", schema.OPTIONAL, schema.results, join=schema.join
)

"""The grouped GEMM beside PyTorch's and DeepGEMM, and its fused forms beside separate steps."""

from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch.nn.functional import silu

from jitcache.ops import grouped_gemm, quantize_fp8, quantize_nvfp4

from .measure import Call, gpu_microseconds, print_table, require_agreement, require_gpu


class Shape(NamedTuple):
    experts: int
    tokens: int  # of each
    features: int
    k: int

    @property
    def weights(self) -> int:
        return self.experts * self.features * self.k

    def random(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
        ends = self.tokens * torch.arange(1, self.experts + 1, dtype=torch.int32, device="cuda")
        x = normal(self.experts * self.tokens, self.k)
        return x, normal(self.experts, self.features, self.k), ends


SHAPES = [
    Shape(8, 4096, 4096, 7168),
    Shape(8, 4096, 7168, 2048),
    Shape(32, 256, 4096, 7168),
    Shape(128, 64, 1536, 2048),
    Shape(32, 16, 4096, 7168),
]


def microseconds(**contenders: Call) -> dict[str, float]:
    return gpu_microseconds({name: [call] * 4 for name, call in contenders.items()})


def beside_torch(shape: Shape) -> dict[str, float]:
    x, w, ends = shape.random()
    x8, w8 = quantize_fp8(x), quantize_fp8(w)
    row_scales = (x8.scales[0], torch.ones(w.shape[:2], device="cuda"))
    ours, theirs = partial(grouped_gemm, x, w, ends), partial(torch._grouped_mm, x, w.mT, ends)
    require_agreement(ours(), theirs(), 0.01)
    require_agreement(grouped_gemm(x8, w8, ends), theirs(), 0.05)
    return microseconds(
        bf16=ours,
        torch_bf16=theirs,
        fp8=partial(grouped_gemm, x8, w8, ends),
        torch_fp8=partial(
            torch._scaled_grouped_mm, x8.values, w8.values.mT, *row_scales, ends, out_dtype=x.dtype
        ),
    )


def beside_dense_fp8(shape: Shape) -> float:
    """cuBLAS has as many rows, the same scales, and one expert's weights."""
    x, w, ends = shape.random()
    x8, w8 = quantize_fp8(x), quantize_fp8(w)
    dense = partial(
        torch._scaled_mm, x8.values, w8.values[0].T, x8.scales.T, w8.scales[0].T, out_dtype=x.dtype
    )
    ours = partial(grouped_gemm, x8, w8, ends)
    require_agreement(ours()[: shape.tokens], dense()[: shape.tokens], 0.01)
    us = microseconds(ours=ours, dense=dense)
    return us["dense"] / us["ours"]


def beside_deep_gemm(shape: Shape) -> dict[str, float]:
    """vLLM's wheel has DeepGEMM. The scales are already in the order that it wants."""
    from vllm.third_party.deep_gemm import m_grouped_fp8_gemm_nt_contiguous

    x, w, ends = shape.random()
    x8, w8 = quantize_fp8(x), quantize_fp8(w)
    ours = partial(grouped_gemm, x8, w8, ends)
    out = ours().zero_()
    experts = torch.arange(len(x), dtype=torch.int32, device="cuda") // shape.tokens
    operands = ((x8.values, x8.scales.T), tuple(w8), out, experts)
    theirs = partial(m_grouped_fp8_gemm_nt_contiguous, *operands, disable_ue8m0_cast=True)
    theirs()
    require_agreement(ours(), out, 0.01)
    return microseconds(ours=ours, theirs=theirs)


def compare_with_deep_gemm() -> float:
    times = {shape: beside_deep_gemm(shape) for shape in SHAPES[:3]}
    ratios = {shape: us["theirs"] / us["ours"] for shape, us in times.items()}
    rows = (
        (*(f"{n:,.0f}" for n in (*shape, *us.values())), f"{ratios[shape]:.2f}x")
        for shape, us in times.items()
    )
    headings = ("Experts", "Tokens", "F", "K", "us", "DeepGEMM", "Speed")
    print_table(f"Block-scaled FP8 beside DeepGEMM, {require_gpu()}", headings, rows)
    return geometric_mean(ratios.values())


def nvfp4_over_fp8(shape: Shape) -> float:
    x, w, ends = shape.random()
    us = microseconds(
        fp8=partial(grouped_gemm, quantize_fp8(x), quantize_fp8(w), ends),
        nvfp4=partial(grouped_gemm, quantize_nvfp4(x), quantize_nvfp4(w), ends),
    )
    return us["fp8"] / us["nvfp4"]


def fused_over_separate(shape: Shape, top_k: int = 8) -> float:
    x, w, ends = shape.random()
    tokens, routes = x[::top_k].clone(), torch.randperm(len(x), device="cuda").int() // top_k
    fused = partial(grouped_gemm, tokens, w, ends, route_map=routes, gate="first")

    def separate() -> torch.Tensor:
        gate, up = grouped_gemm(tokens.index_select(0, routes), w, ends).chunk(2, dim=1)
        return silu(gate) * up

    require_agreement(fused(), separate(), 0.01)
    us = microseconds(fused=fused, separate=separate)
    return us["separate"] / us["fused"]


def main() -> dict[str, float]:
    gpu, times = require_gpu(), [beside_torch(shape) for shape in SHAPES]
    means = {}
    for name, size in (("bf16", 2), ("fp8", 1)):
        ratios = [us[f"torch_{name}"] / us[name] for us in times]
        rows = (
            (
                *(f"{n:,}" for n in shape), f"{us[name]:,.0f}",
                f"{2 * shape.tokens * shape.weights / us[name] / 1e6:,.0f}",
                f"{size * shape.weights / us[name] / 1e6:.2f}",
                f"{us[f'torch_{name}']:,.0f}", f"{ratio:.2f}x",
            )
            for shape, us, ratio in zip(SHAPES, times, ratios, strict=True)
        )  # fmt: skip
        headings = ("Experts", "Tokens", "F", "K", "us", "TFLOPS", "W TB/s", "torch us", "Speed")
        print_table(f"Grouped GEMM, {name}, {gpu}", headings, rows)
        means[name] = geometric_mean(ratios)
        print(f"\nGeometric mean {means[name]:.3f}x")
    speeds = {
        "FP8 over cuBLAS's dense GEMM with the same scales, first row": beside_dense_fp8(SHAPES[0]),
        "The fused gather and gate over separate steps, fourth row": fused_over_separate(SHAPES[3]),
        "NVFP4 over FP8, last row": nvfp4_over_fp8(SHAPES[4]),
    }
    print_table("More", ("Case", "Speed"), ((name, f"{it:.2f}x") for name, it in speeds.items()))
    return {
        "Grouped GEMM in bf16, beside PyTorch's": means["bf16"],
        "Grouped GEMM in FP8, beside DeepGEMM": compare_with_deep_gemm(),
    }

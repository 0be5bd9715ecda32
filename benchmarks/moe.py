"""A whole expert layer, from the router's logits, beside vLLM's Triton and Marlin layers."""

from collections.abc import Iterable
from functools import partial
from statistics import geometric_mean

import torch
from torch.nn.functional import pad

from .measure import gpu_microseconds, print_table, require_agreement, require_gpu
from .moe_layers import Layer, Model, normal

QWEN3 = Model(128, 2048, 768, 8, "bf16")  # Qwen3-30B-A3B
DEEPSEEK = Model(256, 7168, 256, 8, "bf16")  # DeepSeek-V3, on each of 8 GPUs
GPT_OSS = Model(128, 2880, 2880, 4, "mxfp4")  # gpt-oss-120b

WIDE = [it._replace(format=format) for format in ("bf16", "fp8") for it in (QWEN3, DEEPSEEK)]
NARROW = [GPT_OSS, QWEN3._replace(format="int4")]

# vLLM rounds the activations' scales up to powers of two. So its rounding errors, of about 5%, are
# independent of ours.
FP8_DIFFERENCE = 0.1


def batches(model: Model, tokens: int, skew: float = 0) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return tokens and logits. Small batches are many, so that no expert stays in L2.

    With skew, each expert's logits share an offset, of this many times their spread.
    """

    def logits() -> torch.Tensor:
        return normal(tokens, model.experts).float() + skew * normal(model.experts)

    return [(normal(tokens, model.hidden), logits()) for _ in range(max(2, 16 // tokens))]


def compare(title: str, models: list[Model], counts: Iterable[int], skew: float = 0) -> float:
    """Print the table, and return its geometric mean."""
    rows, ratios = [], []
    for model in models:
        layer = Layer(model)
        peer, width = layer.peer()
        tolerance = FP8_DIFFERENCE if model.format == "fp8" else 0.02
        for tokens in counts:
            inputs = batches(model, tokens, skew)
            ours = [partial(layer.ours, x, logits) for x, logits in inputs]
            theirs = [partial(peer, pad(x, (0, width - model.hidden)), it) for x, it in inputs]
            require_agreement(ours[0](), theirs[0](), tolerance)
            us = gpu_microseconds({"ours": ours, "vLLM": theirs})
            ratios.append(us["vLLM"] / us["ours"])
            sizes = (f"{it:,}" for it in (model.experts, model.hidden, model.inner, tokens))
            times = (f"{it:,.1f}" for it in us.values())
            rows.append((model.format, *sizes, *times, f"{ratios[-1]:.2f}x"))
    headings = ("Weights", "Experts", "Hidden", "Inner", "Tokens", "us", "vLLM", "Speed")
    print_table(f"{title}, {require_gpu()}", headings, rows)
    print(f"\nGeometric mean {geometric_mean(ratios):.3f}x")
    return geometric_mean(ratios)


def main() -> dict[str, float]:
    require_gpu()
    torch.manual_seed(0)
    triton = compare("An expert layer, beside vLLM's Triton one", WIDE, (1, 16, 256, 8192))
    compare("The same with skewed routing", WIDE, (256, 2048, 8192), skew=1)
    marlin = compare("4-bit weights, beside vLLM's Marlin layer", NARROW, (1, 4, 16, 64))
    compare("The same with many tokens", NARROW, (512, 4096))
    return {
        "An expert layer, beside vLLM's Triton one": triton,
        "A 4-bit expert layer, beside vLLM's Marlin one": marlin,
    }

"""Prefill attention beside cuDNN, fmha_v2, and FlashAttention-3 as vLLM and FlashInfer ship it."""

import itertools
import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from jitcache.ops import prefill_attention

from .measure import Call, gpu_microseconds, print_table, require_agreement, require_gpu, span


class Shape(NamedTuple):
    lengths: list[int]
    heads: int = 32
    head_dim: int = 128
    causal: bool = True

    @property
    def flops(self) -> float:
        pairs = sum(length**2 for length in self.lengths) / (2 if self.causal else 1)
        return 4 * pairs * self.heads * self.head_dim


KV_HEADS, E4M3 = 8, torch.float8_e4m3fn
PEERS = ("cuDNN", "vLLM's FA3", "FlashInfer's FA3", "fmha_v2")
SHAPES = [
    Shape([1024] * 16),
    Shape([4096] * 4),
    Shape([16384]),
    Shape([4096] * 4, causal=False),
    Shape([4096] * 4, head_dim=64),
    Shape([4096] * 4, heads=16, head_dim=256),
]
RAGGED = Shape([int(2 ** (6 + 6 * x)) for x in map(random.Random(0).uniform, [0] * 24, [1] * 24)])


class Inputs:
    def __init__(self, shape: Shape) -> None:
        self.shape, tokens = shape, sum(shape.lengths)
        self.q, self.k, self.v = (
            torch.randn(tokens, heads, shape.head_dim, dtype=torch.bfloat16, device="cuda")
            for heads in (shape.heads, KV_HEADS, KV_HEADS)
        )
        self.lens = torch.tensor(shape.lengths, dtype=torch.int32, device="cuda")
        self.bounds = self.lens.new_tensor([0, *itertools.accumulate(shape.lengths)])
        self.attend = partial(prefill_attention, cu_seqlens=self.bounds, causal=shape.causal)

    def ours(self, dtype: torch.dtype = torch.bfloat16) -> Call:
        return partial(self.attend, self.q.to(dtype), (self.k.to(dtype), self.v.to(dtype)))

    def paged(self, size: int) -> Call:
        order = torch.randperm(len(self.k) // size, device="cuda")
        kv = tuple(x.unflatten(0, (-1, size))[order.argsort()] for x in (self.k, self.v))
        table = order.int().view(len(self.lens), -1)
        return partial(self.attend, self.q, kv, kv_lens=self.lens, page_table=table, layout="NHD")

    def cudnn(self) -> Call:
        """It gets [requests, heads, tokens, D], as PyTorch models have it."""
        requests, attend = len(self.lens), torch.nn.functional.scaled_dot_product_attention
        inputs = (self.q, self.k, self.v)
        rows = [x.unflatten(0, (requests, -1)).transpose(1, 2).contiguous() for x in inputs]

        def call() -> torch.Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return attend(*rows, is_causal=self.shape.causal, enable_gqa=True).transpose(1, 2)

        return call

    def vllm_fa3(self) -> Call:
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        longest = max(self.shape.lengths)
        return partial(
            flash_attn_varlen_func, self.q, self.k, self.v, longest, self.bounds, longest,
            self.bounds, causal=self.shape.causal, fa_version=3,
        )  # fmt: skip

    def flashinfer_fa3(self, dtype: torch.dtype = torch.bfloat16) -> Call:
        from flashinfer import BatchPrefillWithRaggedKVCacheWrapper

        _, heads, head_dim, causal = self.shape
        wrapper = BatchPrefillWithRaggedKVCacheWrapper(workspace(), backend="fa3")
        wrapper.plan(
            self.bounds, self.bounds, heads, KV_HEADS, head_dim,
            causal=causal, q_data_type=dtype, kv_data_type=dtype, o_data_type=torch.bfloat16,
        )  # fmt: skip
        scales = [1.0] * 3 if dtype is E4M3 else []
        return partial(wrapper.run, *(x.to(dtype) for x in (self.q, self.k, self.v)), *scales)

    def fmha_v2(self) -> Call:
        lengths, _, head_dim, causal = self.shape
        return partial(
            load_fmha_v2(), (self.q, self.k, self.v), "SEPARATE_Q_K_V", workspace(),
            self.lens, max(lengths), max(lengths), head_dim**-0.5, 1.0, len(lengths),
            self.bounds, self.bounds, mask_mode="causal" if causal else "padding",
        )  # fmt: skip


@cache
def load_fmha_v2() -> Callable[..., torch.Tensor]:
    """FlashInfer would first build over a hundred kernels. It is left the three that run here."""
    from flashinfer.jit.attention.fmha_v2 import fmha_library
    from flashinfer.prefill import trtllm_fmha_v2_prefill

    valid, sizes = fmha_library.is_kernel_spec_valid, {shape.head_dim for shape in SHAPES}
    unused = (
        "alibi",
        "enable_attn_logit_softcapping",
        "return_softmax_stats",
        "enable_skip_softmax",
    )
    fmha_library.is_kernel_spec_valid = lambda spec: (
        valid(spec) and spec.head_size in sizes and not any(getattr(spec, it) for it in unused)
    )
    return trtllm_fmha_v2_prefill


@cache
def workspace() -> torch.Tensor:
    return torch.zeros(2**28, dtype=torch.uint8, device="cuda")


def tflops(shape: Shape, contenders: dict[str, Call]) -> dict[str, float]:
    repeats = max(2, round(4e12 / shape.flops))
    times = gpu_microseconds({name: [call] * repeats for name, call in contenders.items()})
    return {name: shape.flops / us / 1e6 for name, us in times.items()}


def beside_peers(shape: Shape) -> dict[str, float]:
    inputs = Inputs(shape)
    contenders = {
        "ours": inputs.ours(),
        "fmha_v2": inputs.fmha_v2(),
        "vLLM's FA3": inputs.vllm_fa3(),
    }
    if shape is not RAGGED:
        contenders["cuDNN"] = inputs.cudnn()
    if shape.head_dim == 128:
        contenders["FlashInfer's FA3"] = inputs.flashinfer_fa3()
    for call in contenders.values():
        require_agreement(contenders["ours"](), call(), 0.01)
    return tflops(shape, contenders)


def variations() -> Iterator[tuple]:
    for shape in SHAPES[:3]:
        inputs = Inputs(shape)
        paged = {f"pages of {size}": inputs.paged(size) for size in (64, 16)}
        narrow = {"e4m3": inputs.ours(E4M3), "peer": inputs.flashinfer_fa3(E4M3)}
        require_agreement(*(call() for call in narrow.values()), 0.1)
        plain, *others, peer = tflops(shape, {"": inputs.ours(), **paged, **narrow}).values()
        speeds = [*(it / plain for it in others), others[-1] / peer]
        yield len(shape.lengths), f"{shape.lengths[0]:,}", *(f"{it:.2f}x" for it in speeds)


def main() -> dict[str, float]:
    gpu, rows, ratios, names = require_gpu(), [], [], ("ours", *PEERS)
    for shape in (*SHAPES, RAGGED):
        rates = beside_peers(shape)
        ratios.append(rates["ours"] / max(rates.get(name, 0) for name in PEERS))
        rows.append((
            len(shape.lengths), span(shape.lengths),
            f"{shape.heads}/{KV_HEADS}", shape.head_dim, "causal" if shape.causal else "none",
            *(f"{rates[name]:.0f}" if name in rates else "" for name in names),
            f"{ratios[-1]:.2f}x",
        ))  # fmt: skip
    headings = ("Requests", "Length", "Heads", "D", "Mask", "TFLOPS", *PEERS, "Over the best")
    print_table(f"Prefill, {gpu}", headings, rows)
    print(f"\nGeometric mean without the ragged row {geometric_mean(ratios[:-1]):.3f}x")
    headings = ("Requests", "Length", "Pages of 64", "Pages of 16", "e4m3", "Over FA3's e4m3")
    print_table("Prefill's speed over contiguous bf16", headings, variations())
    return {"Prefill attention, beside the best of four": geometric_mean(ratios[:-1])}

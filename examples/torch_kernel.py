"""Your own kernel, on torch tensors. As a custom op it also runs under torch.compile."""

from pathlib import Path

import torch

import jitcache

SCALE = jitcache.Kernel(Path(__file__).with_name("scale.cu"), "scale<{T}, {BLOCK}>")


@torch.library.custom_op("example::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    y, n = x.new_empty(x.shape), x.numel()
    kernel = SCALE.specialize(T=x.dtype, BLOCK=256)
    kernel(y, x.contiguous(), factor, n, grid=n // 256 + 1, block=256)
    return y


@scale.register_fake
def _(x, factor):
    return x.new_empty(x.shape)


x = torch.randn(1000, dtype=torch.bfloat16, device="cuda")
compiled = torch.compile(lambda x: scale(x, 2.0).relu(), fullgraph=True)

assert torch.equal(compiled(x), 2 * x.relu())
print("ok")

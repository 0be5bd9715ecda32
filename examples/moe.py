"""A whole mixture-of-experts layer in DeepSeek's FP8, replayed from one CUDA graph."""

import sys

import torch

from jitcache import ops

TOKENS, EXPERTS, TOP_K, HIDDEN, INNER = 256, 32, 4, 1024, 512


def layer(x, router, up, down):
    weights, experts = ops.route(x @ router.T, TOP_K)
    return ops.moe(x, up, down, weights, experts)


def plain_layer(x, router, up, down):
    """Every token meets every expert, in float32."""
    weights, experts = ops.route(x @ router.T, TOP_K)
    gate, value = torch.einsum("th,efh->tef", x.float(), up.float()).chunk(2, dim=-1)
    every = torch.einsum("tef,ehf->teh", value * torch.nn.functional.silu(gate), down.float())
    return (every.take_along_dim(experts.long()[..., None], dim=1) * weights[..., None]).sum(1)


def main():
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        print("torch sees no Hopper GPU, so the layer is not run")
        return
    torch.manual_seed(0)
    router, up, down = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda") / shape[-1] ** 0.5
        for shape in ((EXPERTS, HIDDEN), (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER))
    )
    x = torch.zeros(TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda")
    quantised = (router, ops.quantize_fp8(up), ops.quantize_fp8(down))

    layer(x, *quantised)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x, *quantised)

    for skew in (0, 1, 10):  # the more the tokens share, the fewer experts get them
        x.copy_(torch.randn_like(x) + skew * torch.randn_like(x[0]))
        graph.replay()
        expected = plain_layer(x, router, up, down)
        error = ((out - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
        print(f"skew {skew}, largest error {error:.1%}:", "ok" if error < 0.1 else "WRONG")
        if not error < 0.1:
            sys.exit(1)


if __name__ == "__main__":
    main()

"""A whole mixture-of-experts layer in DeepSeek's FP8, replayed from one CUDA graph."""

import sys

import torch

from jitcache.ops import grouped_gemm, quantize_fp8

TOKENS, EXPERTS, TOP_K, HIDDEN, INNER = 256, 32, 4, 1024, 512


def route(x, router):
    weights, experts = (x @ router.T).float().softmax(-1).topk(TOP_K)
    return weights / weights.sum(-1, keepdim=True), experts


def layer(x, router, up, down):
    weights, experts = route(x, router)
    by_expert, order = experts.flatten().sort(stable=True)
    all_experts = torch.arange(EXPERTS, device=x.device)
    offsets = torch.searchsorted(by_expert, all_experts, right=True, out_int32=True)

    # One kernel gathers the tokens, projects up, applies the gate and quantises for the next.
    inner = grouped_gemm(
        quantize_fp8(x),
        up,
        offsets,
        route_map=(order // TOP_K).int(),
        gate="first",
        out_dtype=torch.float8_e4m3fn,
    )
    rows = grouped_gemm(inner, down, offsets)
    return (rows[order.argsort()].view(TOKENS, TOP_K, HIDDEN) * weights[..., None]).sum(1)


def plain_layer(x, router, up, down):
    weights, experts = route(x, router)
    gate, value = torch.einsum("th,efh->tef", x.float(), up.float()).chunk(2, dim=-1)
    every = torch.einsum("tef,ehf->teh", value * torch.nn.functional.silu(gate), down.float())
    return (every.take_along_dim(experts[..., None], dim=1) * weights[..., None]).sum(1)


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
    quantised = (router, quantize_fp8(up), quantize_fp8(down))

    layer(x, *quantised)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x, *quantised)

    for skew in (0, 1, 10):  # the more the tokens share, the fewer experts get them
        x.copy_(torch.randn_like(x) + skew * torch.randn_like(x[0]))
        graph.replay()
        expected = plain_layer(x, router, up, down)
        error = ((out - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
        used = len(route(x, router)[1].unique())
        print(
            f"{used} experts in use, largest error {error:.1%}:", "ok" if error < 0.1 else "WRONG"
        )
        if not error < 0.1:
            sys.exit(1)


if __name__ == "__main__":
    main()

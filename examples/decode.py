"""One decode step of a Llama-3-8B layer over a paged cache, checked against float64.

jitcache prebuild examples/kernels.toml --bundle build/demo.bundle
JITCACHE_BUNDLE=build/demo.bundle JITCACHE_FROZEN=1 python examples/decode.py
"""

import sys

import torch

from jitcache.ops import decode_attention

HEADS, KV_HEADS, HEAD_DIM, PAGE, MAX_PAGES = 32, 8, 128, 16, 512
LENGTHS = [8000, 37, 1, 2500]


def plain_attention(q, k, v, page_table, dtype):
    rows = []
    for query, pages, length in zip(q.to(dtype), page_table, LENGTHS, strict=True):
        keys, values = (x.to(dtype)[pages].flatten(0, 1)[:length] for x in (k, v))
        logits = torch.einsum("hgd,lhd->hgl", query.view(KV_HEADS, -1, HEAD_DIM), keys)
        rows.append(torch.einsum("hgl,lhd->hgd", (logits * HEAD_DIM**-0.5).softmax(-1), values))
    return torch.stack(rows).view(q.shape)


def main():
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        print("torch sees no Hopper GPU, so decode attention is not run")
        return
    torch.manual_seed(0)
    pages = len(LENGTHS) * MAX_PAGES
    q = torch.randn(len(LENGTHS), HEADS, HEAD_DIM, dtype=torch.bfloat16, device="cuda")
    page_table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(-1, MAX_PAGES)
    seq_lens = torch.tensor(LENGTHS, dtype=torch.int32, device="cuda")

    for kv_dtype in (torch.bfloat16, torch.float8_e4m3fn):
        k, v = torch.randn(2, pages, PAGE, KV_HEADS, HEAD_DIM, device="cuda").to(kv_dtype)

        out = decode_attention(q, (k, v), seq_lens, page_table, layout="NHD")

        exact = plain_attention(q, k, v, page_table, torch.float64)
        error = (out - exact).abs().max().item()
        plain_error = (plain_attention(q, k, v, page_table, q.dtype) - exact).abs().max().item()
        good = error <= 2 * plain_error
        print(
            f"{kv_dtype} cache: largest error {error:.1e}, PyTorch's {plain_error:.1e}: "
            + ("ok" if good else "WRONG")
        )
        if not good:
            sys.exit(1)


if __name__ == "__main__":
    main()

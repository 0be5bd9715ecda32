"""Builds decode inputs in every layout, with NaN wherever no token is, and judges the output."""

from dataclasses import dataclass

import torch

E4M3 = torch.float8_e4m3fn
LAYOUTS = ["NHD", "HND", "NHD in one", "HND in one", "pool", "linear", "linear NHD pair"]


@dataclass
class Case:
    q: torch.Tensor
    keys: list  # [length, kv_heads, head_dim] for each request, as stored
    values: list
    arguments: dict

    def truncated(self, lengths):
        keys, values = (
            [tokens[:length] for tokens, length in zip(half, lengths, strict=True)]
            for half in (self.keys, self.values)
        )
        return Case(self.q, keys, values, self.arguments)

    def reference(self, dtype):
        """Plain PyTorch attention in `dtype`."""
        scale = self.arguments.get("scale", self.q.shape[2] ** -0.5)
        k_scale, v_scale = (float(self.arguments.get(name, 1)) for name in ("k_scale", "v_scale"))
        rows = []
        for q, k, v in zip(self.q.to(dtype), self.keys, self.values, strict=True):
            k, v = (k.double() * k_scale).to(dtype), (v.double() * v_scale).to(dtype)
            logits = torch.einsum("hgd,lhd->hgl", q.unflatten(0, (k.shape[1], -1)), k) * scale
            rows.append(torch.einsum("hgl,lhd->hgd", logits.softmax(-1), v).flatten(0, 1))
        return torch.stack(rows)

    def check(self, out):
        """Each request may err by twice what PyTorch does, plus a unit in the last place."""
        exact = self.reference(torch.float64)
        errors = [(x.double() - exact).abs().amax((1, 2)) for x in (out, self.reference(out.dtype))]
        info = torch.finfo(out.dtype)
        unit = exact.abs().amax((1, 2)).clamp(min=info.tiny).log2().floor().exp2() * info.eps
        assert (errors[0] <= 2 * errors[1] + unit).all(), errors


def make_case(
    lengths,
    heads=(8, 2),
    head_dim=128,
    dtype=torch.bfloat16,
    kv_dtype=None,
    layout="NHD",
    page=16,
    device="cuda",
    **arguments,
):
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator, device=device)

    kv_dtype = kv_dtype or dtype
    q = (2 * random(len(lengths), heads[0], head_dim)).to(dtype)
    tokens = random(2, sum(lengths), heads[1], head_dim).to(kv_dtype)
    keys, values = (list(half.split(lengths)) for half in tokens)

    linear = layout.startswith("linear")
    page = max(lengths) + 3 if linear else page
    lens = torch.tensor(lengths, dtype=torch.int32, device=device)
    used = torch.arange(-(-max(lengths) // page) + 1, device=device) * page < lens[:, None]
    pages = len(lengths) if linear else int(used.sum()) + 2
    table = torch.full((2, *used.shape), 2**30, device=device)  # unused entries point nowhere
    if linear:
        table[:, :, 0] = torch.arange(pages, device=device)
    else:
        order = torch.randperm(pages, generator=generator, device=device)[2:]
        table[0][used], table[1][used] = order, order.flip(0) if layout == "pool" else order

    store = torch.full((2, pages, page, heads[1], head_dim), torch.nan, device=device)
    request = torch.repeat_interleave(lens.long())
    position = torch.arange(len(request), device=device) - (lens.cumsum(0) - lens)[request]
    for half in range(2):
        store[half, table[half, request, position // page], position % page] = tokens[half].float()
    store = store.to(kv_dtype)
    if "NHD" not in layout:
        store = store.transpose(2, 3).contiguous()

    table = table.int()
    arguments.update(q=q, seq_lens=lens, kv_cache=tuple(store))
    if layout == "pool":
        table = torch.stack([table[0], table[1] + pages], dim=1)[:, None]
        arguments.update(kv_cache=store.flatten(0, 1), page_table=table)
    elif layout == "linear":
        arguments.update(kv_cache=store.transpose(0, 1).contiguous())
    elif linear:
        arguments.update(layout="NHD")
    else:
        arguments.update(layout=layout[:3], page_table=table[0])
        if layout.endswith("in one"):
            arguments.update(kv_cache=store.transpose(0, 1).contiguous())
    return Case(q, keys, values, arguments)

"""Latent attention's inputs, with NaN in all that is unused, and its float64 reference.

All of it runs on the CPU too.
"""

import itertools
import math
from dataclasses import dataclass

import torch

from jitcache import ops

from .decode_reference import assert_accurate

E4M3, SCALED = torch.float8_e4m3fn, torch.uint8
SCALE = 192**-0.5


def encode(tokens, dtype, kv_scale=1.0):
    """Return `[..., 576]` tokens as a cache of this dtype holds them."""
    tokens = tokens.float() / tokens.new_tensor(kv_scale, dtype=torch.float32)
    if dtype is not SCALED:
        return (tokens.clamp(-448, 448) if dtype is E4M3 else tokens).to(dtype)
    groups = tokens[..., :512].unflatten(-1, (4, 128))
    scales = (groups.abs().amax(-1) / groups.new_tensor(448)).clamp(min=2**-126)
    latent = (groups / scales[..., None]).flatten(-2).clamp(-448, 448).to(E4M3)
    parts = (latent, scales, tokens[..., 512:].bfloat16())
    return torch.cat([it.view(SCALED) for it in parts], -1)


def decode(stored, kv_scale=1.0):
    """Return the float64 `[..., 576]` that a cache's tokens stand for."""
    if stored.dtype is not SCALED:
        return stored.double() * kv_scale
    parts = zip(stored.split([512, 16, 128], -1), (E4M3, torch.float, torch.bfloat16), strict=True)
    latent, scales, rotated = (it.contiguous().view(dtype).double() for it, dtype in parts)
    return torch.cat([latent * scales.repeat_interleave(128, -1), rotated], -1) * kv_scale


def attend(q, keys, scale, dtype=torch.float64):
    """Return the result and the statistics of `[queries, heads, 576]`, the last tokens."""
    queries, length = len(q), len(keys)
    keys = torch.cat([keys, keys.new_zeros(1, 576)]).to(dtype)  # one that no query sees
    logits = (q.to(dtype) @ keys.T) * scale
    positions = torch.arange(length - queries, length, device=q.device)[:, None, None]
    logits = logits.masked_fill(torch.arange(length + 1, device=q.device) > positions, -math.inf)
    largest = logits.amax(-1, keepdim=True)
    total = (logits - largest).exp().nan_to_num().sum(-1, keepdim=True)
    return logits.softmax(-1).nan_to_num() @ keys[:, :512], torch.cat([largest, total], -1)


def reference(
    q, kv_cache, seq_lens=None, page_table=None, *, scale, cu_seqlens=None, indices=None,
    kv_scale=1.0, dtype=torch.float64,
):  # fmt: skip
    """Yield the result and the statistics of each request of a call to `latent_attention`."""
    q = torch.cat(q, -1) if isinstance(q, tuple) else q
    pages, page = kv_cache.shape[:2]
    bounds = range(len(q) + 1) if cu_seqlens is None else cu_seqlens.tolist()
    for request, (start, stop) in enumerate(itertools.pairwise(bounds)):
        if indices is None:
            positions = torch.arange(int(seq_lens[request]), device=q.device)
            slots = page_table[request].long()[positions // page] * page + positions % page
        else:
            slots = indices[request].long()
            slots = slots[(slots >= 0) & (slots < pages * page)]
        stored = kv_cache.view(SCALED)[slots // page, slots % page].view(kv_cache.dtype)
        yield attend(q[start:stop], decode(stored, float(kv_scale)), float(scale), dtype)


@dataclass
class Case:
    arguments: dict
    shape: tuple  # of the result
    dtype: torch.dtype


def empty_cache(pages, page, dtype, device, padding=0):
    """All of its bytes are 0xff, which is NaN in every format."""
    width = 656 if dtype is SCALED else 576 * dtype.itemsize
    memory = torch.full((pages, page * width + padding), 0xFF, dtype=SCALED, device=device)
    return memory[:, : page * width].unflatten(1, (page, width)).view(dtype)


def random_tokens(count, device):
    """Their groups of channels differ in size, so that a mixed-up scale shows."""
    sizes = torch.rand(count, 9, 1, device=device) + 0.5
    return (torch.randn(count, 9, 64, device=device) * sizes).flatten(1)


def make_case(
    lengths, *, heads=16, dtype=torch.bfloat16, kv_dtype=None, page=64, top_k=None, pair=False,
    page_padding=0, first_page=0, device="cuda",
):  # fmt: skip
    """Each of `lengths` is a request's length, or its queries and its length.

    With `top_k`, that many entries hold each request's slots, in any order and with -1 between.
    """
    torch.manual_seed(len(lengths) + heads)
    is_ragged = isinstance(lengths[0], tuple)
    q_lens, kv_lens = zip(*lengths, strict=True) if is_ragged else ([1] * len(lengths), lengths)
    kv_dtype, kv_scale = kv_dtype or dtype, 0.03 if kv_dtype is E4M3 else 1.0
    counts = [-(-length // page) for length in kv_lens]
    cache = empty_cache(first_page + sum(counts) + 2, page, kv_dtype, device, page_padding)
    unused, _, *owned = (first_page + torch.randperm(sum(counts) + 2)).split([1, 1, *counts])
    table = torch.full((len(lengths), max(counts) + 1), int(unused), dtype=torch.int32)
    table[::2] = 2**31 - 1
    indices = torch.full((len(lengths), top_k or 0), -1, dtype=torch.int32)
    all_slots = []
    for request, (length, pages) in enumerate(zip(kv_lens, owned, strict=True)):
        table[request, : len(pages)] = pages
        all_slots.append((pages[:, None] * page + torch.arange(page)).flatten()[:length])
        if top_k:
            indices[request, torch.randperm(top_k)[:length]] = all_slots[-1].int()
    slots = torch.cat(all_slots).to(device)
    stored = encode(random_tokens(len(slots), device), kv_dtype, kv_scale)
    cache.view(SCALED)[slots // page, slots % page] = stored.view(SCALED)

    tokens = sum(q_lens) + 3 * is_ragged
    q = torch.randn(tokens, heads, 576, device=device).to(dtype)
    q[sum(q_lens) :] = math.nan
    if pair:  # as vLLM has them
        q = (
            q[..., :512].transpose(0, 1).contiguous().transpose(0, 1),
            q[..., 384:].clone()[..., 128:],
        )
    arguments = {"q": q, "kv_cache": cache, "scale": SCALE, "kv_scale": kv_scale}
    lists = {"indices": indices} if top_k else {"seq_lens": kv_lens, "page_table": table}
    if is_ragged:
        lists["cu_seqlens"] = [0, *itertools.accumulate(q_lens)]
    for name, values in lists.items():
        arguments[name] = torch.as_tensor(values, dtype=torch.int32).to(device)
    return Case(arguments, (tokens, heads, 512), dtype)


def check(case, out, stats=None):
    """Return how many tokens the requests have."""
    both = (reference(**case.arguments, dtype=it) for it in (torch.float64, case.dtype))
    stop = 0
    for (exact, exact_stats), (plain, _) in zip(*both, strict=True):
        rows = slice(stop, stop := stop + len(exact))
        assert_accurate(out[rows], exact, plain)
        assert not out[rows][exact_stats[..., 1] == 0].any()
        if stats is not None:
            # DeepSeek's token is rounded to 16 bits on its way in.
            tolerance = 0.03 if case.arguments["kv_cache"].dtype is SCALED else 1e-4
            torch.testing.assert_close(
                stats[rows].double(), exact_stats, atol=tolerance, rtol=tolerance
            )
    return stop


def run(case, with_stats=False):
    """Call the operator on poisoned results, and check them."""
    device = case.arguments["kv_cache"].device
    out = torch.full(case.shape, math.nan, dtype=case.dtype, device=device)
    stats = torch.full((*case.shape[:2], 2), math.nan, device=device) if with_stats else None
    ops.latent_attention(**case.arguments, out=out, stats=stats)
    tokens = check(case, out, stats)
    assert out[tokens:].isnan().all()
    assert stats is None or stats[tokens:].isnan().all()
    return out

"""Routing and the expert layer in plain PyTorch, in float64 unless a dtype is given."""

from functools import partial

import torch
from torch.nn.functional import gelu, silu


def ranked(values):
    """Indices from the best. A tie goes to the lower index, and NaN is the greatest."""
    return values.sort(descending=True, stable=True).indices


def scores_of(logits, scoring="softmax"):
    return logits.double().softmax(-1) if scoring == "softmax" else logits.double().sigmoid()


def group_scores(choice, groups, biased):
    best = choice.unflatten(1, (groups, -1)).sort(descending=True).values
    return best[..., : 2 if biased else 1].sum(-1)


def route(
    logits,
    top_k,
    scoring="softmax",
    bias=None,
    groups=None,
    top_groups=None,
    renormalize=True,
    scale=1.0,
):
    scores = scores_of(logits, scoring)
    # With no bias the logits are in the scores' order, and do not round to 0 or 1.
    choice = logits.double() if bias is None else scores + bias
    order = ranked(choice)
    if groups:
        best = ranked(group_scores(choice, groups, bias is not None))[:, :top_groups]
        stays = (order[..., None] // (logits.shape[1] // groups) == best[:, None]).any(-1)
        order = order.gather(1, ranked(stays.int()))
    experts = order[:, :top_k]
    weights = scores.gather(1, experts)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-300)
    return weights * scale, experts.int()


def real(w, expert):
    """What one expert's weights stand for, `[F, K]` in float64, whatever their format."""
    if isinstance(w, torch.Tensor):
        return w[expert].double()
    values, scales = w.values[expert], w.scales[expert]
    match type(w).__name__:
        case "BlockFp8":
            scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
            return values.double() * scales[: len(values), : values.shape[1]]
        case "ChannelFp8":
            return values.double() * scales.reshape(-1, 1)
        case "Nvfp4":
            divisors = torch.as_tensor(w.global_scale, device=values.device).double()
            divisors = divisors[expert] if divisors.dim() and len(divisors) > 1 else divisors
            divisors = divisors.reshape(-1).repeat_interleave(len(values) // divisors.numel())
            return _by_group(_e2m1(values), scales.double()) / divisors[:, None]
        case "Mxfp4":
            return _by_group(_e2m1(values), (scales.double() - 127).exp2())
        case "Int4":
            codes = _nibbles(values).double().unflatten(1, (scales.shape[1], -1))
            zeros = 8 if w.zero_points is None else w.zero_points[expert][..., None]
            return _by_group((codes - zeros).flatten(1), scales.double())
    raise TypeError(type(w))


def _nibbles(packed):
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2).long()


def _e2m1(packed):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=packed.device).double()
    return torch.cat([magnitudes, -magnitudes])[_nibbles(packed)]


def _by_group(values, scales):
    return values * scales.repeat_interleave(values.shape[1] // scales.shape[1], 1)


def through_fp8(x):
    """Round to e4m3 with a scale for each 1 x 128, as the FP8 formats do to activations."""
    blocks = []
    for block in x.float().split(128, dim=1):
        scale = (block.abs().amax(1, keepdim=True) / 448).clamp(min=1e-30)
        blocks.append((block / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale.to(x.dtype))
    return torch.cat(blocks, dim=1)


def activate(y, activation="silu", gate=None):
    if activation == "relu2":
        return y.relu().square()
    match gate or ("alternating" if activation == "gpt_oss" else "first"):
        case "first":
            g, u = y.chunk(2, dim=-1)
        case "second":
            u, g = y.chunk(2, dim=-1)
        case "alternating":
            g, u = y[..., 0::2], y[..., 1::2]
    if activation == "gpt_oss":
        g, u = g.clamp(max=7), u.clamp(-7, 7)
        return g * (1.702 * g).sigmoid() * (u + 1)
    return {"silu": silu, "gelu_tanh": partial(gelu, approximate="tanh")}[activation](g) * u


def moe(
    x,
    w_up,
    w_down,
    weights,
    experts,
    *,
    activation="silu",
    gate=None,
    up_bias=None,
    down_bias=None,
    expert_map=None,
    weight_on_input=False,
    dtype=torch.float64,
    rounding=lambda activations: activations,
):
    """Multiply in `dtype`. `rounding`, such as `through_fp8`, is applied before each projection."""
    if expert_map is not None:
        known = (experts >= 0) & (experts < len(expert_map))
        experts = expert_map[experts * known].where(known, -1)
    count = len(w_up if isinstance(w_up, torch.Tensor) else w_up.values)
    total = torch.zeros(x.shape, dtype=torch.promote_types(dtype, torch.float32), device=x.device)
    for expert in set(experts.unique().tolist()) & set(range(count)):
        tokens, places = torch.where(experts == expert)
        weight = weights[tokens, places, None].to(total.dtype)
        up = rounding(x[tokens].to(dtype)) @ real(w_up, expert).to(dtype).T
        if weight_on_input:
            up, weight = (up * weight).to(dtype), 1
        if up_bias is not None:
            up += up_bias[expert].to(dtype)
        down = rounding(activate(up, activation, gate)) @ real(w_down, expert).to(dtype).T
        if down_bias is not None:
            down += down_bias[expert].to(dtype)
        total.index_add_(0, tokens, weight * down.to(total.dtype))
    return total.to(dtype)

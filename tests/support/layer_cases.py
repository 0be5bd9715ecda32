"""Builds the inputs of a mixture-of-experts layer in every format, and judges its results."""

import torch

from jitcache import ops
from support import moe_reference
from support.decode_cases import E4M3
from support.decode_reference import assert_accurate

FORMATS = ["plain", "block_fp8", "channel_fp8", "nvfp4", "mxfp4", "int4", "int4_zero_points"]

# Against a reference that quantises the activations too. A sum that differs in its last bits may
# round to the next e4m3 value, which is up to an eighth away.
FP8_ROW_ERROR = 0.04


def make_weights(name, experts, rows, k, dtype=torch.bfloat16, device="cuda", group=32, halves=1):
    """Each row's norm is about 1, and every scale differs from its neighbours."""

    def scales(*shape, unit):
        return (0.5 + torch.rand(experts, *shape, device=device)) * unit / k**0.5

    def integers(stop, *shape):
        return torch.randint(stop, (experts, rows, *shape), dtype=torch.uint8, device=device)

    if name in ("plain", "block_fp8", "channel_fp8"):
        normal = torch.randn(experts, rows, k, device=device)
    match name:
        case "plain":
            return (normal / k**0.5).to(dtype)
        case "block_fp8":
            return ops.BlockFp8(normal.to(E4M3), scales(-(-rows // 128), -(-k // 128), unit=1))
        case "channel_fp8":
            return ops.ChannelFp8(normal.to(E4M3), scales(rows, unit=1))
        case "nvfp4":
            blocks = (1 + 30 * torch.rand(experts, rows, k // 16, device=device)).to(E4M3)
            whole = scales(halves, unit=0.02).squeeze(1)
            return ops.Nvfp4.from_modelopt(integers(256, k // 2), blocks, weight_scale_2=whole)
        case "mxfp4":
            exponents = integers(3, k // 32) + (124 - k.bit_length() // 2)
            return ops.Mxfp4.from_checkpoint(integers(256, k // 32, 16), exponents)
    zeros = integers(16, k // group) if name == "int4_zero_points" else None
    values = integers(256, k // 2).view(torch.int32)
    return ops.Int4.from_checkpoint(values, scales(rows, k // group, unit=0.2).to(dtype), zeros)


def make_routing(tokens, experts, top_k, skew=0, device="cuda"):
    """With more skew, the tokens agree more on their experts."""
    logits = torch.randn(tokens, experts, device=device) + skew * torch.randn(
        experts, device=device
    )
    best, chosen = logits.topk(top_k)
    return best.softmax(-1), chosen.int()


def make_layer(
    format="plain",
    tokens=29,
    experts=8,
    top_k=2,
    hidden=416,
    inner=256,
    dtype=torch.bfloat16,
    device="cuda",
    *,
    skew=0,
    biases=False,
    group=32,
    **options,
):
    """Return `moe`'s arguments by name."""
    torch.manual_seed(0)
    halves = 1 if options.get("activation") == "relu2" else 2
    spread = 4 if options.get("activation") == "gpt_oss" else 1  # to reach its limit
    arguments = {
        "x": spread * torch.randn(tokens, hidden, device=device).to(dtype),
        "w_up": make_weights(format, experts, halves * inner, hidden, dtype, device, group, halves),
        "w_down": make_weights(format, experts, hidden, inner, dtype, device, group),
    }
    routed = len(options["expert_map"]) if "expert_map" in options else experts
    arguments["weights"], arguments["experts"] = make_routing(tokens, routed, top_k, skew, device)
    for name, rows in (("up_bias", halves * inner), ("down_bias", hidden)) if biases else ():
        arguments[name] = torch.randn(experts, rows, device=device).to(dtype) / 2
    return arguments | options


def check(arguments, out):
    arguments = {name: it for name, it in arguments.items() if name != "pdl"}
    if isinstance(arguments["w_up"], ops.BlockFp8 | ops.ChannelFp8):
        exact = moe_reference.moe(**arguments, rounding=moe_reference.through_fp8)
        assert ((out - exact).norm(dim=1) <= FP8_ROW_ERROR * exact.norm(dim=1)).all()
    else:
        plain = moe_reference.moe(**arguments, dtype=arguments["x"].dtype)
        assert_accurate(out, moe_reference.moe(**arguments), plain)


def run(arguments):
    """Call the operator with NaN in its output and in its temporary memory, and check it."""
    out = torch.full_like(arguments["x"], torch.nan)
    for size in (2**19, 2**20, 2**26):  # the allocator hands these out again
        torch.full((size,), 255, dtype=torch.uint8, device=out.device)
    ops.moe(**arguments, out=out)
    check(arguments, out)
    return out

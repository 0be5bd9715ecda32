"""Each conversion, held against the packer and the dequantiser of the library that it is for."""

from functools import partial

import pytest
import torch

from jitcache import UsageError, ops
from support import moe_reference, packers
from support.moe_on_cpu import rehearse

EXPERTS, HIDDEN, INNER = 2, 256, 128


def compressed(preset, **changes):
    return "compressed-tensors", partial(packers.compressed_tensors, preset=preset, **changes)


# The format; `quant_method`; and the packer.
CASES = {
    "compressed INT4": ("Int4", *compressed("W4A16")),
    "compressed INT4, groups of 32": ("Int4", *compressed("W4A16", group_size=32)),
    "compressed INT4 by row": ("Int4", *compressed("W4A16", strategy="channel", group_size=None)),
    "compressed INT4, zero points": ("Int4", *compressed("W4A16_ASYM", group_size=64)),
    "compressed FP8 by tensor": ("ChannelFp8", *compressed("FP8")),
    "compressed FP8 by row": ("ChannelFp8", *compressed("FP8_DYNAMIC")),
    "compressed FP8 by block": ("BlockFp8", *compressed("FP8_BLOCK")),
    "compressed NVFP4": ("Nvfp4", *compressed("NVFP4")),
    "compressed MXFP4": ("Mxfp4", *compressed("MXFP4A16")),
    "AWQ": ("Int4", "awq", packers.awq),
    "AWQ, groups of 32": ("Int4", "awq", partial(packers.awq, group_size=32)),
    "GPTQ": ("Int4", "gptq", packers.gptq),
    "GPTQ, zero points": ("Int4", "gptq", partial(packers.gptq, group_size=64, symmetric=False)),
    "ModelOpt's NVFP4": ("Nvfp4", "modelopt", packers.modelopt_nvfp4),
    "gpt-oss's MXFP4": ("Mxfp4", "mxfp4", packers.gpt_oss_mxfp4),
}


@pytest.fixture(scope="module", autouse=True)
def libraries():
    with packers.on_the_path():
        torch.manual_seed(0)
        yield


def quantise(packer, rows=INNER, k=HIDDEN):
    """Each matrix, row and group has a size of its own, so that no scale can stand for another."""
    sizes = torch.rand(EXPERTS, 1, 1).add(0.2) * torch.rand(EXPERTS, rows, k // 32).add(0.2)
    matrices = torch.randn(EXPERTS, rows, k) * sizes.repeat_interleave(32, 2) / 8
    tensors, reals = zip(*map(packer, matrices.bfloat16()), strict=True)
    stacked = {name: torch.stack([it[name] for it in tensors]) for name in tensors[0]}
    return stacked, torch.stack(reals)


def assert_stands_for(weights, reals):
    """A dequantiser rounds its product, and NVFP4's its quotient of scales too."""
    found = torch.stack([moe_reference.real(weights, it) for it in range(EXPERTS)])
    torch.testing.assert_close(found, reals.double(), rtol=torch.finfo(reals.dtype).eps * 2, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_weights_stand_for_what_their_library_says(case):
    kind, method, packer = CASES[case]
    (gate, real_gate), (up, real_up) = quantise(packer), quantise(packer)
    down, real_down = quantise(packer, HIDDEN, INNER)
    w_up, w_down = ops.convert_weights(method, gate, up), ops.convert_weights(method, down)
    assert type(w_up).__name__ == type(w_down).__name__ == kind
    assert_stands_for(w_up, torch.cat([real_gate, real_up], 1))
    assert_stands_for(w_down, real_down)

    convert = partial(ops.convert_weights, method, dtype=torch.bfloat16)
    routing = torch.ones(3, 2), torch.zeros(3, 2, dtype=torch.int32)
    rehearse(torch.zeros(3, HIDDEN).bfloat16(), convert(gate, up), convert(down), *routing)


def test_gptq_has_zero_points_only_where_they_are_not_8():
    tensors, reals = quantise(packers.gptq)
    assert ops.convert_weights("gptq", tensors).zero_points is None
    second = tensors | {"qzeros": tensors["qzeros"] + 0x11111111}
    assert_stands_for(ops.convert_weights("gptq_v2", second), reals)


def test_deepseeks_fp8_is_as_transformers_reads_it():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    values = torch.randn(EXPERTS, 256, 384).to(torch.float8_e4m3fn)
    scales = torch.rand(EXPERTS, 2, 3)
    weights = ops.convert_weights("fp8", {"weight": values, "weight_scale_inv": scales})
    assert_stands_for(weights, Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32))


@pytest.mark.parametrize(
    ("method", "packer", "change", "message"),
    [
        ("gptq", partial(packers.gptq, act_order=True), {}, "g_idx must keep each group's"),
        ("gptq", packers.gptq, {"qzeros": lambda it: it | 15}, "is it gptq_v2"),
        ("gptq", packers.awq, {"qzeros": torch.zeros_like}, "need a scale for each multiple"),
        ("awq", packers.gptq, {}, "need a scale for each multiple of 32 channels"),
        ("awq", partial(packers.awq, group_size=16), {}, "multiple of 32 channels"),
        ("awq", packers.awq, {"scales": lambda it: it[0]}, "scales must have 3 dimensions"),
        ("awq", packers.awq, {"qzeros": lambda it: it[:, :1]}, "must match the scales"),
        ("awq", packers.awq, {"qzeros": lambda it: it.float()}, "qzeros must be int32"),
        ("awq", packers.awq, {"bias": lambda _: torch.ones(2, 128)}, "has no use for bias"),
        ("awq", packers.awq, {"scales": lambda it: 1.0}, "scales must be a torch tensor"),
        ("awk", packers.awq, {}, "did you mean awq"),
        (*compressed("W8A16"), {}, "must have 4 bits for each channel"),
        (*compressed("FP8_BLOCK", block_structure=[64, 64]), {}, "each tensor, row or 128 x 128"),
        ("modelopt", compressed("NVFP4")[1], {}, "weight is missing"),
        ("compressed-tensors", packers.modelopt_nvfp4, {}, "weight must be float8_e4m3fn"),
    ],
)
def test_refusals(method, packer, change, message):
    tensors, _ = quantise(packer)
    tensors |= {name: changed(tensors.get(name)) for name, changed in change.items()}
    with pytest.raises(UsageError, match=message):
        ops.convert_weights(method, tensors)


def test_parts_must_be_alike():
    (tensors, _), (longer, _) = quantise(packers.awq), quantise(packers.awq, rows=256)
    with pytest.raises(UsageError, match="same dtype, shape and device"):
        ops.convert_weights("awq", tensors, longer)
    with pytest.raises(UsageError, match="same names"):
        ops.convert_weights("awq", tensors, {})


def test_no_block_of_fp8_spans_two_parts():
    def part(rows, k, scales):
        return {"weight": torch.ones(1, rows, k).to(torch.float8_e4m3fn), "weight_scale": scales}

    by_block = part(200, 256, torch.rand(1, 2, 2))
    with pytest.raises(UsageError, match="128 x 128 block"):
        ops.convert_weights("fp8", by_block, by_block)
    gate, up = (part(96, 128, torch.full((1, 1, 1), it)) for it in (2.0, 3.0))
    reals = torch.tensor([2.0, 3.0]).repeat_interleave(96)[:, None].expand(192, 128)
    assert torch.equal(moe_reference.real(ops.convert_weights("fp8", gate, up), 0), reals.double())

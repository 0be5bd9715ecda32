"""A layer's host side, which needs no GPU: its checks, its launches and its variants."""

import pytest
import torch

from jitcache import UsageError, ops
from jitcache.ops.catalog import OPERATORS
from jitcache.ops.moe.formats import format_of
from jitcache.ops.moe.layer import config
from jitcache.ops.moe.layer.table import COMBINE_PARAMS
from support.layer_cases import FORMATS, make_layer


def layer(format="plain", tokens=5, **options):
    return make_layer(format, tokens, 4, 2, 128, 128, device="cpu", **options)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_takes_four_launches_and_new_counts_make_no_plan(format, fake_gpu):
    ops.moe(**layer(format, biases=True))
    names = [it.cubin.name for it in fake_gpu.take_launches()]
    assert names == ["moe_dispatch", "grouped_gemm", "grouped_gemm", "moe_combine"]
    plans = fake_gpu.plans
    for tokens in (1, 2, 16):
        assert ops.moe(**layer(format, tokens, biases=True)).shape == (tokens, 128)
    assert fake_gpu.plans == plans


def test_passes_cover_a_large_batch_once(fake_gpu):
    out = ops.moe(**layer(tokens=70_001))
    combines = fake_gpu.take_launches()[3::4]
    assert [it.grid[0] for it in combines] == [23_334, 23_334, 23_333]
    starts = [it.field(0, COMBINE_PARAMS, "out") for it in combines]
    assert starts == [out[first].data_ptr() for first in (0, 23_334, 46_668)]


def test_passes_refuse_an_output_that_would_overwrite_later_tokens(fake_gpu):
    arguments = layer(tokens=40_000)
    whole = torch.zeros(40_001, 128, dtype=torch.bfloat16)
    with pytest.raises(UsageError, match="out must be x itself, or lie apart from it"):
        ops.moe(**arguments | {"x": whole[:-1]}, out=whole[1:])


def test_no_tokens_launch_nothing(fake_gpu):
    assert ops.moe(**layer(tokens=0)).shape == (0, 128) and not fake_gpu.launches


@pytest.mark.parametrize("format", FORMATS)
def test_prebuilding_covers_every_token_count(format):
    row = {"dtype": "bf16", "format": format, "activation": "gpt_oss"}
    stages = (config.stages(row | {"mean_tokens": n / 2}, "sm_90a") for n in range(1000))
    chosen = {str(stage[0]) for it in stages for stage in it}
    assert chosen == set(map(str, OPERATORS["moe"].builds(row)))


@pytest.mark.parametrize("format", FORMATS)
def test_a_custom_op_tells_the_format_from_its_tensors(format):
    w, kind = layer(format)["w_up"], OPERATORS["moe"].table["w_up"].kind
    restored = kind.from_schema([w] if format == "plain" else kind.to_schema(w))
    assert type(restored) is type(w) and format_of(restored).name == format


def test_the_two_nvfp4_conventions_are_told_apart():
    values, scales, _ = layer("nvfp4")["w_down"]
    assert ops.Nvfp4.from_modelopt(values, scales, weight_scale_2=4.0).global_scale == 0.25
    own = ops.Nvfp4.from_compressed_tensors(values, scales.contiguous(), weight_global_scale=4.0)
    assert own.global_scale == 4 and own.scales.stride(1) == 16
    assert torch.equal(own.scales.float(), scales.float())


def member(name, **changes):
    return lambda it: {
        name: it[name]._replace(**{k: f(getattr(it[name], k)) for k, f in changes.items()})
    }


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("plain", lambda it: {"x": it["x"][None]}, r"x must be \[tokens, H\]"),
        ("plain", lambda it: {"x": it["x"].float()}, "x's dtype must be float16 or bfloat16"),
        ("plain", lambda it: {"x": it["x"].half()}, "w_up must have x's dtype"),
        ("plain", lambda it: {"x": it["x"][:, :64]}, "x must have w_up's K of 128"),
        ("plain", lambda it: {"w_up": it["w_up"][0]}, r"w_up must be \[experts, F, K\]"),
        ("plain", lambda it: {"w_down": it["w_down"].mT}, "w_down must have K contiguous"),
        ("plain", lambda it: {"w_down": it["w_down"][:3]}, "w_down must have 4 experts"),
        ("plain", lambda it: {"activation": "relu2"}, "a K of 256, to go with w_up and relu2"),
        ("plain", lambda it: {"activation": "relu2", "gate": "first"}, "relu2 has no gate"),
        ("plain", lambda it: {"activation": "gelu"}, "no activation gelu"),
        ("plain", lambda it: {"up_bias": torch.ones(4, 256)}, r"up_bias must be bfloat16 \[4, 256"),
        ("plain", lambda it: {"experts": it["experts"].short()}, "experts must be int32 or int64"),
        ("plain", lambda it: {"experts": torch.ones(5, 33).int()}, "a top_k of 1 to 32"),
        ("plain", lambda it: {"experts": it["experts"][:4]}, r"experts must be int32 \[5, 2\]"),
        ("plain", lambda it: {"weights": it["weights"].half()}, "weights must be float32, or"),
        ("plain", lambda it: {"weights": torch.ones(2, 5).T}, "weights must be contiguous"),
        ("plain", lambda it: {"expert_map": torch.arange(4)}, "expert_map must be int32"),
        ("plain", lambda it: {"out": it["x"].half()}, r"out must be bfloat16 \[5, 128\]"),
        ("int4", lambda it: {"w_down": it["x"]}, "one format, not int4 and plain"),
        ("int4", member("w_up", scales=torch.Tensor.half), "w_up's scales must be bfloat16"),
        ("int4", member("w_up", scales=lambda it: it[..., :3]), "groups of 32, 64 or 128"),
        ("int4_zero_points", member("w_up", zero_points=torch.Tensor.int), "must be uint8"),
        ("mxfp4", member("w_up", scales=torch.Tensor.contiguous), "Mxfp4.from_checkpoint"),
        ("mxfp4", lambda it: {"x": it["x"].half()}, "x's dtype must be bfloat16"),
        ("block_fp8", lambda it: {"gate": "alternating"}, "the gate's rows first or second"),
        ("channel_fp8", member("w_down", scales=lambda it: it[:, :2]), r"\[4, 128\] or \[4\]"),
        ("nvfp4", member("w_down", global_scale=lambda _: torch.ones(4, 2)), "1 or 4 float32"),
    ],
)
def test_wrong_arguments_are_named(format, change, message):
    arguments = layer(format)
    with pytest.raises(UsageError, match=message):
        ops.moe(**arguments | change(arguments))

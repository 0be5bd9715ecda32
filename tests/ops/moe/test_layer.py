"""A whole layer on the GPU, against float64."""

import pytest
import torch

from jitcache import ops
from support.layer_cases import FORMATS, check, make_layer, make_routing, run
from support.pairwise import pairwise

pytestmark = pytest.mark.gpu

FAMILIES = pytest.mark.parametrize("format", ["plain", "block_fp8", "mxfp4"])


@pytest.mark.parametrize("tokens", [1, 32, 50, 96, 150, 500, 1500])  # which reach each tile
@FAMILIES
def test_tiles(format, tokens):
    run(make_layer(format, tokens))


SWEEP = {
    "format": FORMATS,
    "tokens": [3, 30, 700],
    "activation": ["silu", "gelu_tanh", "gpt_oss"],
    "gate": [None, "first", "second", "alternating"],
    "inner": [96, 384],
    "biases": [False, True],
    "weight_on_input": [False, True],
    "skew": [0, 5],
    "pdl": [False, True],
}


def allowed(row):
    alternates = row["gate"] == "alternating" or (
        row["activation"] == "gpt_oss" and not row["gate"]
    )
    return row["format"] != "block_fp8" or (row["inner"] % 128 == 0 and not alternates)


@pytest.mark.parametrize("row", pairwise(SWEEP, allowed))
def test_in_pairs(row):
    run(make_layer(**row))


@pytest.mark.parametrize(
    ("format", "tokens"), [("plain", 9), ("plain", 700), ("channel_fp8", 700), ("nvfp4", 9)]
)
def test_squared_relu(format, tokens):
    run(make_layer(format, tokens, inner=288, activation="relu2", biases=True))


@pytest.mark.parametrize("format", ["plain", "block_fp8", "nvfp4", "int4_zero_points"])
def test_float16(format):
    run(make_layer(format, dtype=torch.half, biases=True))


@pytest.mark.parametrize("group", [64, 128])
@pytest.mark.parametrize("format", ["int4", "int4_zero_points"])
def test_int4_groups(format, group):
    run(make_layer(format, hidden=640, inner=384, group=group))


def test_fp8_with_one_scale_for_each_expert():
    arguments = make_layer("channel_fp8")
    for name in ("w_up", "w_down"):
        arguments[name] = arguments[name]._replace(scales=arguments[name].scales[:, 0])
    run(arguments)


@pytest.mark.parametrize("tokens", [1, 300])
def test_gpt_oss_sizes(tokens):
    run(make_layer("mxfp4", tokens, 6, 4, 2880, 2880, activation="gpt_oss", biases=True))


@pytest.mark.parametrize("tokens", [1, 9, 60, 130])
@FAMILIES
def test_tiles_that_are_split_along_k_repeat_bit_for_bit(format, tokens):
    arguments = make_layer(format, tokens, hidden=4128, inner=2304)
    out = run(arguments)
    assert all(torch.equal(ops.moe(**arguments), out) for _ in range(20))


@FAMILIES
@pytest.mark.parametrize(("tokens", "skew"), [(70, 0), (3000, 0), (3000, 3)])
def test_512_experts_repeat_bit_for_bit(format, tokens, skew):
    arguments = make_layer(format, tokens, 512, 10, 256, 128, skew=skew)
    out = run(arguments)
    assert all(torch.equal(ops.moe(**arguments), out) for _ in range(10))


@FAMILIES
@pytest.mark.parametrize("tokens", [5, 900])
def test_experts_that_are_elsewhere_or_unknown_add_nothing(format, tokens):
    expert_map = torch.tensor([-1, 2, -1, 0, 3, 99, 1, -1], dtype=torch.int32, device="cuda")
    arguments = make_layer(format, tokens, 4, 3, biases=True, expert_map=expert_map)
    experts = arguments["experts"] = arguments["experts"].long()
    experts[0], experts[1, 0], experts[2, 1], experts[3, 2] = -1, 8, 2**32 + 1, -(2**40)
    out = run(arguments)
    assert not out[0].any()
    arguments["weights"][0] = torch.nan
    assert torch.equal(ops.moe(**arguments), out)
    experts[:] = 0
    assert not ops.moe(**arguments).any()


@pytest.mark.parametrize("weight_on_input", [False, True])
def test_16_bit_weights_and_a_repeated_expert(weight_on_input):
    arguments = make_layer(top_k=3, weight_on_input=weight_on_input)
    arguments["weights"] = arguments["weights"].bfloat16()
    arguments["experts"][:, 2] = arguments["experts"][:, 0]
    run(arguments)


@FAMILIES
def test_a_large_batch_runs_in_passes_in_place_and_in_bounded_memory(format):
    arguments = make_layer(format, 32_771, 16, 8, 256, 128, skew=1)
    out = run(arguments)
    torch.cuda.reset_peak_memory_stats()
    ops.moe(**arguments, out=arguments["x"])
    temporary = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert temporary <= (65_536 + 15 * 16) * (2 * 256 + 2 * 128 + 12) + 8192 * 2 * 256
    assert torch.equal(arguments["x"], out)


@FAMILIES
def test_a_nan_stays_in_its_token(format):
    arguments = make_layer(format, 300)
    out = ops.moe(**arguments)
    arguments["x"][7, 3] = torch.nan
    spoilt = ops.moe(**arguments)
    assert spoilt[7].isnan().all()
    spoilt[7] = out[7]
    assert torch.equal(spoilt, out)


@FAMILIES
def test_strided_tokens_and_output(format):
    arguments = make_layer(format)
    whole = torch.full((29, 1000), 7, dtype=torch.bfloat16, device="cuda")
    arguments["x"] = whole[:, 8:424].copy_(arguments["x"])
    check(arguments, ops.moe(**arguments, out=whole[:, 432:848]))
    assert (whole[:, 424:432] == 7).all() and (whole[:, 848:] == 7).all()


@FAMILIES
@pytest.mark.parametrize("tokens", [4, 600])
def test_one_graph_serves_any_routing(format, tokens):
    arguments, graph = make_layer(format, tokens, 32, 4, hidden=1280), torch.cuda.CUDAGraph()
    ops.moe(**arguments)
    with torch.cuda.graph(graph):
        ops.moe(**arguments)
        out = ops.moe(**arguments)
    for skew in (0, 2, 100):
        weights, experts = make_routing(tokens, 32, 4, skew)
        arguments["weights"].copy_(weights), arguments["experts"].copy_(experts)
        graph.replay()
        check(arguments, out)


def test_no_tokens():
    assert ops.moe(**make_layer(tokens=0)).shape == (0, 416)

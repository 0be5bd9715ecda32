"""Latent attention on the GPU."""

import math
import random

import pytest
import torch

from jitcache.ops import helix_merge, latent_attention
from support.latent_cases import E4M3, SCALED, check, make_case, run
from support.pairwise import pairwise

pytestmark = pytest.mark.gpu

F16, BF16 = torch.half, torch.bfloat16
FORMATS = {
    "bf16": {"dtype": BF16},
    "fp16": {"dtype": F16},
    "bf16 over e4m3": {"dtype": BF16, "kv_dtype": E4M3},
    "fp16 over e4m3": {"dtype": F16, "kv_dtype": E4M3},
    "656 bytes": {"dtype": BF16, "kv_dtype": SCALED},
}
ONE_OF_EACH = ["bf16", "bf16 over e4m3", "656 bytes"]


def random_batch(seed, requests, longest):
    rng = random.Random(seed)
    queries = rng.choices([0, 1, 1, 2, 3, 5], k=requests)
    return [(count, count + rng.choice([0, rng.randrange(longest)])) for count in queries]


# Between them they take all three kinds of schedule.
BATCHES = {
    "short": [70, 0, 1, 64, 128, 17, 191],
    "one long": [20_001],
    "equal": [1000] * 8,
    "ragged": [3000, 0, 1, 9000, 130, 5000, 0],
    "drafts": [(2, 65), (0, 40), (4, 4), (3, 0), (1, 2500), (0, 0), (5, 3), (7, 4099)],
    "a prompt": [(150, 150), (70, 400)],
    "many": random_batch(0, 150, 200),
    "many and one long": [*random_batch(1, 70, 400), (3, 12_000)],
}
AXES = {
    "cache": list(FORMATS),
    "batch": list(BATCHES),
    "heads": [8, 16, 20, 64, 96, 128],
    "page": [1, 8, 16, 64, 256],
    "pair": [False, True],
    "page_padding": [0, 48],
    "stats": [False, True],
}


@pytest.mark.parametrize("row", pairwise(AXES, lambda _: True), ids=lambda it: str([*it.values()]))
def test_dense(row):
    layout = {name: row[name] for name in ("heads", "page", "pair", "page_padding")}
    run(make_case(BATCHES[row["batch"]], **FORMATS[row["cache"]], **layout), row["stats"])


@pytest.mark.parametrize("cache", FORMATS)
@pytest.mark.parametrize(
    ("top_k", "counts", "heads", "page"),
    [
        (2048, [2048, 0, 1, 700, 2047], 128, 64),
        (100, [100, 3, 0, 64] * 40, 64, 1),
        (640, [0, 0], 16, 16),
        (1, [1, 0], 8, 64),
    ],
)
def test_sparse(cache, top_k, counts, heads, page):
    layout = {"heads": heads, "page": page, "page_padding": 32}
    run(make_case(counts, top_k=top_k, **FORMATS[cache], **layout), with_stats=heads != 64)


def test_indices_may_repeat_and_lie_outside_the_cache():
    case = make_case([200, 200], top_k=200, kv_dtype=SCALED)
    indices = case.arguments["indices"]
    indices[0, 100:] = indices[0, :100]
    slots = math.prod(case.arguments["kv_cache"].shape[:2])
    indices[1, :4] = torch.tensor([slots, 2**31 - 1, -2, -(2**31)])
    run(case)


@pytest.mark.parametrize("cache", ONE_OF_EACH)
@pytest.mark.parametrize("top_k", [None, 320])
def test_a_cache_past_4_gib(cache, top_k):
    first_page = 2**32 // (64 * 576 * (2 if cache == "bf16" else 1)) + 1
    run(make_case([300, 129], heads=128, top_k=top_k, first_page=first_page, **FORMATS[cache]))


@pytest.mark.parametrize("cache", ONE_OF_EACH)
def test_a_history_split_over_8_ranks_merges_to_the_whole(cache):
    lengths = [5000, 130, 0, 64]
    case = make_case(lengths, heads=32, **FORMATS[cache])
    table, results = case.arguments["page_table"], []
    for rank in range(8):  # it has every eighth page
        own = [sum(position // 64 % 8 == rank for position in range(it)) for it in lengths]
        shard = {"seq_lens": table.new_tensor(own), "page_table": table[:, rank::8].contiguous()}
        results.append(latent_attention(**case.arguments | shard, stats=True))
    check(case, *helix_merge(*map(torch.stack, zip(*results, strict=True)), out_stats=True))


@pytest.mark.parametrize("batch", ["short", "ragged"])
def test_log_sum_exp(batch):
    arguments = make_case(BATCHES[batch]).arguments
    out, stats = latent_attention(**arguments, stats=True)
    same, lse = latent_attention(**arguments, stats=True, lse=True)
    assert torch.equal(out, same)
    torch.testing.assert_close(lse, stats[..., 0] + stats[..., 1].log())


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("scale", [0.0, -0.07, 2.0, 100.0])
def test_any_scale_from_the_device(dtype, scale):
    """Under the large ones, later tiles raise the maxima by far."""
    case = make_case([700, 3000] * 40, dtype=dtype)
    case.arguments["scale"] = torch.tensor([scale], device="cuda")
    run(case)


@pytest.mark.parametrize("size", [1e-20, 1e-3, 1e6])
def test_a_tokens_scales_may_have_any_value(size):
    case = make_case([500], kv_dtype=SCALED)
    case.arguments["kv_cache"][..., 512:528].view(torch.float32).mul_(size)
    case.arguments["q"][..., :512] /= size
    run(case)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_every_e4m3_value_is_read_exactly(dtype):
    case = make_case([1], dtype=dtype, kv_dtype=E4M3, page=1)
    codes = torch.arange(576, device="cuda").byte()
    codes[codes % 128 == 127] = 0  # NaN
    case.arguments["kv_cache"].view(torch.uint8)[:] = codes
    out = latent_attention(**case.arguments | {"kv_scale": 1.0})
    assert (out == codes[:512].view(E4M3).to(dtype)).all()


def test_a_strided_result():
    case = make_case(BATCHES["ragged"], heads=24)
    whole = torch.zeros(24, len(BATCHES["ragged"]), 576, dtype=BF16, device="cuda")
    check(case, latent_attention(**case.arguments, out=whole[..., :512].transpose(0, 1)))
    assert not whole[..., 512:].any()


@pytest.mark.parametrize("heads", [16, 128])
def test_a_graph_is_replayed_with_other_lengths(heads):
    case = make_case([(2, 6000), (1, 3000), (3, 500)], heads=heads)
    latent_attention(**case.arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = latent_attention(**case.arguments)
    for bounds, lengths in [([0, 2, 3, 6], [6000, 3000, 500]), ([0, 0, 5, 6], [9, 70, 0])] * 2:
        case.arguments["cu_seqlens"].copy_(torch.tensor(bounds))
        case.arguments["seq_lens"].copy_(torch.tensor(lengths))
        out.fill_(math.nan)
        graph.replay()
        check(case, out)


@pytest.mark.parametrize("heads", [16, 128])
def test_results_repeat_while_other_streams_take_sms(heads):
    """The blocks of a launch then start far apart, and only some stay to merge."""
    case = make_case([30_000, 200, 9000], heads=heads)
    first, results = run(case), []
    streams = [torch.cuda.Stream() for _ in range(3)]
    for stream in streams * 30:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000)
            results.append(latent_attention(**case.arguments))
    torch.cuda.synchronize()
    assert all(torch.equal(first, it) for it in results)


def test_nothing_to_do():
    case = make_case([(0, 5), (0, 0)])
    run(case)
    arguments = make_case([5]).arguments
    arguments |= {name: arguments[name][:0] for name in ("q", "seq_lens", "page_table")}
    assert latent_attention(**arguments).shape == (0, 16, 512)

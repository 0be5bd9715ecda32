"""Paged attention on the GPU, over the batches that continuous batching makes."""

import random

import pytest
import torch

from jitcache.ops import paged_attention
from support.decode_cases import E4M3
from support.pairwise import pairwise
from support.prefill_cases import PAGED, make_case, run

pytestmark = pytest.mark.gpu

F16, BF16, INT8 = torch.half, torch.bfloat16, torch.int8
TYPES = {
    "fp16": (F16, F16, F16),
    "bf16": (BF16, BF16, BF16),
    "bf16 over e4m3": (BF16, E4M3, E4M3),
    "fp16 over int8": (F16, INT8, INT8),
    "e4m3": (E4M3, E4M3, E4M3),
}


def random_batch(seed, requests, longest):
    rng = random.Random(seed)
    queries = rng.choices([0, 1, 1, 1, 4, 20, 33, 150], k=requests)
    return [(count, count + rng.choice([0, rng.randrange(longest)])) for count in queries]


# (q_len, kv_len). The short ones are not split, and the others are.
BATCHES = {
    "short": [(1, 70), (0, 0), (130, 130), (5, 300), (0, 40), (1, 1), (3, 0), (40, 500)],
    "mixed": [(1, 3000), (200, 5000), (0, 9), (7, 7), (1, 130), (20, 9000), (300, 300), (2, 0)],
    "one decode": [(1, 30_000)],
    "one chunk": [(100, 20_000)],
    "many": random_batch(0, 100, 1500),
    "many and one long": [*random_batch(1, 70, 200), (3, 12_000)],
}
FEATURES = {
    "plain": {},
    "not causal": {"causal": False},
    "window": {"window": 1500},
    "short window": {"window": 3},
    "two-sided window": {"window": (1100, 60)},
    "chunks": {"chunk": 1700},
    "chunks, not causal": {"chunk": 90, "causal": False},
    "softcap": {"softcap": 3.0},
    "sinks": {"sinks": True},
    "alibi": {"alibi": True},
    "stats": {"stats": True, "sinks": True},
    "log-sum-exp": {"stats": True, "lse": True},
    "scales for each head": {"head_scales": True},
    "e4m3 output": {"out_dtype": E4M3, "out_scale": 20.0},
    "smaller V": {"head_dim": 192, "value_dim": 128},
}


def paged(q, kv, cu_seqlens, kv_lens, page_table, **options):
    return paged_attention(q, kv, cu_seqlens, kv_lens, page_table, **options)


def step(batch="mixed", types="bf16", heads=(8, 2), layout="NHD", **keywords):
    return make_case(BATCHES[batch], heads, dtypes=TYPES[types], layout=layout, **keywords)


@pytest.mark.parametrize("types", ["bf16", "bf16 over e4m3", "e4m3"])
@pytest.mark.parametrize("batch", BATCHES)
def test_batches_and_repeatability(batch, types):
    case = step(batch, types)
    out = run(case, paged)[:-3]
    assert all(torch.equal(paged(**case.arguments)[:-3], out) for _ in range(5))


@pytest.mark.parametrize("batch", ["short", "mixed"])
@pytest.mark.parametrize("feature", FEATURES)
def test_alone(feature, batch):
    run(step(batch, **FEATURES[feature]), paged)


@pytest.mark.parametrize("heads", [(3, 3), (7, 1), (12, 1), (16, 2), (71, 1), (256, 1)], ids=str)
def test_group_sizes(heads):
    run(make_case([(1, 2000), (37, 400), (2, 2)], heads, 64, layout="vLLM", alibi=True), paged)


@pytest.mark.parametrize("types", ["bf16", "bf16 over e4m3", "e4m3"])
@pytest.mark.parametrize("head_dim", [32, 72, 128, 256, 512])
@pytest.mark.parametrize("page", [1, 4])
def test_small_pages(page, head_dim, types):
    run(step("short", types, head_dim=head_dim, page=page, window=200), paged)


SWEEP = {
    "batch": ["short", "mixed", "many and one long"],
    "types": list(TYPES),
    "head_dim": [64, 128, 256, 512],
    "heads": [(2, 2), (5, 1), (8, 2)],
    "layout": PAGED,
    "page": [1, 2, 16, 256],
    "masking": ["plain", "not causal", "window", "two-sided window", "chunks"],
    "alibi": [None, True],
    "softcap": [None, 5.0],
    "sinks": [None, True],
    "stats": [None, True],
    "head_scales": [False, True],
    "pdl": [False, True],
}


@pytest.mark.parametrize("row", pairwise(SWEEP, lambda _: True))
def test_in_pairs(row):
    row = dict(row)
    run(step(**FEATURES[row.pop("masking")], **row), paged)


def test_one_graph_serves_any_mix():
    cases = [step(batch) for batch in ("mixed", "short", "one decode", "many")]

    def room_for_all(name):
        tensors = [it.arguments[name] for it in cases]
        tensors = [it[0] if isinstance(it, tuple) else it for it in tensors]
        return tensors[0].new_zeros([*map(max, *(it.shape for it in tensors))])

    names = ("q", "kv", "kv", "cu_seqlens", "kv_lens", "page_table")
    q, k, v, *lengths = buffers = [*map(room_for_all, names)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = paged_attention(q, (k, v), *lengths, layout="NHD", q_scale=2.0)

    def replay(q, kv, cu_seqlens, kv_lens, page_table, out, **_):
        lengths[0].fill_(int(cu_seqlens[-1]))
        for buffer, given in zip(buffers, (q, *kv, cu_seqlens, kv_lens, page_table), strict=True):
            buffer[tuple(map(slice, given.shape))] = given
        captured.fill_(torch.nan)
        graph.replay()
        out.copy_(captured[: len(out)])

    for case in cases * 2:
        run(case, replay)


def test_launches_that_wait_for_their_own_blocks_can_share_the_gpu():
    case = step("one chunk")
    expected, streams = paged(**case.arguments)[:-3], [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()
    outs = []
    for stream in streams * 10:
        with torch.cuda.stream(stream):
            outs.append(paged(**case.arguments))
    torch.cuda.synchronize()
    assert all(torch.equal(out[:-3], expected) for out in outs)

"""Each feature of decode attention and the generation step on the GPU, alone and in pairs."""

import random

import pytest
import torch

from jitcache.ops import Rope, decode_attention
from support.decode_cases import AWKWARD, CACHES, E4M3, LAYOUTS, make_case
from support.decode_reference import run
from support.pairwise import pairwise

pytestmark = pytest.mark.gpu

LENGTHS = [1, 0, 17, 64, 129, 300, 2500]
SHIFTED = {"cyclic_window": 200, "sink_tokens": 4, "position_shift": True}

FEATURES = {
    "window of one": {"window": 1},
    "window": {"window": 100},
    "long window": {"window": 1500},
    "softcap": {"softcap": 3.0},
    "high softcap": {"softcap": 50.0},
    "sinks": {"sinks": True},
    "stats": {"stats": True},
    "stats without the sinks": {"stats": True, "sinks": True},
    "e4m3 output": {"out_dtype": E4M3, "out_scale": 200.0},
    "scaled output": {"out_scale": 0.5},
    "cyclic": {"cyclic_window": 256},
    "cyclic with sink tokens": {"cyclic_window": 100, "sink_tokens": 5},
    "cyclic with many sink tokens": {"cyclic_window": 1000, "sink_tokens": 130},
    "cyclic and linear": {"cyclic_window": 100, "sink_tokens": 5, "layout": "linear"},
    "position shift": {**SHIFTED, "rope": Rope(128)},
    "partial position shift": {**SHIFTED, "rope": Rope(42, style="gptj")},
    "two beams": {"beams": 2, "layout": "pool"},
    "three beams": {"beams": 3},
    "four beams": {"beams": 4, "layout": "linear"},
    "one draft": {"drafts": (1, "ragged causal")},
    "causal drafts": {"drafts": (4, "causal")},
    "ragged drafts": {"drafts": (7, "ragged causal")},
    "tree": {"drafts": (33, "tree")},
    "any mask": {"drafts": (64, "any"), "stats": True},
    "tree deeper than its window": {"drafts": (64, "tree"), "window": 5, "sinks": True},
}


@CACHES
@pytest.mark.parametrize("feature", FEATURES)
def test_alone(feature, kv_dtype):
    run(make_case(LENGTHS, kv_dtype=kv_dtype, **FEATURES[feature]))


@pytest.mark.parametrize("head_dim", range(32, 257, 16))
def test_int8_at_every_head_size(head_dim):
    run(make_case(AWKWARD, (6, 2), head_dim, torch.half, torch.int8, step=True, rope=Rope(32)))


@CACHES
@pytest.mark.parametrize("layout", LAYOUTS)
def test_without_tma(layout, kv_dtype, as_ampere):
    run(make_case(AWKWARD, kv_dtype=kv_dtype, layout=layout, step=True))


SWEEP = {
    "dtype": [torch.half, torch.bfloat16],
    "kv_dtype": [None, E4M3, torch.int8],
    "head_dim": [32, 64, 80, 128, 208, 256, 512],
    "heads": [(2, 2), (15, 3), (16, 1), (32, 1)],
    "layout": LAYOUTS,
    "page": [8, 32, 256],
    "step": [False, True],
    "window": [None, 37, 700],
    "softcap": [None, 5.0],
    "sinks": [None, True],
    "stats": [None, True],
    "out_dtype": [None, E4M3],
    "cyclic_window": [None, 131, 1024],
    "sink_tokens": [None, 3],
    "position_shift": [None, True],
    "drafts": [None, None, (3, "causal"), (12, "tree"), (64, "tree")],
    "beams": [1, 1, 3],
    "pdl": [False, True],
    "ampere": [False, True],
}


def allowed(row):
    if not row["cyclic_window"] and (row["sink_tokens"] or row["position_shift"]):
        return False
    if row["position_shift"] and row["head_dim"] > 256:
        return False
    return row["beams"] == 1 or not (row["drafts"] or row["cyclic_window"])


@pytest.mark.parametrize("row", pairwise(SWEEP, allowed))
def test_in_pairs(row, request):
    row = dict(row)
    if row.pop("ampere"):
        request.getfixturevalue("as_ampere")
    if row["step"] or "position_shift" in row:
        row["rope"] = Rope(row["head_dim"] // 2)
    run(make_case(LENGTHS, **row))


def test_drafts_of_many_requests_repeat_bit_for_bit():
    case = make_case(random.Random(0).choices(range(900), k=150), drafts=(5, "tree"))
    out = run(case)[:-3]
    assert all(torch.equal(decode_attention(**case.arguments)[:-3], out) for _ in range(10))


def test_results_are_allocated_where_none_are_given():
    case = make_case(LENGTHS, stats=True, out_dtype=E4M3)
    out, stats = decode_attention(**case.arguments)
    assert torch.equal(out.view(torch.uint8), run(case).view(torch.uint8))
    assert stats.shape == (len(LENGTHS), 8, 2)
    assert stats[1].tolist() == [[-torch.inf, 0]] * 8

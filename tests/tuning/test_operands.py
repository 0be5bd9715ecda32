"""Which memory the autotuner saves and restores."""

import pytest
import torch

from jitcache import Kernel, UsageError
from jitcache.tuning.operands import changeable

SOURCE = """
struct Pair { float* out; const float* in; };
__global__ void k(float* __restrict__ y, const float* __restrict__ x, void* any, float** table,
                  const float* const* inputs, Pair pair, int n) {}
"""


@pytest.fixture
def spans(fake_gpu):
    structs = {"Pair": {"out": "pointer", "in": "pointer"}}
    cubin = Kernel.from_source(SOURCE, "k", structs=structs).compile(arch="sm_90a")
    nothing = dict.fromkeys(("y", "x", "any", "table", "inputs", "pair", "n"))
    nothing |= {"pair": {"out": None, "in": None}, "n": 1}

    def find(changes=None, **given):
        found = changeable(cubin, [*(nothing | given).values()], changes, 0)
        return [(it.label, it.address, it.size) for it in found]

    return find


def test_const_arrays_are_left_alone_and_a_view_spans_its_gaps(spans):
    y, x, out = torch.zeros(3, 4, 8)
    assert spans(y=y[1:, 2:4], x=x, any=x[:0], pair={"out": out, "in": x.data_ptr()}) == [
        ("argument 1", y[1:, 2:].data_ptr(), 4 * 18),
        ("argument 6's out", out.data_ptr(), 4 * 32),
    ]


@pytest.mark.parametrize(
    "given",
    [
        {"y": 4096},
        {"table": torch.zeros(2, dtype=torch.int64)},
        {"pair": bytes(16)},
        {"pair": {"out": 4096, "in": None}},
    ],
    ids=["address", "table", "bytes", "field"],
)
def test_what_may_hide_memory_is_refused_until_that_is_named(given, spans):
    with pytest.raises(UsageError, match="name all such arrays with changes="):
        spans(**given)
    hidden = torch.zeros(5)
    assert ("array 1 of changes", hidden.data_ptr(), 20) in spans([hidden], **given)

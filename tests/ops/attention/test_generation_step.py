"""The generation step on the GPU: rotation, the append, and long runs from one graph."""

import pytest
import torch
from cuda.bindings import driver

from jitcache.ops import Rope, generation_step
from jitcache.ops.attention.decode.config import APPEND
from support.decode_cases import AWKWARD, CACHES, E4M3, LAYOUTS, Case, Request, make_case
from support.decode_reference import check, run
from support.ropes import SCALINGS

pytestmark = pytest.mark.gpu


@CACHES
@pytest.mark.parametrize("layout", LAYOUTS)
def test_appends_to_every_cache(layout, kv_dtype):
    run(make_case(AWKWARD, kv_dtype=kv_dtype, layout=layout, step=True, bias=True, rope=Rope(128)))


@pytest.mark.parametrize("shift", [False, True], ids=["rotated", "shifted"])
@pytest.mark.parametrize("style", ["neox", "gptj"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_scalings(scaling, style, shift):
    rope = Rope(64, style=style, scaling=SCALINGS[scaling], max_positions=1024)
    cyclic = {"cyclic_window": 1500, "sink_tokens": 4, "position_shift": True} if shift else {}
    lengths = [1, 256, 257, 1024, 1025, 3000]
    run(make_case(lengths, dtype=torch.half, step=True, rope=rope, **cyclic))


@pytest.mark.parametrize("dim", [2, 30, 256])
def test_rotary_sizes_and_far_positions(dim):
    run(make_case([9, 120_000], (2, 1), 256, torch.half, step=True, rope=Rope(dim), window=99))


@pytest.mark.parametrize("style", ["neox", "gptj"])
@pytest.mark.parametrize("head_dim", range(32, 257, 16))
def test_every_head_size_with_many_heads(head_dim, style):
    rope = Rope(head_dim - 6, style=style)
    run(make_case([20, 3] * 70, (63, 9), head_dim, step=True, bias=True, rope=rope))


def test_vision_span():
    rope = Rope(128, vision_span=(10, 20))
    run(make_case([10, 11, 12, 13, 31, 32, 33, 500], step=True, rope=rope))


@pytest.mark.parametrize("kv_dtype", [E4M3, torch.int8], ids=str)
def test_the_cache_saturates(kv_dtype):
    scales = {"k_scale": torch.tensor(1e-3), "v_scale": torch.tensor(2e-3)}
    case = make_case([1, 50], kv_dtype=kv_dtype, step=True, **scales)
    run(case)
    assert case.cached(case.requests[0], 0).float().max() == (448 if kv_dtype is E4M3 else 127)


def test_many_heads_and_a_strided_qkv_that_stays_as_it_was():
    case = make_case([70, 3] * 70, (96, 48), step=True, bias=True, rope=Rope(128))
    qkv = case.arguments["qkv"]
    case.arguments["qkv"] = torch.cat([qkv, qkv], dim=1)[:, : qkv.shape[1]]
    run(case)
    assert torch.equal(case.arguments["qkv"], qkv)


def test_the_result_may_be_written_over_the_packed_rows():
    case = make_case([70, 3] * 70, (32, 8), step=True, rope=Rope(128))
    expected, qkv = run(case), case.arguments["qkv"]
    out = qkv.flatten()[: expected.numel()].view_as(expected)
    assert torch.equal(generation_step(**case.arguments, out=out), expected)


def test_append_leaves_shared_memory_for_the_attention():
    run(make_case([40], step=True))
    append = APPEND.specialize(dtype="bfloat16", kv_dtype="bfloat16").load_on(0).handle
    carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    assert driver.cuFuncGetAttribute(carveout, append)[1] == 100


def test_a_request_past_its_capacity_overwrites_nothing():
    case = make_case([40, 40], layout="linear", step=True)
    case.arguments["seq_lens"] += 4
    before = case.store.view(torch.uint8).clone()
    generation_step(**case.arguments)
    assert torch.equal(case.store.view(torch.uint8), before)


@pytest.mark.parametrize("ampere", [False, True])
def test_a_page_far_into_a_large_pool(ampere, request):
    if ampere:
        request.getfixturevalue("as_ampere")
    case = make_case([100, 700], step=True)
    k, v = case.arguments["kv_cache"]
    first = 2**32 // k[0].nbytes
    pool = torch.empty(first + len(k), 2, *k.shape[1:], dtype=k.dtype, device="cuda")
    pool[first:, 0], pool[first:, 1] = k, v
    case.arguments.update(kv_cache=pool, page_table=case.arguments["page_table"] + first)
    case.store = pool[first:].transpose(0, 1)
    run(case)


@pytest.mark.parametrize(
    ("kv_dtype", "shift"), [(torch.bfloat16, False), (E4M3, False), (torch.bfloat16, True)], ids=str
)
def test_300_steps_from_one_graph(kv_dtype, shift):
    """The cache starts empty. The reference keeps a history of its own, which never wraps."""
    size, sinks, page, steps, starts = 150, 4, 16, 300, [0, -70]
    table = torch.randperm(22, dtype=torch.int32, device="cuda").view(2, 11)
    cache = torch.full((22, 2, page, 2, 64), torch.nan, device="cuda").to(kv_dtype)
    rows = torch.randn(steps, 2, 12 * 64, dtype=torch.bfloat16, device="cuda")
    qkv, lengths = rows[0].clone(), torch.tensor(starts, dtype=torch.int32, device="cuda")
    features = {"cyclic_window": size, "sink_tokens": sinks, "position_shift": shift}
    features["rope"] = Rope(64)

    generation_step(qkv, cache, lengths, table, layout="NHD", **features)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        lengths += 1
        out = generation_step(qkv, cache, lengths, table, layout="NHD", **features)

    history = cache.new_empty(2, 2, steps, 2, 64)
    one = torch.ones(1, 1, dtype=torch.bool, device="cuda")
    for step in range(steps):
        qkv.copy_(rows[step])
        graph.replay()
        requests = []
        for i, length in enumerate(max(start + step + 1, 0) for start in starts):
            if (new := length - 1) >= 0:
                slot = new if new < sinks else page + (new - sinks) % (size - sinks)
                history[:, i, new] = cache[int(table[i, slot // page]), :, slot % page]
            kept = [t for t in range(length) if t < sinks or t >= length - size + sinks]
            kept = torch.tensor(kept, dtype=torch.long, device="cuda")
            pages = torch.full((2, len(kept)), i, device="cuda")
            requests.append(Request(length, one, one[0].long() - 1, kept, pages, kept))
        check(Case({"qkv": qkv, **features}, requests, history, out.shape), out)


def test_steps_back_to_back_see_each_other_s_tokens():
    """Each step starts while the last still runs, and must read what that one appended."""
    case = make_case([900, 60], step=True, rope=Rope(128))
    arguments, lengths = case.arguments, case.arguments["seq_lens"]
    rows = torch.randn(40, *arguments["qkv"].shape, device="cuda").bfloat16()
    calls = [{"qkv": row, "seq_lens": lengths - 39 + i} for i, row in enumerate(rows)]
    before = case.store.clone()

    def chain(pdl):
        case.store.copy_(before)
        return torch.stack([generation_step(**arguments | call, pdl=pdl) for call in calls])

    expected, graph = chain(pdl=False), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(pdl=True)
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, expected)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["heads first", "tokens first"])
def test_vllms_packed_cache_is_its_two_halves(order):
    torch.manual_seed(0)
    in_memory = torch.randn(12, 2, 16, 256, device="cuda").bfloat16().permute(order).contiguous()
    packed = in_memory.permute(order)
    pair = tuple(half.contiguous() for half in packed.chunk(2, dim=-1))
    table = torch.randperm(12, dtype=torch.int32, device="cuda").view(2, 6)
    qkv, lens = packed.new_empty(2, 12 * 128).normal_(), table.new_tensor([90, 17])
    expected = generation_step(qkv, pair, lens, table, layout="HND")
    assert torch.equal(generation_step(qkv, packed, lens, table), expected)
    assert torch.equal(packed, torch.cat(pair, dim=-1))

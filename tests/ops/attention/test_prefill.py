"""Prefill attention on the GPU: each feature alone and in pairs, against float64."""

import random

import pytest
import torch

from jitcache.ops import decode_attention, pack_mask, prefill_attention, quantize_blocks
from support.decode_cases import E4M3
from support.decode_reference import assert_accurate, half_step
from support.pairwise import pairwise
from support.prefill_cases import LAYOUTS, PACKED, attend, make_case, run

pytestmark = pytest.mark.gpu

F16, BF16, INT8 = torch.half, torch.bfloat16, torch.int8
TYPES = {
    "fp16": (F16, F16, F16),
    "bf16": (BF16, BF16, BF16),
    "e4m3": (E4M3, E4M3, E4M3),
    "int8": (INT8, INT8, INT8),
    "int8 with e4m3 V": (INT8, INT8, E4M3),
    "bf16 over e4m3": (BF16, E4M3, E4M3),
    "fp16 over int8": (F16, INT8, INT8),
}
FEATURES = {
    "no mask": {"causal": False},
    "window of one": {"window": 1},
    "window": {"window": 150},
    "two-sided window": {"window": (150, 40)},
    "window to the right": {"window": (None, 200)},
    "small chunks": {"chunk": 8},
    "chunks": {"chunk": 256},
    "odd chunks": {"chunk": 100},
    "chunks, not causal": {"chunk": 150, "causal": False},
    "scales for each head": {"head_scales": True},
    "log-sum-exp": {"stats": True, "lse": True},
    "custom mask": {"mask": True},
    "custom and causal": {"mask": True, "causal": True},
    "alibi": {"alibi": True, "heads": (6, 1)},
    "alibi of one rank": {"alibi": True, "head_offset": 8, "total_heads": 12},
    "given slopes": {"slopes": True, "causal": False},
    "softcap": {"softcap": 3.0},
    "sinks": {"sinks": True},
    "stats": {"stats": True, "sinks": True},
    "negative scale": {"scale": torch.tensor(-0.05)},
    "zero scale": {"scale": 0},
    "e4m3 output": {"out_dtype": E4M3, "out_scale": 20.0},
    "smaller V": {"head_dim": 192, "value_dim": 128},
    "one KV head each": {"heads": (3, 3)},
}


@pytest.mark.parametrize("types", ["bf16", "e4m3"])
@pytest.mark.parametrize("feature", FEATURES)
def test_alone(feature, types):
    run(make_case(dtypes=TYPES[types], **FEATURES[feature]))


@pytest.mark.parametrize("types", ["fp16", "e4m3", "bf16 over e4m3"])
@pytest.mark.parametrize("head_dim", [32, 40, 64, 72, 80, 96, 128, 160, 192, 256, 512])
def test_head_sizes(head_dim, types):
    run(make_case(head_dim=head_dim, dtypes=TYPES[types], layout="NHD", page=32))


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, window):
    run(make_case(layout=layout, **({"window": window} if window else {})))


@pytest.mark.parametrize("block_size", [64, 128, 192, (64, 256, 128)], ids=str)
@pytest.mark.parametrize("types", ["e4m3", "int8", "int8 with e4m3 V"])
def test_block_scales(types, block_size):
    run(make_case(dtypes=TYPES[types], block_size=block_size))


SWEEP = {
    "types": list(TYPES),
    "head_dim": [40, 64, 128, 160, 256, 512],
    "heads": [(2, 2), (5, 1)],
    "layout": LAYOUTS,
    "page": [1, 8, 64, 256],
    "masking": ["causal", "none", "window", "chunk", "custom"],
    "alibi": [None, True],
    "softcap": [None, 5.0],
    "sinks": [None, True],
    "stats": [None, True],
    "block_size": [None, None, 64, 256],
    "out_dtype": [None, E4M3],
    "pdl": [False, True],
}
MASKS = {"none": {"causal": False}, "window": {"window": 77}, "chunk": {"chunk": 64}}
MASKS |= {"causal": {}, "custom": {"mask": True}}


def allowed(row):
    q, k, v = TYPES[row["types"]]
    apart = row["layout"] in ("ragged", "padded", "padded HND", "NHD")
    if (k != v and not apart) or (q != k and row["layout"] in PACKED):
        return False
    if row["layout"].startswith("vLLM") and row["head_dim"] * k.itemsize % 16:
        return False
    if row["block_size"] and row["page"] < 8:
        return False
    return q.itemsize == 1 or not row["block_size"]


@pytest.mark.parametrize("row", pairwise(SWEEP, allowed))
def test_in_pairs(row):
    row = dict(row)
    run(make_case(dtypes=TYPES[row.pop("types")], **MASKS[row.pop("masking")], **row))


@pytest.mark.parametrize("types", ["bf16", "e4m3"])
@pytest.mark.parametrize(
    "lengths",
    [[(3000, 3000)], [(130, 40_000)], [(n, n) for n in random.Random(0).choices(range(300), k=90)]],
    ids=["long", "sections of heads", "many"],
)
def test_schedules_and_repeatability(lengths, types):
    case = make_case(lengths, (6, 3), dtypes=TYPES[types])
    out = run(case)[:-3]
    assert all(torch.equal(prefill_attention(**case.arguments)[:-3], out) for _ in range(5))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_e4m3_sums_keep_a_long_history(head_dim):
    """Values that do not cancel: the tensor cores' own sums would lose a third of them."""
    q, k, v = torch.randn(3, 40_000, 1, head_dim, device="cuda")
    q, k, v = (x.to(E4M3) for x in (q[:70], k, v + 1))
    out = prefill_attention(q[None], (k[None], v[None]))[0]
    exact = attend(q.double(), k, v, None, {}, torch.double)[0]
    assert ((out - exact).norm(dim=-1) <= 0.01 * exact.norm(dim=-1)).all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("types", ["fp16", "bf16", "e4m3", "int8"])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_equal_logits_of_any_size_give_the_mean_of_v(head_dim, types, sign):
    dtype, keys = TYPES[types][0], 300
    q = torch.ones(1, 1, 8, head_dim, device="cuda") * torch.arange(8, 16, device="cuda")[:, None]
    k, v = torch.ones(1, keys, 2, head_dim), torch.randint(-8, 9, (1, keys, 2, head_dim))
    mean = v[0].double().mean(0).repeat_interleave(4, 0)
    q, k, v = (x.to("cuda", torch.float32).to(dtype) for x in (q, k, v))
    for scale in (1.1, 2.3e3, 4.7e3, 1.3e5, 3.1e6, 7e20, 1e33):
        for stats in (False, True):
            result = prefill_attention(q, (k, v), scale=sign * scale, stats=stats)
            out = result[0] if stats else result
            # A weight is rounded after its sum is taken: by up to 2^-4 in e4m3, and else 2^-8.
            rtol = 2**-4 + 2**-7 if dtype is E4M3 else 2**-6
            torch.testing.assert_close(out[0, 0].double().cpu(), mean, rtol=rtol, atol=1e-3)


def test_large_logits_pick_the_largest_and_leave_other_rows_alone():
    torch.manual_seed(0)
    q, k, v = torch.randint(-8, 9, (3, 1, 300, 2, 128), device="cuda").to(BF16)
    small = prefill_attention(q, (k, v))
    q[:, ::3] *= 2.0**30
    out = prefill_attention(q, (k, v))
    assert torch.equal(out[:, 1::3], small[:, 1::3])
    exact = attend(q[0], k[0], v[0], None, {}, torch.double)[0]
    torch.testing.assert_close(out[0, ::3].double(), exact[::3], rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize("types", ["fp16", "bf16"])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_logits_that_outgrow_the_running_maximum(head_dim, types):
    """Keys are taken from the last to the first. Each row's logits rise at a rate of its own."""
    torch.manual_seed(0)
    dtype = TYPES[types][0]
    q, k, v = torch.randn(3, 1, 700, 2, head_dim, device="cuda").to(dtype)
    k[0, :, :, 0] = torch.linspace(32, 0, 700, device="cuda")[:, None]
    q[..., 0] = 0
    level = prefill_attention(q, (k, v))
    q[0, ::2, :, 0] = torch.logspace(-1, 2, 350, device="cuda")[torch.randperm(350), None]
    out = prefill_attention(q, (k, v))
    assert torch.equal(out[:, 1::2], level[:, 1::2])
    inputs = (q[0], k[0], v[0], None, {})
    assert_accurate(out[0], attend(*inputs, torch.double)[0], attend(*inputs, dtype)[0])


def test_nothing_to_do():
    q = torch.ones(2, 5, 2, 64, dtype=BF16, device="cuda")
    assert prefill_attention(q[:0], (q[:0], q[:0])).shape == (0, 5, 2, 64)
    assert not prefill_attention(q, (q[:, :0], q[:, :0])).any()


def test_a_graph_replays_with_other_lengths():
    case, graph = make_case([(300, 300)] * 3, layout="padded"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [prefill_attention(**case.arguments) for _ in range(3)]
    for lengths in ([300, 1, 129], [0, 0, 7]):
        for name in ("q_lens", "kv_lens"):
            case.arguments[name].copy_(torch.tensor(lengths))
        graph.replay()
        for out, request, length in zip(outs[0], case.requests, lengths, strict=True):
            inputs = (*(x[:length] for x in request), None, {})
            assert_accurate(
                out[:length], attend(*inputs, torch.double)[0], attend(*inputs, BF16)[0]
            )
        assert torch.equal(outs[0], outs[2])


@pytest.mark.parametrize("kv_dtype", [BF16, E4M3], ids=str)
def test_chunks_into_a_paged_cache_and_then_decode_equal_one_pass(kv_dtype):
    length, page, chunks = 700, 16, [0, 256, 300, 690]
    q = torch.randn(length, 8, 128, device="cuda").to(BF16)
    kv = torch.randn(length, 2, 2, 128, device="cuda").to(kv_dtype)
    table = torch.randperm(44, dtype=torch.int32, device="cuda")[None]
    cache = torch.full((44, 2, page, 2, 128), torch.nan, device="cuda").to(kv_dtype)
    paged, outs = {"page_table": table, "layout": "NHD"}, []

    for start, stop in zip(stops := [*chunks, *range(691, length + 1)], stops[1:], strict=False):
        new = torch.arange(start, stop, device="cuda")
        cache.view(torch.uint8)[table[0, new // page], :, new % page] = kv.view(torch.uint8)[new]
        lens = table.new_tensor([stop])
        if stop - start > 1:
            outs.append(prefill_attention(q[None, start:stop], cache, kv_lens=lens, **paged)[0])
        else:
            outs.append(decode_attention(q[start:stop], cache, lens, **paged))

    inputs = (q, *kv.double().unbind(1), None, {})
    exact, plain = attend(*inputs, torch.double)[0], attend(*inputs, BF16)[0]
    whole = prefill_attention(q, kv, cu_seqlens=table.new_tensor([0, length]))
    for part in map(slice, chunks, [*chunks[1:], length]):
        assert_accurate(torch.cat(outs)[part], exact[part], plain[part])
        assert_accurate(whole[part], exact[part], plain[part])


def test_the_packed_mask_has_its_stated_layout():
    lengths = [(130, 300), (0, 4), (5, 70)]
    mask = (torch.rand(3, 300, 130, device="cuda") < 0.5).mT
    q_lens, kv_lens = torch.tensor(lengths, dtype=torch.int32, device="cuda").T.contiguous()
    bounds = torch.nn.functional.pad(q_lens.cumsum(0), (1, 0)).int()
    bits, rows = pack_mask(mask, cu_seqlens=bounds, kv_lens=kv_lens)
    assert rows.tolist() == [0, 256, 256, 384] and bits.shape[1] == 512 // 64

    expected = torch.zeros(384 * 512 // 32, dtype=torch.long)
    for request, (q_len, kv_len) in enumerate(lengths):
        i, j = mask[request, :q_len, :kv_len].cpu().nonzero().T
        r, c, tile = i % 64, j % 64, (int(rows[request]) + i) // 64 * 8 + j // 64
        word = tile * 128 + 32 * (r // 16) + 4 * (r % 8) + c % 8 // 2
        expected.index_add_(0, word, 1 << 4 * (c // 8) + 2 * (r % 16 // 8) + c % 2)
    assert torch.equal(bits.flatten()[: len(expected)].cpu(), expected.int())


@pytest.mark.parametrize("dtype", [E4M3, INT8], ids=str)
@pytest.mark.parametrize("layout", ["ragged", "padded"])
def test_the_quantiser(layout, dtype):
    case = make_case(head_dim=72, layout=layout, q_scale=1)
    x, get = case.arguments["q"], case.arguments.get
    x[(2, slice(64)) if layout == "padded" else slice(1, 65)] = 0
    values, scales = quantize_blocks(x, dtype, 64, cu_seqlens=get("cu_seqlens"), lens=get("q_lens"))
    assert (scales > 0).all()
    first = 0
    for index, (q, _, _) in enumerate(case.requests):
        own = (
            (index, slice(len(q))) if layout == "padded" else slice(first, first := first + len(q))
        )
        blocks = zip(x[own].double().split(64), values[own].double().split(64), strict=True)
        for (block, stored), scale in zip(blocks if len(q) else (), scales[index].T, strict=False):
            largest = block.abs().amax((0, 2)) / (448 if dtype is E4M3 else 127)
            torch.testing.assert_close(scale.double(), largest, rtol=1e-6, atol=1e-29)
            exact = block / scale[:, None]
            assert ((stored - exact).abs() <= half_step(exact, dtype) + 1e-4).all()


def test_quantised_attention_follows_its_16_bit_inputs():
    q, k, v = torch.randn(3, 1, 500, 2, 128, device="cuda").to(BF16)
    v[:, 128:256], v[:, 256:384] = 0, 1000 * v[:, 256:384]
    (q8, q_scale), (k8, k_scale) = (quantize_blocks(x, INT8, 128) for x in (q, k))
    v8, v_scale = quantize_blocks(v, E4M3, 128)
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    out = prefill_attention(q8, (k8, v8), block_size=128, **scales)[0]
    exact = attend(q[0], k[0], v[0], None, {}, torch.double)[0]
    assert ((out - exact).norm(dim=-1) <= 0.1 * exact.norm(dim=-1)).all()

"""Decode attention on the GPU, against a float64 reference."""

import random

import pytest
import torch

from jitcache import UsageError
from jitcache.ops import decode_attention
from support import EXAMPLES
from support.decode_cases import AWKWARD, E4M3, LAYOUTS, make_case
from support.decode_reference import check, run

pytestmark = pytest.mark.gpu

TYPES = [(torch.half, None), (torch.bfloat16, None), (torch.half, E4M3), (torch.bfloat16, E4M3)]
BOTH_CACHES = pytest.mark.parametrize("kv_dtype", [None, E4M3], ids=["same", "e4m3"])


@pytest.mark.parametrize(("dtype", "kv_dtype"), TYPES, ids=str)
@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
@pytest.mark.parametrize("group", [1, 12, 32])
def test_types_and_sizes(dtype, kv_dtype, head_dim, group):
    run(make_case(AWKWARD, (2 * group, 2), head_dim, dtype, kv_dtype))


@BOTH_CACHES
@pytest.mark.parametrize("head_dim", [32, 48, 80, 96, 144, 192, 240])
def test_other_head_sizes(head_dim, kv_dtype):
    run(make_case(AWKWARD, head_dim=head_dim, kv_dtype=kv_dtype, page=8))


@pytest.mark.parametrize("heads", [(3, 1), (28, 4), (9, 1), (51, 3), (71, 1), (40, 40), (300, 300)])
def test_head_counts(heads):
    run(make_case(AWKWARD[:-1], heads, head_dim=64))


@BOTH_CACHES
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lengths", [AWKWARD, [5, 2]], ids=["ragged", "tiny"])
def test_layouts(layout, kv_dtype, lengths):
    run(make_case(lengths, layout=layout, kv_dtype=kv_dtype))


@BOTH_CACHES
@pytest.mark.parametrize("page", [8, 32, 64, 128, 256])
def test_page_sizes(page, kv_dtype):
    run(make_case(AWKWARD, page=page, kv_dtype=kv_dtype))


@BOTH_CACHES
@pytest.mark.parametrize(
    "lengths",
    [[0], [1], [131072], [70000, 1, 3], [0] * 70, random.Random(0).choices(range(400), k=600)],
    ids=["empty", "one token", "long", "skewed", "all empty", "many"],
)
def test_schedules_and_repeatability(lengths, kv_dtype):
    case = make_case(lengths, (8, 1), kv_dtype=kv_dtype, page=64)
    out = run(case)
    assert all(torch.equal(decode_attention(**case.arguments), out) for _ in range(20))


@BOTH_CACHES
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("scale", [0.3, -0.05, 0])
def test_scales(scale, on_device, kv_dtype):
    k_scale, v_scale = (torch.tensor(x, device="cuda") if on_device else x for x in (0.3, 2.5))
    run(make_case(AWKWARD, kv_dtype=kv_dtype, scale=scale, k_scale=k_scale, v_scale=v_scale))


@pytest.mark.parametrize("exponent", [-60, 60])
def test_bfloat16_queries_keep_their_range_over_an_e4m3_cache(exponent):
    case = make_case(AWKWARD, kv_dtype=E4M3)
    case.q[:, 1] = 0
    case.q[:, 2] *= 2**-30
    expected = run(case)
    case.q.mul_(2.0**exponent)
    assert torch.equal(decode_attention(**case.arguments, k_scale=2.0**-exponent), expected)


def test_strided_query_output_and_table():
    case = make_case(AWKWARD, pdl=False)
    expected = run(case)
    qkv = torch.cat([case.q, torch.full_like(case.q, torch.nan)], dim=1)
    table = case.arguments["page_table"]
    wide = torch.full((8, len(AWKWARD), 256), 7.0, dtype=case.q.dtype, device="cuda")
    out = wide.transpose(0, 1)[..., :128]
    case.arguments.update(q=qkv[:, :8], page_table=table.repeat(1, 2)[:, : table.shape[1]])
    decode_attention(**case.arguments, out=out)
    assert torch.equal(out, expected) and (wide[..., 128:] == 7).all()


def test_no_requests():
    case = make_case([5])
    for name in ("q", "seq_lens", "page_table"):
        case.arguments[name] = case.arguments[name][:0]
    assert decode_attention(**case.arguments).shape == (0, 8, 128)


def test_lengths_outside_the_table_are_clamped():
    case = make_case([64, 0])
    case.arguments["page_table"] = case.arguments["page_table"][:, :4]
    case.arguments["seq_lens"].copy_(torch.tensor([2**31 - 1, -5]))
    run(case)


def test_misaligned_tensors_and_bad_scales_are_refused():
    arguments = make_case([5]).arguments
    q, (k, v) = arguments["q"], arguments["kv_cache"]

    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)

    for change, message in [
        ({"q": shifted(q)}, "q must be aligned"),
        ({"out": shifted(q)}, "out must be aligned"),
        ({"kv_cache": (k, shifted(v))}, "kv_cache's V must be aligned"),
        ({"k_scale": torch.ones(1)}, "k_scale must be on a GPU"),
        ({"v_scale": torch.nan}, "v_scale must be a finite number"),
        ({"scale": "1"}, "scale must be a finite number"),
        ({"seq_lens": arguments["seq_lens"].cpu()}, "seq_lens must be on a GPU"),
    ]:
        with pytest.raises(UsageError, match=message):
            decode_attention(**{**arguments, **change})


def test_graphs_replay_with_other_lengths_and_side_by_side():
    cases = [make_case([3000] * 4, page=page) for page in (16, 64)]
    graphs, outs = [torch.cuda.CUDAGraph() for _ in cases], []
    for case, graph in zip(cases, graphs, strict=True):
        with torch.cuda.graph(graph):
            outs.append([decode_attention(**case.arguments) for _ in range(10)])

    streams = [torch.cuda.Stream() for _ in cases]
    for lengths in ([3000, 2999, 1500, 2000], [1, 2500, 0, 64], [0, 0, 0, 1]):
        for case in cases:
            case.arguments["seq_lens"].copy_(torch.tensor(lengths))
        torch.cuda.synchronize()
        for graph, stream in reversed(list(zip(graphs, streams, strict=True))):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**7)
                graph.replay()
        torch.cuda.synchronize()
        for case, results in zip(cases, outs, strict=True):
            check(case.truncated(lengths), results[0])
            assert all(torch.equal(result, results[0]) for result in results)


def test_each_call_reads_what_the_one_before_wrote():
    arguments = make_case([2000, 40]).arguments

    def chain(pdl):
        q = arguments["q"]
        for _ in range(30):
            q = decode_attention(**{**arguments, "q": q}, scale=2.0, pdl=pdl)
        return q

    expected, graph = chain(pdl=False), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(pdl=True)
    graph.replay()
    assert torch.equal(result, expected)


def test_scratch_does_not_grow_with_history_or_batch():
    cases = [make_case(lengths) for lengths in ([10], [100_000], [3000] * 50)]
    outs = [torch.empty_like(case.q) for case in cases]
    decode_attention(**cases[0].arguments, out=outs[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for case, out in zip(cases, outs, strict=True):
        decode_attention(**case.arguments, out=out)
    assert torch.cuda.max_memory_allocated() == before


def test_a_frozen_process_serves_llama_from_a_bundle(cli, python, tmp_path):
    cli("prebuild", EXAMPLES / "kernels.toml", "--bundle", "k.bundle", CUDA_VISIBLE_DEVICES="")
    settings = {"JITCACHE_BUNDLE": "k.bundle", "JITCACHE_FROZEN": 1, "JITCACHE_DIR": "unused"}
    assert python(EXAMPLES / "decode.py", **settings).stdout.count("ok") == 2
    assert not (tmp_path / "unused").exists()

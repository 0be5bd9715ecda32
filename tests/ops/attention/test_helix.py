"""The Helix merge, against float64 and against attention over an unsplit history."""

import pytest
import torch

from jitcache import UsageError
from jitcache.ops import decode_attention, helix_merge
from support.decode_cases import E4M3, make_case
from support.decode_reference import assert_accurate, check


def make_ranks(ranks, tokens, heads, head_dim, dtype=torch.bfloat16, device="cuda"):
    """A third of the rows are empty and hold NaN, as do all of the first token's."""
    torch.manual_seed(0)
    shape = (ranks, tokens, heads)
    stats = torch.stack([100 + 3 * torch.randn(shape), 1 + 50 * torch.rand(shape)], dim=-1)
    empty = torch.rand(shape) < 1 / 3
    empty[:, :1] = True
    stats[empty] = torch.tensor([-torch.inf, 0])
    outputs = torch.randn(*shape, head_dim).masked_fill(empty[..., None], torch.nan)
    return outputs.to(device, dtype), stats.to(device)


def merged(outputs, stats, dtype, scale=1, sinks=-torch.inf):
    largest = stats[..., 0].double().amax(0)
    weights = (stats[..., 1] * (stats[..., 0] - largest).exp()).nan_to_num()
    shares = (weights / (weights.sum(0) + (sinks - largest).exp())).nan_to_num()
    out = (shares.to(dtype)[..., None] * outputs.to(dtype).nan_to_num()).sum(0) * scale
    return out, torch.stack([largest, weights.sum(0)], dim=-1)


def assert_merged(out, outputs, stats, **keywords):
    exact, plain = (merged(outputs, stats, t, **keywords)[0] for t in (torch.double, out.dtype))
    for token in range(len(out)):
        assert_accurate(out[token].view_as(exact[token]), exact[token], plain[token])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16], ids=str)
@pytest.mark.parametrize("ranks", [1, 2, 8, 9, 17, 33, 64, 65, 256])
@pytest.mark.parametrize("shape", [(3, 5, 8), (7, 3, 136), (2, 2, 4096)], ids=str)
def test_sizes(ranks, shape, dtype):
    outputs, stats = make_ranks(ranks, *shape, dtype)
    out, out_stats = (torch.full_like(x[0], torch.nan) for x in (outputs.flatten(2), stats))
    helix_merge(outputs.flatten(2), stats, out=out, out_stats=out_stats)
    assert_merged(out, outputs, stats)
    expected = merged(outputs, stats, torch.double)[1]
    torch.testing.assert_close(out_stats.double(), expected, rtol=1e-5, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("pdl", [False, True])
def test_scale_sinks_and_strides(pdl):
    outputs, stats = make_ranks(5, 6, 4, 64)
    outputs, stats = (x.transpose(0, 2).contiguous().transpose(0, 2) for x in (outputs, stats))
    sinks, scale = 105 + torch.randn(4, device="cuda"), torch.tensor(0.5, device="cuda")
    out, out_stats = helix_merge(outputs, stats, scale=scale, sinks=sinks, out_stats=True, pdl=pdl)
    assert_merged(out, outputs, stats, scale=0.5, sinks=sinks)
    assert torch.equal(out_stats, helix_merge(outputs, stats, out_stats=True)[1])


@pytest.mark.gpu
def test_a_rank_whose_weight_underflows_is_skipped():
    outputs, stats = make_ranks(2, 1, 1, 8)
    outputs[0], stats[0], stats[1] = 3, 1, torch.tensor([-500, 1])
    assert helix_merge(outputs, stats).tolist() == [[[3] * 8]]


@pytest.mark.gpu
def test_no_tokens():
    assert helix_merge(*make_ranks(4, 0, 2, 64)).shape == (0, 2, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, E4M3], ids=str)
def test_a_history_over_eight_ranks_equals_the_whole(kv_dtype):
    case = make_case([4000, 1, 0, 513, 1400], kv_dtype=kv_dtype, sinks=True)
    arguments, share = dict(case.arguments), 512
    lengths, table, sinks = map(arguments.pop, ("seq_lens", "page_table", "sinks"))
    parts = [
        decode_attention(
            **arguments,
            seq_lens=(lengths - rank * share).clamp(0, share),
            page_table=table[:, rank * share // 16 :],
            stats=True,
        )
        for rank in range(8)
    ]
    outputs, stats = map(torch.stack, zip(*parts, strict=True))
    check(case, *helix_merge(outputs, stats, sinks=sinks, out_stats=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "outputs must be on a GPU"),
        ({"outputs": torch.zeros(4, 3, 2, 64)}, "dtype must be float16 or bfloat16"),
        ({"outputs": torch.zeros(3, 128).half()}, r"outputs must be \[ranks, tokens, heads \* D\]"),
        ({"outputs": torch.zeros(257, 3, 128).half()}, "must have 1 to 256 ranks"),
        ({"outputs": torch.zeros(4, 3, 24).half()}, "2 heads whose size is a multiple of 8"),
        ({"outputs": torch.zeros(4, 3, 132).half()[..., :128]}, "multiples of 16 bytes"),
        ({"stats": torch.zeros(4, 3, 2)}, r"stats must be float32 \[4, 3, heads, 2\]"),
        ({"stats": torch.zeros(5, 3, 2, 2)}, r"stats must be float32 \[4, 3, 2, 2\]"),
        ({"sinks": torch.zeros(3)}, r"sinks must be float32 \[2\]"),
        ({"out": torch.zeros(3, 2, 64).half()}, r"out must be bfloat16 \[3, 2, 64\]"),
        ({"out_stats": torch.zeros(2, 2, 3).permute(2, 1, 0)}, "out_stats must be contiguous"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    outputs, stats = make_ranks(4, 3, 2, 64, device="cpu")
    with pytest.raises(UsageError, match=message):
        helix_merge(**{"outputs": outputs, "stats": stats, **change})

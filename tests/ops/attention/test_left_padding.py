"""`kv_starts`: rows that are padded on the left give the same bits as rows that are not."""

import pytest
import torch

from jitcache.ops import Rope, decode_attention, generation_step, prefill_attention

pytestmark = pytest.mark.gpu

WIDTH, LENGTHS = 300, [300, 1, 0, 77, 131]
STARTS = [WIDTH - length for length in LENGTHS]


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def normal(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


def to_the_right(rows):
    return torch.stack([row.roll(start, -3) for row, start in zip(rows, STARTS, strict=True)])


def cache():
    """[requests, 2, tokens, heads, D], with NaN as its padding."""
    kv = normal(len(LENGTHS), 2, WIDTH, 2, 64)
    for row, length in zip(kv, LENGTHS, strict=True):
        row[:, length:] = torch.nan
    return kv


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("tma", [True, False])
def test_a_step_and_decode(tma, window, request):
    if not tma:
        request.getfixturevalue("as_ampere")
    plain, options = cache(), {"seq_lens": ints(LENGTHS), "layout": "NHD", "window": window}
    moved, qkv = to_the_right(plain), normal(len(LENGTHS), 12 * 64)

    out = generation_step(qkv, moved, kv_starts=ints(STARTS), rope=Rope(64), **options)
    assert torch.equal(out, generation_step(qkv, plain, rope=Rope(64), **options))
    assert torch.equal(moved.nan_to_num(99), to_the_right(plain).nan_to_num(99))
    again = decode_attention(out, moved, kv_starts=ints(STARTS), **options)
    assert torch.equal(again, decode_attention(out, plain, **options))


@pytest.mark.parametrize("window", [None, 50])
def test_prefill(window):
    kv, q = cache(), normal(len(LENGTHS), WIDTH, 4, 64)
    options = {"kv_lens": ints(LENGTHS), "layout": "NHD", "window": window}

    out = prefill_attention(q, to_the_right(kv), kv_starts=ints(STARTS), **options)

    assert torch.equal(out, prefill_attention(q, kv, **options))
    for row, start in zip(out, STARTS, strict=True):
        assert not row[:start].any() and row[start:].any(-1).all()


def test_a_step_writes_nothing_past_a_row():
    kv, starts = normal(3, 2, 16, 2, 64), ints([9, 2**31 - 1, 16])
    before = kv.clone()
    generation_step(normal(3, 12 * 64), kv, ints([8, 1, 1]), layout="NHD", kv_starts=starts)
    assert torch.equal(kv, before)

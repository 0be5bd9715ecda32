"""Prefill's argument checks, which need no GPU."""

import pytest
import torch

from jitcache import UsageError
from jitcache.ops import pack_mask, prefill_attention, quantize_blocks
from support.decode_cases import E4M3
from support.prefill_cases import LAYOUTS, make_case


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def ints(*shape):
    return zeros(*shape, dtype=torch.int32)


Q, KV = zeros(2, 9, 4, 64), zeros(2, 9, 2, 64)
NARROW = {"q": Q.to(E4M3), "kv": (KV.to(E4M3),) * 2}
SCALES = {"q_scale": torch.ones(2, 4, 1), "k_scale": torch.ones(2, 2, 1)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_understood(layout):
    with pytest.raises(UsageError, match="q must be on a GPU"):
        prefill_attention(**make_case([(3, 5)], layout=layout, device="cpu").arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q[0]}, r"q must be \[requests, tokens, heads, D\], or ragged"),
        ({"cu_seqlens": ints(3)}, r"q must be \[tokens, heads, D\], as there is cu_seqlens"),
        ({"q": Q[0], "kv": (KV[0],) * 2, "cu_seqlens": ints(3), "kv_lens": ints(2)}, "need cu_kv"),
        ({"q": Q[0], "cu_seqlens": ints(3)}, "do not have q's tokens, so they need kv_lens"),
        ({"q": Q[0], "kv": (KV[0, :5],) * 2, "cu_seqlens": ints(3)}, "need cu_kv_seqlens"),
        ({"kv": (KV[0],) * 2}, "K and V of 3 dimensions are ragged"),
        ({"cu_kv_seqlens": ints(3)}, "as there is cu_kv_seqlens"),
        ({"q_lens": ints(3)}, r"q_lens must be int32 \[2\]"),
        ({"kv_lens": torch.zeros(2).long()}, r"kv_lens must be int32 \[2\]"),
        ({"page_table": ints(2, 1)}, "page_table needs kv_lens"),
        ({"kv_starts": ints(2)}, "kv_starts needs kv_lens"),
        ({"kv": None}, "pass kv; or, if q is packed QKV, kv_heads"),
        ({"kv": None, "kv_heads": 2}, r"q must be \[..., heads \+ 2 \* 2, D\]"),
        ({"kv_heads": 2}, "kv_heads goes with packed QKV"),
        ({"kv": (KV, KV[:, :5])}, "V must have K's shape"),
        ({"q": Q[:, :, :3]}, "multiple of the cache's 2 heads"),
        ({"q": Q.float()}, "q's dtype must be float16, bfloat16, int8 or"),
        ({"q": Q.half()}, "K's dtype must be float16, int8 or"),
        ({"q": Q.to(E4M3)}, "K's dtype must be float8_e4m3fn, not"),
        ({"kv": (KV, KV[..., :24])}, "V's head size must be a multiple of 8 from 32"),
        ({"out": zeros(2, 9, 4, 32)}, r"out must be bfloat16 \[2, 9, 4, 64\]"),
        ({"is_causal": True}, "no keyword is_causal; did you mean causal"),
        ({"causal": False, "window": 4}, "a window of one number needs causal=True"),
        ({"window": (1, 2, 3)}, r"window must be one number or \(left, right\)"),
        ({"window": (4, -2)}, "window must be an integer from -1"),
        ({"lse": True}, "goes with stats"),
        ({"k_scale": torch.ones(4)}, r"k_scale must be a number, one float32, or float32 \[2\]"),
        ({"mask": torch.ones(2, 9, 9).bool()}, "mask must be what pack_mask returns"),
        ({"mask": (ints(4, 4, 128), ints(2))}, r"mask_rows must be int32 \[3\]"),
        ({"alibi": zeros(4)}, r"alibi must be float32 \[4\]"),
        ({"head_offset": 4}, "go with alibi=True"),
        ({"alibi": True, "head_offset": 6, "total_heads": 8}, "head_offset must be .* 0 to 4"),
        ({"block_size": 64}, "block scales go with int8 or"),
        ({**NARROW, "block_size": 100}, "block_size must be 64, 128, 192 or 256"),
        ({**NARROW, **SCALES, "block_size": 64}, "needs tensors for all of"),
        (
            {**NARROW, **SCALES, "v_scale": torch.ones(2, 4, 1), "block_size": 64},
            r"v_scale must be float32 \[2, 2, 1\]",
        ),
    ],
)
def test_wrong_arguments_are_named(change, message):
    with pytest.raises(UsageError, match=message):
        prefill_attention(**{"q": Q, "kv": (KV, KV), **change})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack_mask(zeros(2, 9, 9)), "mask must be bool"),
        (lambda: pack_mask(zeros(2, 9, 9).bool(), q_lens=ints(3)), r"q_lens must be int32 \[2\]"),
        (lambda: pack_mask(zeros(2, 9, 9).bool()), "mask must be on a GPU"),
        (lambda: quantize_blocks(Q, torch.half, 64), "quantised dtype must be int8 or"),
        (lambda: quantize_blocks(Q, E4M3, 32), "block_size must be 64"),
        (lambda: quantize_blocks(Q, E4M3, 64, max_len=9), "max_len goes with cu_seqlens"),
        (lambda: quantize_blocks(Q, E4M3, 64), "x must be on a GPU"),
    ],
)
def test_wrong_arguments_of_the_helpers_are_named(call, message):
    with pytest.raises(UsageError, match=message):
        call()

"""What can be known of decode attention without a GPU: its variants and its argument checks."""

import pytest
import torch

from jitcache import UsageError
from jitcache.ops import Rope, decode_attention, generation_step, should_use, supports
from support.decode_cases import E4M3, make_case

HALF_ROTARY = {"rope_type": "default", "partial_rotary_factor": 0.5}
LLAMA = {"dtype": "bfloat16", "head_dim": 128, "group_size": 4}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"dtype": torch.half, "kv_dtype": torch.int8, "window": 4096, "page_size": 256}, None),
        ({"arch": "sm_75"}, "needs sm_80 or later, not sm_75"),
        ({"head_dim": 72}, "multiple of 16"),
        ({"head_dim": 512}, None),
        ({"head_dim": 512, "cyclic_window": 64, "position_shift": True}, "at most 256, not 512"),
        ({"kv_dtype": "e5m2"}, "must be bfloat16, int8 or float8_e4m3fn"),
        ({"page_size": 24}, "power of two"),
        ({"max_q": 65}, "max_q must be an integer from 1 to 64"),
        ({"beams": 5}, "beams must be an integer from 1 to 4"),
        ({"beams": 2, "cyclic_window": 128}, "beams go with neither"),
        ({"position_shift": True}, "needs a cyclic_window"),
        ({"window": "no"}, "window must be true, false or a positive number"),
    ],
)
def test_supports_says_why_not(change, reason):
    answer = supports(**LLAMA | change)
    assert answer == should_use(**LLAMA | change)
    assert (not answer and reason in answer.reason) if reason else (answer and not answer.reason)


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ({"history": 4 * 128 + 127}, False),
        ({"history": 5 * 128}, True),
        ({"history": 9999, "multi_block": False}, False),
        ({"history": 1, "requests": 5}, True),
        ({"history": 1, "forced": True}, True),
        ({"history": 1, "max_q": 4}, True),
        ({"history": 1, "forced": True, "head_dim": 72}, False),
    ],
)
def test_should_use_wants_a_quarter_of_the_gpu_busy(batch, expected):
    answer = should_use(**{**LLAMA, "requests": 1, "kv_heads": 8, "sm_count": 132, **batch})
    assert bool(answer) is expected


def test_dispatch_needs_no_torch_and_refuses_a_misspelt_field(python):
    script = "from jitcache.ops import supports; import sys\n"
    python(
        "-c", script + "assert supports(dtype='bf16', head_dim=64) and 'torch' not in sys.modules"
    )
    with pytest.raises(UsageError, match="no field windows; did you mean window"):
        supports(**LLAMA, windows=3)


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "q must be on a GPU"),
        ({"q": [1.0]}, "q must be a torch tensor, not a sequence of 1"),
        ({"kv_cache": (zeros(1),) * 3}, "kv_cache must be a torch tensor, not a sequence of 3"),
        ({"q": zeros(2, 1, 8, 128)}, r"q must be \[tokens, heads, head_dim\]"),
        ({"q": zeros(2, 8, 64)}, "q must have the cache's head_dim of 128"),
        ({"q": zeros(2, 7, 128)}, "q must have a multiple of the cache's 2 heads"),
        ({"q": zeros(2, 8, 128, dtype=torch.float32)}, "q's dtype must be float16 or bfloat16"),
        ({"q": zeros(2, 8, 128, dtype=torch.half)}, "cache's dtype must be float16, int8 or"),
        ({"q": zeros(2, 8, 256)[..., ::2]}, "q must have a contiguous last dimension"),
        ({"q": zeros(2, 8, 132)[..., :128]}, "q must have strides that are multiples of 16"),
        ({"q": zeros(2, 8, 40), "kv_cache": zeros(3, 2, 16, 2, 40)}, "multiple of 16 from 32"),
        ({"seq_lens": zeros(2, dtype=torch.long)}, r"seq_lens must be int32 \[2\]"),
        ({"seq_lens": zeros(3, dtype=torch.int)}, r"seq_lens must be int32 \[2\]"),
        ({"page_table": zeros(2, 4, dtype=torch.long)}, "page_table must be int32"),
        ({"page_table": zeros(2, 2, 2, 4, dtype=torch.int)}, "page_table must be int32"),
        ({"page_table": zeros(4, 2, dtype=torch.int).T}, "page_table must have a contiguous"),
        ({"layout": None}, 'layout must be "NHD"'),
        ({"layout": "HND"}, "page size as HND must be a power of two from 8, not 2"),
        ({"kv_cache": zeros(3, 2, 24, 2, 128)}, "page size as NHD must be a power of two"),
        ({"kv_cache": zeros(3, 16, 2, 128)}, r"kv_cache must be \[pages, heads, tokens, 2 \* D\]"),
        ({"kv_cache": zeros(3, 16, 128)}, r"kv_cache must be a \(K, V\) pair"),
        ({"kv_cache": zeros(0, 2, 16, 2, 128)}, "kv_cache must not be empty"),
        (
            {"kv_cache": (zeros(3, 16, 2, 128), zeros(3, 16, 2, 128, dtype=E4M3))},
            "kv_cache's V must have K's dtype",
        ),
        ({"kv_cache": zeros(1, 2, 16, 2, 128), "page_table": None}, "a row for each of 2 requests"),
        ({"out": zeros(2, 8, 128, dtype=torch.half)}, "output's dtype must be bfloat16 or"),
        ({"out": zeros(2, 8, 64)}, r"out must be bfloat16 \[2, 8, 128\]"),
        ({"kv_starts": zeros(2, dtype=torch.int)}, "kv_starts goes with a row for each request"),
        ({"windw": 4}, "no keyword windw; did you mean window"),
        ({"window": 0}, "window must be an integer from 1"),
        ({"window": [4]}, "window must be an integer from 1"),
        ({"softcap": -1.0}, "softcap must be a positive number"),
        ({"sinks": zeros(8)}, r"sinks must be float32 \[8\]"),
        ({"stats": zeros(2, 8, dtype=torch.float)}, r"stats must be float32 \[2, 8, 2\]"),
        ({"bias": zeros(8)}, "decode_attention has no keyword bias"),
        ({"rope": Rope(64)}, "takes Q and K already rotated"),
        ({"sink_tokens": 4}, "sink_tokens needs a cyclic_window"),
        ({"cyclic_window": 8, "sink_tokens": 8}, "sink_tokens must be an integer from 0 to 7"),
        ({"cyclic_window": 32, "sink_tokens": 4}, "takes 44 slots, and a request has 32"),
        ({"cyclic_window": 32, "position_shift": True}, "position_shift needs a rope"),
        ({"q_lens": zeros(2, dtype=torch.int)}, "q_lens needs a mask or max_q"),
        ({"max_q": 3}, "q must have 3 tokens for each of 2 requests"),
        ({"mask": zeros(2, 40, 1, dtype=torch.int)}, r"mask must be int32 \[2, 40, 2\]"),
        ({"q": zeros(8, 8, 128), "max_q": 4, "cyclic_window": 3}, "4 drafts do not fit"),
        ({"indirection": zeros(2, 2, 9, dtype=torch.int)}, "with 2 beams in all"),
        ({"indirection": zeros(1, 2, 9, dtype=torch.int), "max_q": 1}, "beams go with neither"),
        ({"out": zeros(1, 8, 128).expand(2, 8, 128)}, "out must not overlap itself"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    with pytest.raises(UsageError, match=message):
        decode_attention(**{**make_case([20, 3], device="cpu").arguments, **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope": Rope(128), "bias": zeros(1536)}, "qkv must be on a GPU"),
        ({"qkv": zeros(2, 12, 128)}, r"qkv must be \[tokens, \(heads \+ 2"),
        ({"qkv": zeros(2, 11 * 128)}, "qkv must hold Q, K and V for the cache's 2 heads"),
        ({"qkv": zeros(2, 1540)[:, :1536]}, "qkv must have strides that are multiples of 16"),
        ({"bias": zeros(1024)}, r"bias must be bfloat16 \[1536\]"),
        ({"rope": Rope(256)}, "rope has 256 channels, and a head only 128"),
        ({"rope": 10000.0}, "rope must be a jitcache.ops.Rope"),
        ({"k_scale": 0}, "k_scale must not be zero"),
        ({"rope": Rope(128, scaling=HALF_ROTARY)}, "rotates 64 of .* must be 64, not 128"),
        ({"rope": Rope(64, scaling=HALF_ROTARY)}, "qkv must be on a GPU"),
        ({"kv_cache": zeros(3, 2, 16, 256), "layout": None, "out": zeros(2, 8, 128)}, "on a GPU"),
        ({"kv_cache": zeros(1, 2, 16, 2, 128).expand(3, -1, -1, -1, -1)}, "must not overlap"),
    ],
)
def test_wrong_arguments_of_a_step_are_named(change, message):
    with pytest.raises(UsageError, match=message):
        generation_step(**make_case([20, 3], device="cpu", step=True).arguments | change)

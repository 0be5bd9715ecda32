"""What can be known of decode attention without a GPU: its variants and its argument checks."""

import pytest
import torch
from decode_cases import E4M3, make_case

from jitcache import UsageError
from jitcache.ops import decode_attention
from jitcache.ops.decode.config import KERNEL, choose_config

BLOCK_SHARED_BYTES = 227 * 1024


@pytest.mark.parametrize(
    "model",
    [
        ("bfloat16", "bfloat16", 128, 4),
        ("bfloat16", "e4m3", 128, 8),
        ("float16", "e4m3", 64, 16),
        ("float16", "float16", 256, 32),
        ("bfloat16", "e4m3", 256, 32),
        ("bfloat16", "e4m3", 80, 1),
    ],
    ids=str,
)
def test_variants_fit_and_do_not_spill(model, nvrtc, new_registry, monkeypatch):
    monkeypatch.setattr("jitcache.registry._default", new_registry(nvrtc=nvrtc))
    config = choose_config(*model)
    cubin = KERNEL.compile(arch="sm_90a", **vars(config))
    assert (cubin.spill_bytes, cubin.stack_bytes) == (0, 0)
    assert "warning" not in cubin.log
    assert cubin.constants["smem"] <= BLOCK_SHARED_BYTES


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "q must be on a GPU"),
        ({"q": [1.0]}, "q must be a torch tensor, not list"),
        ({"kv_cache": (zeros(1),) * 3}, "kv_cache must be a torch tensor, not tuple"),
        ({"q": zeros(2, 1, 8, 128)}, r"q must be \[requests, heads, head_dim\]"),
        ({"q": zeros(2, 8, 64)}, "q must have the cache's head_dim of 128"),
        ({"q": zeros(2, 7, 128)}, "q must have a multiple of the cache's 2 heads"),
        ({"q": zeros(2, 8, 128, dtype=torch.float32)}, "q's dtype must be float16 or bfloat16"),
        ({"q": zeros(2, 8, 128, dtype=torch.half)}, r"cache's dtype must be q's \(float16\)"),
        ({"q": zeros(2, 8, 256)[..., ::2]}, "q must have a contiguous last dimension"),
        ({"q": zeros(2, 8, 132)[..., :128]}, "q must have strides that are multiples of 16"),
        ({"q": zeros(2, 8, 40), "kv_cache": zeros(3, 2, 16, 2, 40)}, "multiple of 16 from 32"),
        ({"seq_lens": zeros(2, dtype=torch.long)}, r"seq_lens must be int32 \[2\]"),
        ({"seq_lens": zeros(3, dtype=torch.int)}, r"seq_lens must be int32 \[2\]"),
        ({"page_table": zeros(2, 4, dtype=torch.long)}, "page_table must be int32"),
        ({"page_table": zeros(2, 2, 2, 4, dtype=torch.int)}, "page_table must be int32"),
        ({"page_table": zeros(4, 2, dtype=torch.int).T}, "page_table must have a contiguous"),
        ({"layout": None}, 'layout must be "NHD"'),
        ({"layout": "HND"}, "page size must be a power of two from 8, and as HND it is 2"),
        ({"kv_cache": zeros(3, 2, 24, 2, 128)}, "page size must be a power of two"),
        ({"kv_cache": zeros(3, 16, 2, 128)}, r"kv_cache must be a \(K, V\) pair"),
        ({"kv_cache": zeros(0, 2, 16, 2, 128)}, "kv_cache must not be empty"),
        (
            {"kv_cache": (zeros(3, 16, 2, 128), zeros(3, 16, 2, 128, dtype=E4M3))},
            "kv_cache's V must have K's dtype",
        ),
        ({"kv_cache": zeros(1, 2, 16, 2, 128), "page_table": None}, "a row for each of 2 requests"),
        ({"out": zeros(2, 8, 128, dtype=torch.half)}, "out must have q's dtype and shape"),
        ({"out": zeros(1, 8, 128).expand(2, 8, 128)}, "out must not overlap itself"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    with pytest.raises(UsageError, match=message):
        decode_attention(**{**make_case([20, 3], device="cpu").arguments, **change})

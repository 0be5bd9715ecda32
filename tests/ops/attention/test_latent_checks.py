"""Latent attention's argument checks, variants and reference, which need no GPU."""

import pytest
import torch

from jitcache import UsageError
from jitcache.ops import append_latent, latent_attention
from jitcache.ops.catalog import OPERATORS
from jitcache.ops.host.model import AttentionLayer, Latent, ModelShard
from support.latent_cases import E4M3, SCALED, check, decode, encode, make_case, reference


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def ints(*shape):
    return zeros(*shape, dtype=torch.int32)


Q, CACHE = zeros(2, 16, 576), zeros(4, 16, 576)
DENSE = {"q": Q, "kv_cache": CACHE, "seq_lens": ints(2), "page_table": ints(2, 3), "scale": 0.1}
SPARSE = {"seq_lens": None, "page_table": None, "indices": ints(2, 64)}
NEW = {"latent": zeros(2, 512), "rotated": zeros(2, 64), "kv_cache": CACHE, "slots": ints(2)}

BAD_CACHES = [
    (CACHE[:, :, None], r"kv_cache must be \[pages, page_size, 576\] of a float type"),
    (zeros(4, 16, 576, dtype=SCALED), r"or uint8 \[pages, page_size, 656\]"),
    (zeros(4, 16, 584, dtype=SCALED), r"or uint8 \[pages, page_size, 656\]"),
    (zeros(4, 12, 576), "page size must be a power of two from 1, not 12"),
    (CACHE.half(), "kv_cache's dtype must be bfloat16, float8_e4m3fn or uint8"),
    (CACHE.to(torch.float8_e5m2), "kv_cache"),
    (zeros(4, 16, 640)[..., :576], "kv_cache must have contiguous pages"),
    (zeros(4, 9220)[:, :9216].unflatten(1, (16, 576)), "strides that are multiples of 16 bytes"),
]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"kv_cache": cache}, message) for cache, message in BAD_CACHES),
        ({}, "q must be on a GPU"),
        (SPARSE, "q must be on a GPU"),
        ({"scale": None}, "scale"),
        ({"q": Q[0]}, r"q must be \[tokens, heads, 576\], or a pair"),
        ({"q": Q[..., :512]}, r"q must be \[tokens, heads, 576\], or a pair"),
        ({"q": (Q[..., 512:], Q[..., :512])}, "a pair of 512 and 64 channels"),
        ({"q": (Q[..., :512], Q[:, :8, 512:])}, r"q's rotated part must be bfloat16 \[2, 16, 64\]"),
        ({"q": (Q[..., :512], Q[..., 4:68])}, "q's rotated part must be aligned to 16 bytes"),
        ({"q": Q.to(E4M3), "kv_cache": CACHE.to(E4M3)}, "q's dtype must be float16 or bfloat16"),
        ({"q": Q.half(), "kv_cache": zeros(4, 1, 656, dtype=SCALED)}, "q's dtype must be bfloat16"),
        ({"page_table": None}, "needs seq_lens and page_table, or else indices"),
        ({"seq_lens": ints(3)}, r"seq_lens must be int32 \[2\]"),
        ({"page_table": ints(2, 3).long()}, r"page_table must be int32 \[2, max_pages\]"),
        ({"page_table": ints(3, 2).T}, "page_table must have a contiguous last dimension"),
        ({"cu_seqlens": ints(2)}, r"page_table must be int32 \[1, max_pages\]"),
        ({"cu_seqlens": ints(3).long()}, r"cu_seqlens must be int32 \[3\]"),
        ({"indices": ints(2, 64)}, "indices lists each query's slots itself, and takes no seq_l"),
        (SPARSE | {"cu_seqlens": ints(3)}, "takes no cu_seqlens"),
        (SPARSE | {"indices": ints(2, 1, 64)}, r"indices must be int32 \[2, top_k\]"),
        ({"kv_scale": torch.ones(2)}, "kv_scale must be a number or one float32"),
        ({"out": zeros(2, 16, 576)}, r"out must be bfloat16 \[2, 16, 512\]"),
        ({"lse": True}, "goes with stats"),
        ({"stats": torch.zeros(2, 16)}, r"stats must be float32 \[2, 16, 2\]"),
        (
            {"q": Q[:1].expand(2**20, -1, -1), "cu_seqlens": ints(3), "page_table": ints(2, 2**15)},
            "q must have fewer tokens, for a page_table so wide",
        ),
    ],
)
def test_attention_refuses(change, message):
    with pytest.raises(UsageError, match=message):
        latent_attention(**DENSE | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"kv_cache": cache}, message) for cache, message in BAD_CACHES),
        ({}, "latent must be on a GPU"),
        ({"latent": zeros(2, 576)}, r"latent must be \[tokens, 512\]"),
        ({"rotated": zeros(2, 1, 64)}, r"rotated must be bfloat16 \[2, 64\]"),
        ({"slots": torch.zeros(2)}, "slots must be int32 or int64"),
        ({"slots": ints(3)}, r"slots must be int32 \[2\]"),
        ({"kv_cache": CACHE[:1].expand(4, -1, -1)}, "kv_cache must not overlap itself"),
        ({"kv_scale": 0.0}, "kv_scale must not be zero"),
    ],
)
def test_the_writer_refuses(change, message):
    with pytest.raises(UsageError, match=message):
        append_latent(**NEW | change)


def deepseek(engine, kv_dtype="auto", rank=512):
    layer = AttentionLayer(16, 16, 192, 128, latent=Latent(rank, 64))
    return ModelShard(engine, "bfloat16", kv_dtype, (layer,))


@pytest.mark.parametrize("name", ["latent_attention", "append_latent"])
def test_what_a_model_needs(name):
    operator = OPERATORS[name]

    def caches(model):
        builds = (it for row in operator.for_model(model) for it in operator.builds(row))
        return {it.params["kv_dtype"] for it in builds}

    assert caches(deepseek("transformers")) == set()
    assert caches(deepseek("vllm")) == {"bfloat16"}
    assert caches(deepseek("vllm", "e4m3")) == {"float8_e4m3fn"}
    assert caches(deepseek("direct", "fp8_ds_mla")) == {"uint8"}
    with pytest.raises(UsageError, match="512 latent and 64 rotated channels, not 256 and 64"):
        caches(deepseek("vllm", rank=256))


def test_a_manifests_row_has_every_variant_that_a_call_chooses(fake_gpu):
    for heads, lengths in [(16, [9]), (128, [9]), (16, [(5, 9)])]:
        latent_attention(**make_case(lengths, heads=heads, device="cpu").arguments)
    builds = OPERATORS["latent_attention"].builds({"dtype": "bfloat16"})
    built = {it.kernel.compile(arch="sm_90a", **it.params).data for it in builds}
    assert {it.cubin.data for it in fake_gpu.launches} == built


def test_the_reference_is_attention_with_one_kv_head():
    case = make_case([(3, 40)], page=1, device="cpu")
    q, cache, table = (case.arguments[it] for it in ("q", "kv_cache", "page_table"))
    keys, sees = cache[table[0, :40], 0].double(), torch.ones(3, 40).tril(37).bool()
    expected = torch.nn.functional.scaled_dot_product_attention(
        q[:3].double().transpose(0, 1), keys, keys[:, :512], sees, scale=case.arguments["scale"]
    ).transpose(0, 1)
    ((result, _),) = reference(**case.arguments)
    torch.testing.assert_close(result, expected)
    with pytest.raises(AssertionError, match="bound"):
        check(case, (1.1 * expected).bfloat16())


def test_the_references_token_has_deepseeks_layout():
    token = torch.tensor([448.0, 896, 224, 112, 3]).repeat_interleave(128)[:576]
    stored = encode(token, SCALED)
    assert stored[:512].view(E4M3).float().unique().tolist() == [448]
    assert stored[512:528].view(torch.float32).tolist() == [1, 2, 0.5, 0.25]
    assert torch.equal(decode(stored), token.double())

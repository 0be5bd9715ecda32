"""`append_kv` writes each token to its slot, and nothing else."""

import pytest
import torch

from jitcache import UsageError
from jitcache.ops import append_kv, paged_attention
from support.decode_cases import E4M3

PAGES, HEADS, DIM = 9, 3, 80


def make_cache(layout, page, dtype, device="cuda"):
    """Return the operator's argument, and a view as [K or V, pages, tokens, heads, D]."""
    shapes = {
        "NHD": ((PAGES, 2, page, HEADS, DIM), (1, 0, 2, 3, 4)),
        "HND": ((2, PAGES, HEADS, page, DIM), (0, 1, 3, 2, 4)),
        "vLLM": ((PAGES, page, HEADS, 2, DIM), (3, 0, 1, 2, 4)),
    }
    shape, order = shapes[layout]
    store = torch.full(shape, 7.0, device=device).to(dtype)
    given = {"NHD": store, "HND": tuple(store), "vLLM": store.flatten(3).transpose(1, 2)}[layout]
    return {"kv_cache": given, "layout": None if layout == "vLLM" else layout}, store.permute(order)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["NHD", "HND", "vLLM"])
@pytest.mark.parametrize(("page", "slot_dtype"), [(1, torch.int32), (16, torch.int64)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, E4M3, torch.int8], ids=str)
def test_slots_and_quantising(layout, page, slot_dtype, dtype):
    torch.manual_seed(0)
    cache, view = make_cache(layout, page, dtype)
    skipped = [-1, PAGES * page, torch.iinfo(slot_dtype).max, torch.iinfo(slot_dtype).min]
    kept = torch.randperm(PAGES * page)[: PAGES * page // 2]
    slots = torch.cat([torch.tensor(skipped), kept]).to("cuda", slot_dtype)
    qkv = 30 * torch.randn(len(slots), 3, HEADS, DIM, device="cuda")
    _, k, v = qkv.to(dtype if dtype.itemsize == 2 else torch.bfloat16).unbind(1)
    scales = torch.tensor([0.1, 0.7, 3.0], device="cuda"), torch.tensor(0.3, device="cuda")
    scales = scales if dtype.itemsize == 1 else (torch.ones_like(it) for it in scales)
    k_scale, v_scale = scales

    assert append_kv(k, v, slots=slots, k_scale=k_scale, v_scale=v_scale, **cache) is None

    new = torch.stack([k.float() / k_scale[:, None], v.float() / v_scale])[:, len(skipped) :]
    if dtype.itemsize == 1:
        new = new.round().clamp(-128, 127) if dtype is torch.int8 else new.clamp(-448, 448)
    expected = torch.full(view.shape, 7.0, device="cuda")
    expected[:, kept // page, kept % page] = new.to(dtype).float()
    assert torch.equal(view.float(), expected)


@pytest.mark.gpu
def test_a_slot_past_2_to_the_32_bytes_reaches_the_attention_that_follows():
    cache = torch.empty(70_000, 8, 16, 256, dtype=torch.bfloat16, device="cuda")
    table = torch.tensor([[69_999]], dtype=torch.int32, device="cuda")
    bounds, slots = table.new_tensor([0, 1]), 16 * table[0].long()
    for _ in range(20):
        q, k, v = torch.randn(3, 1, 8, 128, device="cuda").to(cache.dtype)
        append_kv(k, v, cache, slots)
        assert torch.equal(paged_attention(q, cache, bounds, bounds[1:], table), v)


K = torch.zeros(4, HEADS, DIM, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "k must be on a GPU"),
        ({"v": K[:3]}, r"v must be bfloat16 \[4, 3, 80\]"),
        ({"layout": "HND"}, "page size as HND must be a power of two from 1"),
        ({"layout": None}, "layout must be"),
        ({"slots": torch.zeros(4)}, "slots must be int32 or int64"),
        ({"slots": torch.zeros(5).long()}, r"slots must be int64 \[4\]"),
        ({"k": K.half()}, "kv_cache's dtype must be float16, int8 or"),
        ({"k_scale": torch.ones(2)}, r"k_scale must be a number, one float32, or float32 \[3\]"),
        (
            {"kv_cache": K.new_zeros(PAGES, 4, HEADS, 2 * DIM)},
            "transpose one that has tokens first",
        ),
    ],
)
def test_wrong_arguments_are_named(change, message):
    cache, _ = make_cache("NHD", 4, K.dtype, "cpu")
    with pytest.raises(UsageError, match=message):
        append_kv(**{"k": K, "v": K, "slots": torch.zeros(4).int(), **cache, **change})

"""Writing tokens into a latent cache, on the GPU."""

import pytest
import torch

from jitcache.ops import append_latent
from support.latent_cases import E4M3, SCALED, empty_cache, encode, random_tokens

pytestmark = pytest.mark.gpu

F16, BF16 = torch.half, torch.bfloat16


@pytest.mark.parametrize(
    ("dtype", "kv_dtype"), [(BF16, BF16), (F16, F16), (BF16, E4M3), (F16, E4M3), (BF16, SCALED)]
)
@pytest.mark.parametrize(("page", "slot_dtype"), [(1, torch.int32), (16, torch.int64)])
def test_tokens_land_in_their_slots_and_nowhere_else(dtype, kv_dtype, page, slot_dtype):
    torch.manual_seed(0)
    pages, kv_scale = 128 // page, 0.004 if kv_dtype is E4M3 else 1.0  # some values saturate
    cache, expected = (empty_cache(pages, page, kv_dtype, "cuda", padding=16) for _ in range(2))
    tokens = random_tokens(50, "cuda").to(dtype)
    tokens[7, :128] = 0
    slots = torch.randperm(128, device="cuda")[:50].to(slot_dtype)
    slots[:3] = torch.tensor([-1, 128, torch.iinfo(slot_dtype).max])

    append_latent(tokens[:, :512], tokens[:, 512:].clone(), cache, slots, kv_scale=kv_scale)
    stored = encode(tokens[3:], kv_dtype, kv_scale).view(torch.uint8)
    expected.view(torch.uint8)[slots[3:] // page, slots[3:] % page] = stored
    assert torch.equal(cache.view(torch.uint8), expected.view(torch.uint8))


def test_a_slot_past_4_gib():
    cache = torch.empty(2**32 // (64 * 656) + 2, 64, 656, dtype=SCALED, device="cuda")
    token = random_tokens(1, "cuda").bfloat16()
    slots = torch.tensor([64 * len(cache) - 1], device="cuda")
    append_latent(token[:, :512], token[:, 512:], cache, slots)
    assert torch.equal(cache[-1, -1:], encode(token, SCALED))

"""The tiled tree mask, bit for bit against its definition."""

import random

import numpy as np
import pytest
import torch

from jitcache import UsageError
from jitcache.ops import prepare_tree_mask
from support.decode_cases import pack_mask

NAMES = ("group_size", "tile_q", "tile_kv", "step_q", "step_kv")
TILINGS = [
    (8, 128, 128, 128, 256),
    (1, 64, 128, 128, 128),
    (5, 8, 64, 16, 64),
    (3, 4, 8, 8, 24),
    (2, 16, 48, 16, 96),
]


def make_batch(requests, max_q, device="cuda"):
    """The mask is random past each request's drafts too."""
    rng = random.Random(0)
    torch.manual_seed(0)
    sees = torch.rand(requests, max_q, max_q) < 0.5
    q_lens = [rng.choice([max_q, rng.randint(0, max_q)]) for _ in range(requests)]
    kv_lens = [q_len + rng.choice([0, 256, rng.randrange(5000)]) for q_len in q_lens]
    tensors = (pack_mask(sees), torch.tensor(q_lens).int(), torch.tensor(kv_lens).int())
    return sees.numpy(), *(tensor.to(device) for tensor in tensors)


def expected_request(sees, q_len, kv_len, first_sparse, tiling):
    group, tile_q, tile_kv, step_q, step_kv = tiling
    start = first_sparse // step_kv * step_kv
    q_steps, kv_steps = -(-q_len * group // step_q), -(-kv_len // step_kv) - start // step_kv
    bits = np.zeros((q_steps * step_q, kv_steps * step_kv), bool)
    dense, drafts = first_sparse - start, min(q_len, kv_len - first_sparse)
    bits[: q_len * group, :dense] = True
    bits[: q_len * group, dense : dense + drafts] = sees[:q_len, :drafts].repeat(group, axis=0)
    bits = bits.reshape(q_steps, step_q // tile_q, tile_q, kv_steps, step_kv // tile_kv, tile_kv)
    return np.packbits(bits.transpose(0, 3, 1, 4, 2, 5), bitorder="little").view(np.int32), start


def assert_exact(result, sees, q_lens, kv_lens, first_sparse, tiling):
    lengths = zip(sees, q_lens.tolist(), kv_lens.tolist(), first_sparse.tolist(), strict=True)
    words, starts = zip(*(expected_request(*each, tiling) for each in lengths), strict=True)
    *offsets, total = np.cumsum([0, *map(len, words)])
    assert (result.offsets.tolist(), result.starts.tolist()) == (offsets, list(starts))
    assert np.array_equal(result.bits.view(torch.int32)[:total].cpu(), np.concatenate(words))
    return total


def keywords(tiling):
    return dict(zip(NAMES, tiling, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", TILINGS, ids=str)
@pytest.mark.parametrize(("requests", "max_q"), [(1, 1), (7, 32), (129, 33), (600, 64)])
def test_ragged_batches(requests, max_q, tiling):
    sees, mask, q_lens, kv_lens = make_batch(requests, max_q)
    result = prepare_tree_mask(mask, q_lens, kv_lens, **keywords(tiling))
    assert_exact(result, sees, q_lens, kv_lens, kv_lens - q_lens, tiling)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_the_sparse_part_may_start_anywhere(tiling):
    sees, mask, q_lens, kv_lens = make_batch(40, 50)
    first = (kv_lens - torch.randint(300, (40,), device="cuda")).clamp(min=0).int()
    result = prepare_tree_mask(mask, q_lens, kv_lens, first, max_kv_len=5050, **keywords(tiling))
    assert_exact(result, sees, q_lens, kv_lens, first, tiling)


@pytest.mark.gpu
def test_a_graph_replays_into_dirty_buffers_and_allocates_nothing():
    sees, mask, q_lens, kv_lens = make_batch(20, 64)
    out = prepare_tree_mask(mask, q_lens, kv_lens, **keywords(TILINGS[0]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        prepare_tree_mask(mask, q_lens, kv_lens, out=out, **keywords(TILINGS[0]))
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    for _ in range(3):
        q_lens //= 2
        kv_lens += 100
        words = out.bits.view(torch.int32).fill_(-1)
        graph.replay()
        total = assert_exact(out, sees, q_lens, kv_lens, kv_lens - q_lens, TILINGS[0])
        assert (words[total:] == -1).all()


@pytest.mark.gpu
def test_a_request_that_does_not_fit_is_marked_and_not_written():
    _, mask, q_lens, kv_lens = make_batch(3, 16)
    q_lens[:], kv_lens[:] = 16, 16
    words = torch.full((3072,), 7, dtype=torch.int32, device="cuda")
    out = (words[:2100], torch.empty_like(q_lens, dtype=torch.long), torch.empty_like(q_lens))
    result = prepare_tree_mask(mask, q_lens, kv_lens, out=out, **keywords(TILINGS[0]))
    assert result.offsets.tolist() == [0, 1024, -1] and (words[2048:] == 7).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "mask must be on a GPU"),
        ({"mask": torch.zeros(3, 65, 3).int()}, "max_q from 1 to 64"),
        ({"mask": torch.zeros(3, 40, 1).int()}, r"mask must be int32 \[3, 40, 2\]"),
        ({"kv_lens": torch.zeros(3).long()}, r"kv_lens must be int32 \[3\]"),
        ({"tile_q": 0}, "tile_q must be an integer from 1"),
        ({"tile_kv": 96}, "must be multiples of tile_q and tile_kv"),
        ({"step_q": 256}, "multiple of 32 up to 32,768, not 65,536"),
        ({"first_sparse": torch.zeros(3).int()}, "first_sparse needs out or max_kv_len"),
        ({"out": torch.zeros(3)}, "out must be 3 tensors, such as a TreeMask"),
        ({"out": (torch.zeros(3),) * 3}, "out must have uint32 or int32 .* for its bits"),
        ({"out": (torch.zeros(3).int(),) * 3}, r"offsets must be int64 \[3\]"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    _, mask, q_lens, kv_lens = make_batch(3, 8, device="cpu")
    arguments = {"mask": mask, "q_lens": q_lens, "kv_lens": kv_lens, **keywords(TILINGS[0])}
    with pytest.raises(UsageError, match=message):
        prepare_tree_mask(**arguments | change)

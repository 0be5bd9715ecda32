"""Each of transformers' masks takes the fast kernels where it can, and means what it does there."""

import copy
import operator
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from transformers import masking_utils as masks

from jitcache import UsageError
from jitcache.integrations.transformers.attention import attend
from jitcache.ops import register_transformers
from support.decode_reference import assert_accurate
from support.transformers.references import References

TOKENS, SIZE = 150, 24
CAUSAL, WINDOW = masks.create_causal_mask, masks.create_sliding_window_causal_mask
CHUNKS, ALL = masks.create_chunked_causal_mask, masks.create_bidirectional_mask
AROUND = masks.create_bidirectional_sliding_window_mask
PADDING = {"none": [], "left": [slice(37)], "right": [slice(101, None)], "between": [slice(9, 12)]}
PADDING["both"] = PADDING["left"] + PADDING["right"]

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def make_config(attention="jitcache"):
    """Its chunks have the window's size, so that only the mask function tells the two apart."""
    register_transformers()
    sizes = {"sliding_window": SIZE, "attention_chunk_size": SIZE, "num_hidden_layers": 1}
    return transformers.LlamaConfig(**sizes, attn_implementation=attention)


def real_tokens(padding, device, tokens=TOKENS):
    real = torch.ones(3, TOKENS, dtype=torch.bool, device=device)
    for part in PADDING[padding]:
        real[1, part] = False
    return real[:, :tokens]


def check(make, device, queries=TOKENS, rows=None):
    """Hold attention under `make(config, embeddings)` against eager's mask. Return its options."""
    embeddings = torch.zeros(3, queries, 0, device=device)
    with References().installed() if device == "cpu" else nullcontext():
        mask = make(make_config(), embeddings)
        torch.manual_seed(0)
        q = torch.randn(3, 4, queries, 64, device=device).half()
        k, v = torch.randn(2, 3, 4, mask.shape[3], 64, device=device).half()
        ours, _ = attend(torch.nn.Identity(), q, k, v, mask)
    bias = make(make_config("eager"), embeddings)
    hidden = torch.tensor(False, device=device) if bias is None else bias < 0

    def reference(dtype):
        logits = (q.to(dtype) @ k.to(dtype).mT / 8).masked_fill(hidden, -torch.inf)
        return (logits.softmax(-1) @ v.to(dtype)).transpose(1, 2)

    rows = slice(None) if rows is None else rows
    assert_accurate(ours[rows], reference(torch.double)[rows], reference(torch.half)[rows])
    return mask.options


@on_each_device
@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("create", [CAUSAL, WINDOW, CHUNKS, ALL, AROUND])
def test_only_padding_between_tokens_needs_a_dense_mask(create, padding, device):
    real = real_tokens(padding, device)
    options = check(lambda *args: create(*args, real, None), device, rows=real)
    assert ("mask" in options) == (padding == "between")


@on_each_device
@pytest.mark.parametrize(("past", "queries"), [(20, 30), (100, 50), (61, 1), (71, 1), (72, 1)])
@pytest.mark.parametrize("cache_type", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("create", [WINDOW, CHUNKS])
def test_a_cache_that_has_dropped_its_first_tokens(create, cache_type, past, queries, device):
    room = {"max_cache_len": 200} if cache_type == "StaticCache" else {}
    cache = getattr(transformers, cache_type)(config=make_config(), **room)
    cache.update(*torch.zeros(2, 3, 1, past, 8, device=device), 0)
    real = real_tokens("left", device, past + queries)
    options = check(lambda *args: create(*args, real, cache), device, queries, real[:, past:])
    assert "mask" not in options


@on_each_device
@pytest.mark.parametrize("queries", [1, 7, 400])
def test_cross_attention(queries, device):
    real, states = real_tokens("both", device), torch.zeros(3, TOKENS, 0, device=device)
    assert "mask" not in check(lambda *args: ALL(*args, real, states), device, queries)


@on_each_device
@pytest.mark.parametrize("create", [CAUSAL, WINDOW, CHUNKS])
def test_packed_sequences_are_a_ragged_batch(create, device):
    positions = torch.arange(TOKENS, device=device) % torch.tensor([[60], [1], [999]], device=device)
    options = check(lambda *args: create(*args, None, None, positions), device)
    assert ("cu_seqlens" in options) == (create is not CHUNKS)


@on_each_device
@pytest.mark.parametrize("create", [CAUSAL, WINDOW])
@pytest.mark.parametrize("overlay", ["or_mask_function", "and_mask_function", "block_sequence_ids"])
def test_what_is_laid_over_a_mask_is_kept(create, overlay, device):
    blocks = torch.arange(TOKENS, device=device).expand(3, -1) // 40 - 1
    value = blocks if overlay == "block_sequence_ids" else lambda b, h, i, j: (i - j) % 3 == 0
    assert "mask" in check(lambda *args: create(*args, None, None, **{overlay: value}), device)


@pytest.mark.parametrize(
    "read",
    [
        partial(operator.add, torch.zeros(1)),
        partial(operator.iadd, torch.zeros(1)),
        partial(operator.sub, 1.0),
        lambda mask: mask[:, 0],
        lambda mask: mask == 0,
        lambda mask: mask.dtype,
        lambda mask: mask.to(torch.half),
        lambda mask: torch.cat([mask, mask]),
        lambda mask: torch.zeros(1).masked_fill(mask=mask, value=0),
    ],
)
def test_a_model_that_reads_the_mask_is_refused(read):
    mask = CAUSAL(make_config(), torch.zeros(1, 5, 0), None, None)
    assert copy.deepcopy(mask.to("cpu")).options["kv_lens"].tolist() == [5]
    with pytest.raises(UsageError, match="llama has its own attention code"):
        read(mask)


def test_a_mask_for_other_keys_is_refused():
    mask, q = CAUSAL(make_config(), torch.zeros(1, 5, 0), None, None), torch.zeros(1, 1, 6, 64)
    with pytest.raises(UsageError, match=r"needs a mask of \[1, 1, 6, 6\], and got \[1, 1, 5, 5\]"):
        attend(torch.nn.Identity(), q, q, q, mask)

"""Prompts whose K and V do not fit in memory at once, which a small engine does not make."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from support.vllm import require_cpu_engine

require_cpu_engine()

from jitcache.integrations.vllm.latent import prompts
from support.latent_cases import decode, encode
from support.prefill_cases import attend
from support.vllm.references import References

HEADS, PAGE, SCALE = 3, 16, 0.1
# Each request's queries and length. The first is a decode, and the last only pads the batch.
REQUESTS = [(1, 9), (20, 20), (1, 17), (7, 40), (30, 150), (0, 0)]


def make_batch():
    queries, lengths = torch.tensor(REQUESTS, dtype=torch.int32).T.contiguous()
    return SimpleNamespace(
        query_start_loc_cpu=torch.tensor([0, *itertools.accumulate(queries.tolist())]),
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths - (queries == 1).int(),  # as for a draft model
        block_table_tensor=torch.randperm(60, dtype=torch.int32).view(6, 10),
    )


def make_layer(cache, workspace):
    w_k, w_v = (torch.randn(HEADS, 512, 64 + 32) / 20).bfloat16().split([64, 32], -1)
    return SimpleNamespace(
        kv_cache=cache,
        num_heads=HEADS,
        qk_nope_head_dim=64,
        v_head_dim=32,
        chunked_prefill_workspace_size=workspace,
        W_UK_T=w_k.mT,
        W_UV=w_v,
        _k_scale=torch.tensor(0.03),
        impl=SimpleNamespace(scale=SCALE),
    )


@pytest.mark.parametrize(
    ("dtype", "workspace", "heads_at_once"),
    [
        (torch.bfloat16, 500, [3]),
        (torch.float8_e4m3fn, 220, [3, 2]),
        (torch.uint8, 10, [1, 1, 1, 1]),
    ],
)
def test_they_are_divided_by_requests_and_then_by_heads(
    dtype, workspace, heads_at_once, monkeypatch
):
    References().install(monkeypatch)
    torch.manual_seed(0)
    batch = make_batch()
    kv_scale = 0.03 if dtype == torch.float8_e4m3fn else 1.0
    layer = make_layer(encode(torch.full((60, PAGE, 576), torch.nan), dtype), workspace)
    q = torch.randn(58 + 6, HEADS, 128).bfloat16()  # it ends in padding
    expected = []
    requests = [
        *zip(REQUESTS, batch.query_start_loc_cpu[:-1] - 1, batch.block_table_tensor, strict=True)
    ]
    for (queries, length), start, pages in requests[1:-1]:
        places = pages[torch.arange(length) // PAGE], torch.arange(length) % PAGE
        layer.kv_cache[places] = encode(torch.randn(length, 576), dtype, kv_scale)
        latent, rotated = decode(layer.kv_cache[places], kv_scale).float().split([512, 64], -1)
        k, v = ((latent @ w.float()).transpose(0, 1) for w in (layer.W_UK_T.mT, layer.W_UV))
        k = torch.cat([k, rotated[:, None].expand(-1, HEADS, -1)], -1)
        own = q[start : start + queries]
        expected.append(attend(own, k, v, None, {"scale": SCALE}, torch.float32)[0])

    groups = prompts.group_prompts(batch, 1, layer, slack=1)
    out = torch.full((len(q), HEADS, 32), torch.nan).bfloat16()
    prompts.attend_prompts(layer, groups, q, layer.kv_cache, out)
    assert [min(it.heads_at_once, HEADS) for it in groups] == heads_at_once
    assert (out[:58] - torch.cat(expected)).abs().max() < 0.03

"""A call of every operator, in each form that its custom op must carry."""

from functools import partial

import torch

from jitcache import ops
from support.decode_cases import E4M3

ROPE = ops.Rope(64, 500.0)
TILING = {"group_size": 2, "tile_q": 32, "tile_kv": 32, "step_q": 32, "step_kv": 64}


def inputs(device, requests=3, tokens=40):
    torch.manual_seed(requests)
    ints = partial(torch.tensor, dtype=torch.int32)

    def normal(*shape):
        return torch.randn(shape).bfloat16()

    tensors = {
        "q": normal(requests, tokens, 4, 64),
        "k": normal(requests, tokens, 2, 64),
        "v": normal(requests, tokens, 2, 64),
        "pool": normal(3 * requests, 2, 16, 2, 64),
        "qkv": normal(requests, 8 * 64),
        "table": torch.randperm(3 * requests).int().view(requests, 3),
        "lens": ints([tokens - i for i in range(requests)]),
        "sinks": torch.randn(4),
        "scale": torch.tensor(0.2),
        "seen": torch.rand(requests, tokens, tokens) < 0.5,
        "stats": torch.rand(2, requests, 4, 2),
        "tree": torch.randint(16, (requests, 4, 1)).int(),
        "drafts": ints([4] * requests),
        "x": normal(tokens, 256),
        "w": normal(2, 256, 256),
        "ends": ints([7, tokens]),
        "routes": torch.randperm(tokens).int(),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def decode(q, pool, lens, table, **_):
    return ops.decode_attention(q[:, 0], pool, lens, table, layout="NHD")


def decode_with_features(q, k, v, lens, sinks, scale, **_):
    features = {"window": 9, "softcap": 5.0, "sinks": sinks, "stats": True, "k_scale": 2}
    return ops.decode_attention(q[:, 0], (k, v), lens, layout="NHD", scale=scale, **features)


def decode_into(q, k, v, lens, **_):
    out = torch.zeros_like(q)
    ops.decode_attention(q[:, 0], (k, v), lens, layout="NHD", out=out[:, 1])
    return out


def step(qkv, pool, lens, table, **_):
    out = ops.generation_step(qkv, pool, lens, table, layout="NHD", rope=ROPE, bias=qkv[0] / 2)
    return out, pool.clone()


def prefill_into_a_tail(q, k, v, **_):
    out = q.new_zeros(2 * len(q), *q.shape[1:])
    ops.prefill_attention(q, (k, v), out=out[len(q) :])
    return out


def prefill(q, k, v, lens, **_):
    return ops.prefill_attention(q, (k, v), q_lens=lens)


def prefill_packed(q, sinks, **_):
    stats = q.new_zeros((*q.shape[:2], 2, 2), dtype=torch.float32)
    out, _ = ops.prefill_attention(q, kv_heads=1, alibi=sinks[:2] / 9, stats=stats)
    return out, stats


def prefill_with_a_mask(q, k, v, seen, **_):
    return ops.prefill_attention(q, (k, v), mask=ops.pack_mask(seen), out_dtype=E4M3)


def prefill_quantised(q, k, v, **_):
    (q, q_scale), (k, k_scale), (v, v_scale) = (ops.quantize_blocks(x, E4M3, 64) for x in (q, k, v))
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    return ops.prefill_attention(q, (k, v), block_size=64, **scales)


def prefill_in_a_window(q, k, v, **_):
    return ops.prefill_attention(q, (k, v), window=(5, None), stats=True, lse=True)


def engine_step(q, k, v, pool, lens, table, sinks, **_):
    cache, bounds = pool.clone(), torch.arange(len(lens) + 1).to(lens)
    ops.append_kv(k[:, 0], v[:, 0], cache, 16 * table[:, 0], layout="NHD", k_scale=sinks[:2] + 9)
    return ops.paged_attention(q[:, 0], cache, bounds, lens, table, layout="NHD", window=(30, 0))


def merge(q, stats, **_):
    return ops.helix_merge(q[:, :2].transpose(0, 1), stats, scale=0.5, out_stats=True)


def tree_mask(tree, drafts, lens, **_):
    bits, offsets, starts = ops.prepare_tree_mask(tree, drafts, lens, **TILING)
    return bits[:64], offsets, starts


def gemm(x, w, ends, routes, **_):
    return ops.grouped_gemm(x, w, ends, route_map=routes, gate="first", transpose_out=True)


def gemm_with_host_counts(x, w, **_):
    return ops.grouped_gemm(x, w[:1], counts=[x.shape[0]], out=torch.zeros_like(x))


def gemm_in_fp8(x, w, ends, **_):
    return ops.grouped_gemm(ops.quantize_fp8(x), ops.quantize_fp8(w), ends, out_dtype=E4M3)


def gemm_in_nvfp4(x, w, ends, **_):
    return ops.grouped_gemm(ops.quantize_nvfp4(x, 256.0), ops.quantize_nvfp4(w), ends)


def routing(x, **_):
    options = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "renormalize": False}
    return ops.route(x, 8, bias=x[0].float(), scale=2.5, **options)


def expert_layer(x, w, **_):
    return ops.moe(x, w, w, *ops.route(x[:, :2], 1), activation="relu2", down_bias=w[:, 0].clone())


def expert_layer_in_int4(x, w, **_):
    w = ops.Int4.from_checkpoint(w[..., :64].view(torch.int32), w[..., :2] / 64)
    return ops.moe(x, w, w, *ops.route(x[:, :2], 2), activation="relu2", out=torch.zeros_like(x))


FIRST_RELEASE_CALLS = [
    *(decode, decode_with_features, decode_into, step),
    *(prefill, prefill_into_a_tail, prefill_packed, prefill_with_a_mask, prefill_quantised),
    *(merge, tree_mask, gemm, gemm_with_host_counts, gemm_in_fp8, gemm_in_nvfp4),
]
CALLS = [*FIRST_RELEASE_CALLS, prefill_in_a_window, engine_step, routing]
CALLS += [expert_layer, expert_layer_in_int4]

"""Latent attention in vLLM's whole engine on the CPU, held against transformers."""

import pytest
import torch

from support.vllm import require_cpu_engine

require_cpu_engine()

import vllm.v1.engine.llm_engine  # noqa: F401  Each fork then finds the engine imported.
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from jitcache.integrations.vllm import register
from support.vllm.cpu_platform import PosingAsHopper
from support.vllm.engine import MTP, OURS, in_process, serve, start
from support.vllm.indexer import choose_in_transformers, choose_in_vllm
from support.vllm.models import add_mtp_layer, assert_served_well, make_model
from support.vllm.references import FrozenReferences, References

# A step has room for chunks that are long enough to be expanded.
EAGER = OURS | {"enforce_eager": True, "max_num_batched_tokens": 320}
COMPILED = {"enforce_eager": False, "compilation_config": {"mode": 3}}
LONGEST = 360


def serve_with_references(folder, **options):
    bundle = folder / "model.bundle"
    calls = FrozenReferences(bundle, folder / "empty") if bundle.exists() else References()
    calls.install(pytest.MonkeyPatch())
    choose_in_vllm()
    served = serve(folder, LONGEST, **EAGER | options)
    return served, calls.prompts


def test_compiled_with_an_fp8_cache_and_multi_token_prediction(tmp_path):
    model = make_model("deepseek_v3", tmp_path)
    add_mtp_layer(tmp_path)
    options = COMPILED | {"speculative_config": MTP, "kv_cache_dtype": "fp8", "block_size": 48}
    served, prompts = in_process("fork", serve_with_references, tmp_path, **options).result()
    assert_served_well(model, served, options)
    assert served.counters["num_backend_compilations"] > 0
    assert any(128 < queries < length for queries, length in prompts)


@pytest.mark.parametrize("cache", ["fp8", "fp8_ds_mla"])
def test_a_sparse_model_frozen_from_a_bundle(cache, tmp_path, command):
    model = make_model("glm_moe_dsa", tmp_path, index_topk=256)
    choose_in_transformers(model)
    serving = ("--engine=vllm", f"--kv-dtype={cache}")
    command("prebuild", "--model", tmp_path, *serving, "--bundle=model.bundle")
    options = {"kv_cache_dtype": cache}
    served, prompts = in_process("fork", serve_with_references, tmp_path, **options).result()
    assert_served_well(model, served, options)
    assert prompts and all(length <= 256 for _, length in prompts)


def test_each_layer_gets_the_backend_of_its_kind():
    """As where a draft model with ordinary attention is loaded after a latent one."""
    register()
    for size, kind, name in [
        (576, {"use_mla": True, "use_sparse": True}, "SparseBackend"),
        (576, {"use_mla": True}, "LatentBackend"),
        (128, {}, "PagedBackend"),
    ]:
        layer = AttentionSelectorConfig(size, torch.bfloat16, "auto", None, **kind)
        path = PosingAsHopper.get_attn_backend_cls(AttentionBackendEnum.CUSTOM, layer)
        assert path == f"jitcache.integrations.vllm.backend.{name}"


def test_a_cache_that_is_refused_at_start_up(tmp_path):
    make_model("deepseek_v3", tmp_path, dtype="float16")
    starting = in_process("fork", start, tmp_path, kv_cache_dtype="fp8_ds_mla", **EAGER)
    with pytest.raises(ValueError, match="fp8_ds_mla cache needs a bfloat16 model"):
        starting.result()

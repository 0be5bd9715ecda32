"""Latent attention in vLLM's whole engine on the CPU, held against transformers."""

import re

import pytest

from support.vllm import require_cpu_engine

require_cpu_engine()

import vllm.v1.engine.llm_engine  # noqa: F401  Each fork then finds the engine imported.

from support.vllm.engine import NGRAM, OURS, in_process, serve, start
from support.vllm.latent import choose_in_transformers, choose_in_vllm
from support.vllm.models import assert_served_well, make_model
from support.vllm.references import FrozenReferences, References

# A step has room for chunks that are long enough to be expanded.
EAGER = OURS | {"enforce_eager": True, "max_num_batched_tokens": 320}
COMPILED = {"enforce_eager": False, "compilation_config": {"mode": 3, "backend": "eager"}}
LONGEST = 360

CASES = {
    "compiled, drafts": ("deepseek_v3", COMPILED | {"speculative_config": NGRAM}),
    "frozen, fp8": ("deepseek_v3", {"kv_cache_dtype": "fp8", "block_size": 48}),
    "frozen, sparse": ("glm_moe_dsa", {"kv_cache_dtype": "fp8_ds_mla"}),
}


def serve_with_references(folder, **options):
    bundle = folder / "model.bundle"
    calls = FrozenReferences(bundle, folder / "empty") if bundle.exists() else References()
    calls.install(pytest.MonkeyPatch())
    choose_in_vllm()
    served = serve(folder, LONGEST, **EAGER | options)
    return served, calls.steps, calls.prompts, [len(it) for it in calls.buffers.values()]


@pytest.mark.parametrize("case", CASES)
def test_log_probabilities(case, tmp_path, command):
    family, options = CASES[case]
    model = make_model(family, tmp_path, **{"index_topk": 256} if "sparse" in case else {})
    if "sparse" in case:
        choose_in_transformers(model)
    if "frozen" in case:
        cache = ("--kv-dtype", options["kv_cache_dtype"])
        command("prebuild", "--model", tmp_path, *cache, "--bundle", "model.bundle")
    running = in_process("fork", serve_with_references, tmp_path, **options)
    served, steps, prompts, addresses = running.result()

    assert_served_well(model, served, options)
    assert (served.counters["num_backend_compilations"] > 0) == ("compiled" in case)
    # A graph replays with the addresses that it captured.
    assert all(count <= model.config.num_hidden_layers for count in addresses)
    expanded = [(queries, length) for queries, length in prompts if queries > 1]
    if "sparse" in case:
        assert expanded and all(length <= 256 for _, length in expanded)
    else:
        assert any(length > queries for queries, length in expanded)
        assert any(len({queries for queries, _ in step}) > 2 for step in steps)


def why_it_does_not_start(folder, **options):
    with pytest.raises(ValueError) as refusal:
        start(folder, **EAGER | options)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ({"kv_lora_rank": 256}, {}, "a latent of 256 with 64 rotated channels"),
        ({"dtype": "float16"}, {"kv_cache_dtype": "fp8_ds_mla"}, "needs a bfloat16 model"),
    ],
)
def test_refusals_at_start_up(config, options, reason, tmp_path):
    make_model("deepseek_v3", tmp_path, **config)
    refusal = in_process("fork", why_it_does_not_start, tmp_path, **options).result()
    assert re.search(reason, refusal)

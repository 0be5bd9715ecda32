"""vLLM's whole engine on the CPU, with references for the operators, held against transformers."""

import re

import pytest

from support.vllm import require_cpu_engine

require_cpu_engine()

import vllm.v1.engine.llm_engine  # noqa: F401  Each fork then finds the engine imported.
from vllm.platforms.interface import DeviceCapability

from jitcache.build.model import Serving, model_variants
from support.vllm.cpu_platform import PosingAsHopper
from support.vllm.engine import NGRAM, OURS, in_process, serve, start
from support.vllm.models import GEMMA4_OPTIONS, assert_served_well, make_model
from support.vllm.references import FrozenReferences, References, identity

EAGER = OURS | {"enforce_eager": True}
FP8 = {"kv_cache_dtype": "fp8"}
LONGEST = 300

CASES = {
    "compiled": ("llama", {"enforce_eager": False, "compilation_config": {"mode": 3}}),
    "drafts": ("llama", {"speculative_config": NGRAM}),
    "soft cap": ("gemma2", {"environment": {"VLLM_KV_CACHE_LAYOUT": "HND"}}),
    "window": ("gemma3_text", {"model_impl": "transformers"}),
    "heads of 512": ("gemma4_text", GEMMA4_OPTIONS),
    "chunked layers": ("llama4_text", {}),
    "sinks": ("gpt_oss", {}),
    "ALiBi": ("bloom", {}),
}


def serve_with_references(folder, **options):
    calls = References().install(pytest.MonkeyPatch())
    served = serve(folder, LONGEST, **EAGER | options)
    return served, calls.steps, calls.variants, [len(it) for it in calls.buffers.values()]


@pytest.mark.parametrize("case", CASES)
def test_log_probabilities(case, tmp_path):
    family, options = CASES[case]
    model = make_model(family, tmp_path)
    running = in_process("fork", serve_with_references, tmp_path, **options)
    served, steps, variants, addresses = running.result()

    assert_served_well(model, served, options)
    assert (served.counters["num_backend_compilations"] > 0) == (case == "compiled")
    assert any(map(mixes_a_later_chunk_with_a_decode, steps))
    if case != "chunked layers":  # whose attention vLLM keeps out of CUDA graphs
        # A graph replays with the addresses that it captured.
        assert all(0 < count <= model.config.num_hidden_layers for count in addresses)
    prebuilt = set(map(identity, model_variants(tmp_path, Serving())))
    assert len(variants) == 2 + (case == "heads of 512") and variants <= prebuilt


def mixes_a_later_chunk_with_a_decode(step):
    with_history = [queries for queries, length in step if length > queries]
    return any(it <= 4 for it in with_history) and any(it > 20 for it in with_history)


def test_a_draft_model_that_equals_the_target_is_nearly_always_right(tmp_path):
    model = make_model("llama", tmp_path)
    drafter = OURS | {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
    options = {"speculative_config": drafter}
    served, *_ = in_process("fork", serve_with_references, tmp_path, **options).result()
    assert_served_well(model, served, options)
    accepted = served.counters["vllm:spec_decode_num_accepted_tokens"]
    assert accepted > 0.9 * served.counters["vllm:spec_decode_num_draft_tokens"]


def serve_frozen(folder, **options):
    calls = FrozenReferences(folder / "model.bundle", folder / "empty")
    calls.install(pytest.MonkeyPatch())
    served = serve(folder, LONGEST, **EAGER | options)
    return served, len(calls.steps), len(calls.gpu.launches), calls.gpu.plans


def test_an_fp8_cache_frozen_from_a_bundle(tmp_path, command):
    model = make_model("llama", tmp_path)
    command("prebuild", "--model", tmp_path, "--kv-dtype", "fp8", "--bundle", "model.bundle")
    options = FP8 | {"block_size": 48}  # which vLLM cuts into three pages
    served, calls, launches, plans = in_process("fork", serve_frozen, tmp_path, **options).result()
    assert_served_well(model, served, options)
    assert launches == 2 * calls and plans <= 6


def why_it_does_not_start(folder, capability=(9, 0), **options):
    PosingAsHopper.capability = DeviceCapability(*capability)
    with pytest.raises(ValueError) as refusal:
        start(folder, **EAGER | options)
    return str(refusal.value)


CONNECTOR = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ({}, {"capability": (8, 0)}, "compute capability not supported"),
        ({}, {"dtype": "float32"}, "'dtype not supported"),
        ({}, {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        ({}, {"kv_cache_dtype": "float16"}, "float16 cache needs|float16. is incompatible"),
        ({}, {"block_size": 8}, "block_size not supported"),
        ({}, {"kv_transfer_config": CONNECTOR}, "KV connector not supported"),
        ({"head_dim": 320}, {}, "head_size not supported"),
        ({"head_dim": 72}, FP8, "an fp8 cache needs a head size that is a multiple of 16"),
        ({"is_causal": False}, {}, "(?i)encoder_only not supported"),
        ({"rswa_window": 32}, {}, "R-SWA"),
    ],
)
def test_refusals_at_start_up(config, options, reason, tmp_path):
    make_model("llama", tmp_path, **config)
    refusal = in_process("fork", why_it_does_not_start, tmp_path, **options).result()
    assert re.search(reason, refusal)

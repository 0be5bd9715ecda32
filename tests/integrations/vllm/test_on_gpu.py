"""vLLM on the GPU: our backend beside its default one, and beside transformers.

Each case starts its two engines side by side. They are small, so `pytest -n` can run all at once.
"""

from importlib.util import find_spec

import pytest

from support.vllm.engine import MTP, NGRAM, OURS, in_process, serve
from support.vllm.models import (
    GEMMA4_OPTIONS,
    add_mtp_layer,
    assert_served_well,
    assert_within_twice,
    errors_in_16_bits,
    implementation_for,
    log_probabilities,
    make_model,
    row_errors,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

LONGEST = 2100  # tokens, enough for split-KV
FP8 = {"kv_cache_dtype": "fp8"}
# A graph has room for every step, and most steps leave some of it as padding.
SIZES = {"cudagraph_capture_sizes": [4, 8, 48, 128]}
LONG_CHUNKS = {"max_num_batched_tokens": 512}  # which a latent model expands to K and V

# The family; the options of both engines; those of ours alone; and its mode of CUDA graphs.
CASES = {
    "compiled": ("llama", {}, {}, "FULL_AND_PIECEWISE"),
    "frozen, fp8": ("llama", FP8, {}, "FULL"),
    "drafts": ("llama", {}, {"speculative_config": NGRAM}, "FULL"),
    "soft cap": ("gemma2", {}, {}, "FULL_DECODE_ONLY"),
    "window, fp8": ("gemma3_text", FP8, {}, "NONE"),
    "sinks": ("gpt_oss", {"moe_backend": "triton"}, {}, "FULL"),
    # FlashAttention-3 has no ALiBi.
    "ALiBi": ("bloom", {"attention_backend": "TRITON_ATTN"}, {}, "FULL"),
    "heads of 512": (
        "gemma4_text",
        GEMMA4_OPTIONS | {"attention_backend": "TRITON_ATTN"},
        {},
        "FULL",
    ),
    "latent, compiled": ("deepseek_v3", LONG_CHUNKS, {}, "FULL_AND_PIECEWISE"),
    "latent, drafts": (
        "deepseek_v3",
        LONG_CHUNKS,
        {"speculative_config": NGRAM},
        "FULL_DECODE_ONLY",
    ),
    "latent, MTP": ("deepseek_v3", LONG_CHUNKS, {"speculative_config": MTP}, "FULL_DECODE_ONLY"),
    "latent, frozen, fp8": ("deepseek_v3", LONG_CHUNKS | FP8, {}, "FULL_DECODE_ONLY"),
    "sparse": ("glm_moe_dsa", LONG_CHUNKS, {}, "FULL_DECODE_ONLY"),
    "sparse, fp8_ds_mla": (
        "glm_moe_dsa",
        LONG_CHUNKS | {"kv_cache_dtype": "fp8_ds_mla"},
        {},
        "NONE",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_log_probabilities(case, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # the engines share the cores
    family, shared, own, graph_mode = CASES[case]
    model = make_model(family, tmp_path)
    if "MTP" in case:
        add_mtp_layer(tmp_path)
    default = in_process("spawn", serve, tmp_path, LONGEST, enforce_eager=True, **shared)

    modes = {} if "compiled" in case else {"mode": 0, "cudagraph_mode": graph_mode}
    graphs = {"compilation_config": SIZES | modes}
    options = shared | own | OURS | ({"enforce_eager": True} if graph_mode == "NONE" else graphs)
    if "frozen" in case:
        bundle = str(tmp_path / "model.bundle")
        cli("prebuild", "--model", tmp_path, "--engine=vllm", "--kv-dtype=fp8", "--bundle", bundle)
        frozen = {"JITCACHE_BUNDLE": bundle, "JITCACHE_FROZEN": "1"}
        options["environment"] = frozen | {"JITCACHE_DIR": str(tmp_path / "empty")}
    running = in_process("spawn", serve, tmp_path, LONGEST, **options)
    model.cuda()
    ours = running.result()

    if "sparse" in case:  # vLLM's indexer works in fp8, and chooses other tokens than transformers'
        assert ours.implementations == {implementation_for(model.config)}
        usual = errors_in_16_bits(model, ours.answers)[0]
    else:
        usual = assert_served_well(model, ours, options)
    assert ours.graph_mode == graph_mode
    assert (ours.counters["num_cudagraph_captured"] > 0) == (graph_mode != "NONE")
    assert (ours.counters["num_backend_compilations"] > 0) == ("compiled" in case)

    if cache := shared.get("kv_cache_dtype"):  # vLLM's kernels round more, or less, than the cache
        model.float()
        usual = row_errors(*(log_probabilities(model, ours.answers, it) for it in (cache, "auto")))
    assert ours.implementations.isdisjoint(default.result().implementations)
    assert_within_twice(differences(ours.answers, default.result().answers), 1.5 * usual)


def differences(ours, theirs):
    """Compare each pair of answers for as long as both have the same tokens behind them."""
    pairs = []
    for mine, other in zip(ours, theirs, strict=True):
        for i, rows in enumerate(zip(mine.log_probabilities, other.log_probabilities, strict=True)):
            if mine.generated[:i] == other.generated[:i]:
                pairs.append(rows)
    assert len(pairs) > 2 * len(ours)
    return row_errors(*zip(*pairs, strict=True))

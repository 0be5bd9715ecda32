"""vLLM's expert layers on the CPU: each format through vLLM's own loader, and the whole engine."""

import pytest

from support.vllm import require_cpu_engine

require_cpu_engine()

import torch
import vllm.v1.engine.llm_engine  # noqa: F401  Each fork then finds the engine imported.
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.model_loader import reload

from jitcache import UsageError
from jitcache.integrations.experts import report_fallback
from jitcache.integrations.vllm import register
from support import moe_on_cpu, moe_reference
from support.vllm.cpu_experts import pose_as_a_gpu
from support.vllm.engine import OURS, in_process, serve
from support.vllm.expert_layers import (
    EXPERTS,
    FORMATS,
    HIDDEN,
    TOP_K,
    Checkpoint,
    one_worker,
    process,
)
from support.vllm.models import assert_served_well, make_model
from support.vllm.references import References


def ask_for_our_experts(patch):
    """Return the list of the tokens that `moe` is then given."""
    patch.setenv("JITCACHE_VLLM_EXPERTS", "1")
    pose_as_a_gpu(patch)
    return moe_on_cpu.install(patch)


def serve_with_references(folder, **options):
    patch = pytest.MonkeyPatch()
    calls = ask_for_our_experts(patch)
    References().install(patch)
    register()  # the parent's plugins have been loaded, without the variable
    return serve(folder, 150, enforce_eager=True, **OURS | options), len(calls)


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_log_probabilities(family, tmp_path):
    model = make_model(family, tmp_path)
    served, calls = in_process("fork", serve_with_references, tmp_path).result()
    assert_served_well(model, served, {})
    assert calls > 20


@pytest.fixture
def worker(monkeypatch, tmp_path):
    calls = ask_for_our_experts(monkeypatch)
    report_fallback.cache_clear()
    with one_worker("cpu", tmp_path):
        yield calls


def run_beside_the_reference(runner, **layer):
    x, logits = torch.randn(9, HIDDEN).bfloat16(), torch.randn(9, EXPERTS)
    routing = moe_reference.route(logits, TOP_K)
    exact = moe_reference.moe(x, weights=routing[0], experts=routing[1], **layer)
    torch.testing.assert_close(runner(x, logits).double(), exact, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_formats(name, worker):
    checkpoint = Checkpoint(name)
    runner = process(checkpoint.make_layer("cpu"))
    run_beside_the_reference(runner, **checkpoint.layer)
    assert len(worker) == 2  # the trial, and the call
    assert not [name for name, _ in runner.named_parameters() if "weight_" in name or "_q" in name]


@pytest.mark.parametrize("name", ["bfloat16", "FP8 by tensor", "AWQ"])
def test_weights_are_reloaded_where_a_graph_reads_them(name, worker):
    runner, newer = process(Checkpoint(name).make_layer("cpu")), Checkpoint(name, seed=1)
    addresses = [it.data_ptr() for it in runner.parameters()]
    reload.initialize_layerwise_reload(runner)
    newer.load(runner)
    reload.finalize_layerwise_reload(runner, None)
    assert [it.data_ptr() for it in runner.parameters()] == addresses
    run_beside_the_reference(runner, **newer.layer)


def test_expert_parallelism_and_the_weight_on_the_input(worker):
    checkpoint = Checkpoint("bfloat16")
    runner = checkpoint.make_layer("cpu", apply_router_weight_on_input=True, activation="gelu_tanh")
    runner.routed_experts._expert_map = local = torch.tensor([-1, 3, -1, 0, 1, -1, 2, -1]).int()
    options = {"expert_map": local, "weight_on_input": True, "activation": "gelu_tanh"}
    run_beside_the_reference(process(runner), **checkpoint.layer, **options)


@pytest.mark.parametrize(
    ("name", "options", "change", "reason"),
    [
        ("bfloat16", {"activation": "gelu"}, None, "the activation gelu"),
        ("bfloat16", {"swiglu_limit": 10.0}, None, "silu with swiglu_limit 10.0"),
        ("bfloat16", {}, lambda it: setattr(it.moe_config, "is_lora_enabled", True), "LoRA"),
        ("bfloat16", {}, lambda it: it.float(), "float32"),
        ("GPTQ", {}, lambda it: setattr(it.quant_method.quant_config, "is_sym", False), "sym"),
        ("ModelOpt's NVFP4", {}, lambda it: it.w13_weight_scale_2.data[3, 1].zero_(), "differ"),
    ],
)
def test_what_is_not_served_is_left_whole(
    name, options, change, reason, worker, caplog, monkeypatch
):
    for _ in range(2):
        runner, handed = Checkpoint(name).make_layer("cpu", **options), []
        layer = runner.routed_experts
        own = layer.quant_method.vllm_class
        monkeypatch.setattr(own, "process_weights_after_loading", handed.append, raising=False)
        if change:
            change(layer)
        before = dict(layer.named_parameters())
        process(runner)
        assert handed == [layer] and type(layer.quant_method) is own
        assert [*map(id, layer.parameters())] == [*map(id, before.values())]
    (line,) = (it for it in caplog.messages if "jitcache leaves" in it)
    assert reason in line


def test_without_the_variable_or_beside_another_plugin(monkeypatch):
    register()
    assert "MoERunner" not in op_registry_oot
    monkeypatch.setenv("JITCACHE_VLLM_EXPERTS", "1")
    monkeypatch.setitem(op_registry_oot, "MoERunner", torch.nn.Identity)
    with pytest.raises(UsageError, match=r"torch\.nn\.modules\.linear has replaced"):
        register()

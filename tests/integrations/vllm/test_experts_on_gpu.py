"""vLLM on the GPU with our experts: each format beside vLLM's own kernels, and a whole engine."""

from importlib.util import find_spec

import pytest
import torch

from support import moe_reference
from support.decode_reference import assert_accurate
from support.vllm.engine import OURS, in_process, serve
from support.vllm.models import assert_served_well, make_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

if find_spec("vllm"):
    from support.vllm import expert_layers

FP8_ROW_ERROR = 0.08  # the tokens and the inner activations are each rounded to 3 bits
# vLLM's choice of MXFP4 kernels reads an option from the model, which a lone layer does not have.
ASKS_THE_MODEL = "vllm.model_executor.layers.fused_moe.oracle.mxfp4._user_moe_activation_override"


def row_errors(rows, exact):
    return (rows - exact).norm(dim=1) / exact.norm(dim=1)


def run_layer(checkpoint, x, logits, folder):
    folder.mkdir()
    with expert_layers.one_worker("cuda:0", folder):
        runner = expert_layers.process(checkpoint.make_layer("cuda"))
        method = runner.routed_experts.quant_method
        return runner(x.cuda(), logits.cuda()).cpu(), hasattr(method, "vllm_class")


@pytest.mark.parametrize("name", expert_layers.FORMATS if find_spec("vllm") else [None])
def test_formats(name, tmp_path, monkeypatch):
    """vLLM's own kernels confirm that the reference reads the checkpoint as the engine does."""
    monkeypatch.setattr(ASKS_THE_MODEL, lambda: None)
    checkpoint = expert_layers.Checkpoint(name)
    x = torch.randn(20, expert_layers.HIDDEN).bfloat16()
    logits = torch.randn(20, expert_layers.EXPERTS)
    weights, experts = moe_reference.route(logits, expert_layers.TOP_K)
    layer = checkpoint.layer | {"weights": weights, "experts": experts}
    exact = moe_reference.moe(x, **layer)

    monkeypatch.setenv("JITCACHE_VLLM_EXPERTS", "1")
    out, is_ours = run_layer(checkpoint, x, logits, tmp_path / "ours")
    assert is_ours
    if "FP8" in name:
        assert row_errors(out, exact).max() < FP8_ROW_ERROR
    else:
        assert_accurate(out, exact, moe_reference.moe(x, **layer, dtype=x.dtype))

    monkeypatch.delenv("JITCACHE_VLLM_EXPERTS")
    out, is_ours = run_layer(checkpoint, x, logits, tmp_path / "default")
    assert not is_ours and row_errors(out, exact).max() < 2 * FP8_ROW_ERROR


@pytest.mark.parametrize(("family", "mode"), [("qwen2_moe", 3), ("gpt_oss", 0)])
def test_log_probabilities_frozen(family, mode, tmp_path, cli, capfd):
    """The first has a shared expert, which vLLM runs on another stream."""
    model, bundle = make_model(family, tmp_path), str(tmp_path / "model.bundle")
    cli("prebuild", "--model", tmp_path, "--engine", "vllm", "--bundle", bundle)
    environment = {"JITCACHE_VLLM_EXPERTS": "1", "JITCACHE_BUNDLE": bundle, "JITCACHE_FROZEN": "1"}
    environment |= {"JITCACHE_DIR": str(tmp_path / "empty"), "OMP_NUM_THREADS": "1"}
    graphs = {"mode": mode, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 8, 48, 128]}
    options = OURS | {"compilation_config": graphs, "environment": environment}
    served = in_process("spawn", serve, tmp_path, 300, **options).result()
    assert_served_well(model.cuda(), served, options)
    assert served.counters["num_cudagraph_captured"] > 0
    assert "jitcache leaves" not in "".join(capfd.readouterr())

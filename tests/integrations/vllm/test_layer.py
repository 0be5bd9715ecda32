"""One layer in the steps that a CPU engine does not make, such as the padded ones of a graph."""

from types import SimpleNamespace

import pytest
import torch

from support.vllm import require_cpu_engine

require_cpu_engine()

from torch.utils._python_dispatch import TorchDispatchMode
from vllm.forward_context import override_forward_context

from jitcache import UsageError
from jitcache.integrations.vllm.layer import JitcacheAttention
from jitcache.integrations.vllm.metadata import Step
from support.vllm.references import References

HEADS, KV_HEADS, DIM, PAGE = 4, 2, 32, 16
TOKENS, ROWS = 10, 16  # the other rows are padding
E4M3 = torch.float8_e4m3fn


class Layer:
    """A prompt on page 2 and a padding request with a stale table entry. NaN is in all else."""

    layer_name = "layer"

    def __init__(self, **keywords):
        torch.manual_seed(0)
        self.impl = JitcacheAttention(HEADS, DIM, 0.3, KV_HEADS, **keywords)
        self.qkv = torch.randn(ROWS, HEADS + 2 * KV_HEADS, DIM).bfloat16()
        self.qkv[TOKENS:] = torch.nan
        self.q, self.k, self.v = self.qkv.split([HEADS, KV_HEADS, KV_HEADS], 1)
        self.cache = torch.full((4, KV_HEADS, PAGE, 2 * DIM), torch.nan).bfloat16()
        if self.impl.kv_cache_dtype == "fp8":
            self.cache = self.cache.to(E4M3).view(torch.uint8)
        self.slots = torch.tensor([*range(2 * PAGE, 2 * PAGE + TOKENS), *[-1] * (ROWS - TOKENS)])
        tensors = ([0, TOKENS, TOKENS], [TOKENS, 0], [[2, 1], [3, 3]])
        self.step = Step(*(torch.tensor(it, dtype=torch.int32) for it in tensors), causal=True)
        self.out = torch.full((ROWS, HEADS, DIM), torch.nan).bfloat16()

    def run(self, **keywords):
        inputs = self.q, self.k, self.v, self.cache, self.step
        with override_forward_context(SimpleNamespace(slot_mapping={"layer": self.slots})):
            return self.impl.forward(self, *inputs, output=self.out, **keywords)

    def assert_is_sdpa(self, tolerance=0.02, **mask):
        q, k, v = (it[:TOKENS].transpose(0, 1).float() for it in (self.q, self.k, self.v))
        sdpa = torch.nn.functional.scaled_dot_product_attention
        exact = sdpa(q, k, v, scale=0.3, enable_gqa=True, **mask or {"is_causal": True})
        assert (self.out[:TOKENS] - exact.transpose(0, 1)).abs().max() < tolerance


@pytest.fixture(autouse=True)
def references(monkeypatch):
    References().install(monkeypatch)


@pytest.mark.parametrize("slots", [ROWS, TOKENS], ids=["padded slots", "fewer slots than rows"])
def test_padding_reaches_neither_the_cache_nor_the_result(slots):
    layer = Layer()
    layer.slots = layer.slots[:slots]
    layer.run()
    layer.assert_is_sdpa()
    assert layer.cache.isfinite().sum() == TOKENS * KV_HEADS * 2 * DIM


def test_a_layer_that_shares_a_cache_leaves_it_as_it_is():
    owner, sharer = Layer(), Layer(kv_sharing_target_layer_name="owner")
    owner.run()
    sharer.cache, sharer.k, sharer.v = owner.cache, -owner.k, -owner.v
    assert torch.equal(sharer.run()[:TOKENS], owner.out[:TOKENS])


@pytest.mark.parametrize("window", [None, 3])
def test_a_step_that_is_not_causal_looks_both_ways(window):
    layer = Layer(sliding_window=window)
    layer.step.causal = False
    layer.run()
    distances = torch.arange(TOKENS) - torch.arange(TOKENS)[:, None]
    layer.assert_is_sdpa(attn_mask=distances.abs() < (window or TOKENS))


def test_an_fp8_cache_with_scales_for_each_head():
    layer = Layer(kv_cache_dtype="fp8")
    layer._k_scale, layer._v_scale = torch.tensor([[0.25, 2.0], [0.125, 0.5]])
    for x, scale in ((layer.k, layer._k_scale), (layer.v, layer._v_scale)):
        x.copy_((x / scale[:, None]).to(E4M3).float() * scale[:, None])  # so storing loses nothing
    layer.run()
    layer.assert_is_sdpa()


def test_sinks_follow_a_reload_of_the_weights():
    sinks = torch.nn.Parameter(torch.full([HEADS], -100.0).bfloat16(), requires_grad=False)
    layer = Layer(sinks=sinks)
    layer.run()
    layer.assert_is_sdpa()
    sinks.data.copy_(-sinks.bfloat16())
    assert layer.run()[:TOKENS].abs().max() < 1e-6


def test_a_pass_with_no_step_gives_zeros_and_writes_no_cache():
    layer = Layer()
    layer.step = None
    assert not layer.run().any() and layer.cache.isnan().all()


def test_a_call_makes_no_tensor_operation(monkeypatch):
    class Forbidding(TorchDispatchMode):
        def __torch_dispatch__(self, operation, *_, **__):
            pytest.fail(f"the layer called {operation}")

    layer, calls = Layer(sliding_window=4, logits_soft_cap=5.0), []
    for name in ("append_kv", "paged_attention"):
        target = f"jitcache.integrations.vllm.layer.{name}"
        monkeypatch.setattr(target, lambda *_, name=name, **__: calls.append(name))
    with Forbidding():
        layer.run()
    assert calls == ["append_kv", "paged_attention"]


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"attn_type": "encoder_decoder"}, "attention of the type encoder_decoder"),
        ({"dual_chunk_attention_config": {}}, "a layer with dual_chunk_attention_config"),
        ({"sinks": torch.zeros(HEADS).half()}, "sinks that are not a parameter"),
    ],
)
def test_layers_that_are_refused(keywords, reason):
    with pytest.raises(UsageError, match=reason):
        Layer(**keywords)


def test_calls_that_are_refused():
    with pytest.raises(UsageError, match="a quantised output"):
        Layer().run(output_scale=torch.ones(1))

    layer = Layer(alibi_slopes=[0.5] * HEADS)
    layer.step.causal = False
    with pytest.raises(UsageError, match="ALiBi without the causal rule"):
        layer.run()

    layer = Layer(kv_cache_dtype="fp8")
    layer.q, layer._k_scale, layer._v_scale = layer.q.to(E4M3), 1.0, 1.0
    with pytest.raises(UsageError, match="quantises its own queries"):
        layer.run()

"""Models with `experts_implementation="jitcache"`, beside transformers' own modules.

With no GPU the real operator checks each call, and the reference then answers it.
"""

import copy

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

from jitcache import UsageError, ops
from jitcache.integrations.experts import report_fallback
from jitcache.ops.moe.checkpoints.config import read_experts
from support import moe_on_cpu
from support.decode_reference import assert_accurate

SIZES = {"vocab_size": 97, "hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 3}
DEEPSEEK = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
DEEPSEEK |= {"q_lora_rank": 32, "kv_lora_rank": 32, "moe_intermediate_size": 128}
FAMILIES = {
    "qwen3_moe": {"num_experts": 16, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 8},
    "deepseek_v3": DEEPSEEK,
    "gpt_oss": {"num_local_experts": 8},
    "nemotron_h": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 72,
        "layers_block_type": ["moe"],
    },
}
FP8_ROW_ERROR = 0.08  # the tokens and the inner activations are each rounded to 3 bits


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    report_fallback.cache_clear()
    if request.param == "cpu":
        moe_on_cpu.install(monkeypatch)
    return request.param


def make_model(family, device, dtype=torch.bfloat16, **changes):
    """The up projections are large enough for gpt-oss's clamps to matter."""
    ops.register_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation="jitcache", attn_implementation="eager", dtype=dtype
    )
    for name, weight in model.named_parameters():
        if "experts" in name or "gate" in name or "router" in name:
            weight.data.normal_(0, 1 if "bias" in name else 0.25 if "up_proj" in name else 0.05)
    return model.to(device).eval()


def experts_of(model):
    return next(it for name, it in model.named_modules() if name.endswith(".experts"))


def eager(experts, dtype):
    experts = copy.deepcopy(experts).to(dtype)
    experts.config._experts_implementation = "eager"
    return experts


@torch.no_grad()
def seen_by_the_experts(model, tokens=37):
    """Run the model, and return the arguments and the result of its experts."""
    calls = []
    hook = experts_of(model).register_forward_hook(lambda _, *call: calls.append(call))
    model(torch.randint(97, (2, tokens), device=model.device), use_cache=False)
    hook.remove()
    return calls[0]


@torch.no_grad()
def assert_matches(experts, arguments, out):
    x, chosen, weights = arguments
    exact = eager(experts, torch.float64)(x.double(), chosen, weights.double())
    assert out.dtype == x.dtype
    assert_accurate(out, exact, eager(experts, x.dtype)(*arguments))


@pytest.mark.parametrize(
    ("family", "changes", "activation"),
    [
        ("qwen3_moe", {}, "silu"),
        ("mixtral", {"dtype": torch.half}, "silu"),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, "gelu_tanh"),
        ("deepseek_v3", {}, "silu"),
        ("gpt_oss", {}, "gpt_oss"),
        ("nemotron_h", {}, "relu2"),
    ],
)
def test_layers_match(family, changes, activation, device, caplog, tmp_path):
    model = make_model(family, device, **changes)
    original = copy.deepcopy(experts_of(model))
    for tokens in (37, 1):
        assert_matches(original, *seen_by_the_experts(model, tokens))
    assert "jitcache leaves" not in caplog.text
    assert all(map(torch.equal, original.parameters(), experts_of(model).parameters()))
    (prebuilt,) = read_experts(model.config.to_dict(), tmp_path, "transformers")
    assert prebuilt.activation == activation == experts_of(model)._jitcache.activation["activation"]


@pytest.mark.parametrize("block", [(128, 128), None], ids=["blocks", "tensors"])
def test_an_fp8_checkpoint(block, device, caplog):
    model = make_model("qwen3_moe", device)
    plain, (arguments, _) = eager(experts_of(model), torch.float64), seen_by_the_experts(model)
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    experts = experts_of(replace_with_fp8_linear(model, [], config, True)).to_empty(device=device)
    for name, real in plain.named_parameters():
        values, scales = getattr(experts, name).data, getattr(experts, f"{name}_scale_inv").data
        values.copy_(real * 40), scales.uniform_(0.01, 0.03)
        blocks = real.data.view(
            len(real), scales.shape[1], -1, scales.shape[2], real.shape[2] // scales.shape[2]
        )
        real.data = (values.double().view_as(blocks) * scales[:, :, None, :, None]).view_as(real)
    x, chosen, weights = arguments
    with torch.no_grad():
        out, exact = experts(*arguments), plain(x.double(), chosen, weights.double())
    assert ((out - exact).norm(dim=1) < FP8_ROW_ERROR * exact.norm(dim=1)).all()
    assert "jitcache leaves" not in caplog.text


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("mixtral", {"hidden_act": "gelu"}, "the activation of MixtralExperts"),
        ("gpt_oss", {"swiglu_limit": 8.0}, "the activation of GptOssExperts"),
        ("mixtral", {"dtype": torch.float32}, "float32"),
    ],
)
def test_what_is_not_served_is_left_to_transformers(family, changes, reason, device, caplog):
    model = make_model(family, device, num_hidden_layers=2, **changes)
    if "swiglu_limit" in changes:  # transformers 5.17 does not read it
        for layer in model.model.layers:
            layer.mlp.experts.limit = changes["swiglu_limit"]
    for _ in range(2):
        assert_matches(experts_of(model), *seen_by_the_experts(model))
    (line,) = (it for it in caplog.messages if "jitcache leaves" in it)
    assert reason in line


def test_a_model_that_is_cast_is_looked_at_again(device, caplog):
    model = make_model("gpt_oss", device, torch.float32)
    seen_by_the_experts(model)
    with torch.inference_mode():
        experts_of(model.half())(
            *(it.half() if it.is_floating_point() else it for it in routed(device))
        )
    assert experts_of(model)._jitcache.activation
    assert_matches(experts_of(model), *seen_by_the_experts(model))


def routed(device, tokens=5):
    weights, chosen = torch.rand(tokens, 8, device=device).topk(3)
    return torch.randn(tokens, 256, device=device).bfloat16(), chosen, weights


@torch.no_grad()
def test_another_ranks_experts_add_nothing(device):
    """Under expert parallelism transformers numbers them one past its own."""
    experts, (x, chosen, weights) = experts_of(make_model("mixtral", device)), routed(device)
    out = experts(x, chosen.where(chosen < 4, 8), weights)
    assert_matches(experts, (x, chosen, weights * (chosen < 4)), out)


def test_training_is_refused(device):
    out = experts_of(make_model("mixtral", device))(*routed(device))
    with pytest.raises(UsageError, match="no backward pass"):
        out.sum().backward()


@torch.no_grad()
def test_layers_that_share_compiled_code_keep_their_own_activations(request):
    torch.overrides.get_overridable_functions()  # which a faked `is_cuda` would break for Dynamo
    fake_gpu = request.getfixturevalue("fake_gpu")
    model = make_model("gpt_oss", "cpu", num_hidden_layers=2)
    first, second = (it.mlp.experts for it in model.model.layers)
    second.limit = 8.0
    # A layer's first call is not traced, and breaks the graph.
    for experts, whole in ((first, False), (second, False), (first, True), (second, False)):
        if whole:
            torch.compiler.reset()
        arguments = routed("cpu")
        out = torch.compile(experts, fullgraph=whole, backend="eager")(*arguments)
        assert bool(fake_gpu.take_launches()) == (experts is first)
        if experts is second:
            assert_matches(second, arguments, out)


@pytest.mark.gpu
@torch.no_grad()
def test_a_compiled_layer_in_a_cuda_graph():
    experts = experts_of(make_model("gpt_oss", "cuda"))
    experts(*routed("cuda"))
    compiled = torch.compile(experts, fullgraph=True, backend="cudagraphs")
    for _ in range(4):
        arguments = routed("cuda")
        assert_matches(experts, arguments, compiled(*arguments).clone())

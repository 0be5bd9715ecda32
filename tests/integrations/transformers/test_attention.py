"""Models with `attn_implementation="jitcache"`, beside the eager implementation."""

import copy

import pytest
import torch
import transformers
from transformers import masking_utils

from jitcache import UsageError
from jitcache.ops import register_transformers
from support import EXAMPLES

SIZES = {"vocab_size": 97, "hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08}
FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "gemma2": {"head_dim": 128, "sliding_window": 24, "attn_logit_softcapping": 2.0},
}
PROMPT, NEW = 150, 4
PADDING = {
    "none": [],
    "left": [(1, slice(37)), (2, slice(PROMPT - 1))],
    "between": [(1, slice(140, 147)), (2, slice(9))],
}


def make_model(family, device="cuda", **more):
    register_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family], **more)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="jitcache", dtype=torch.bfloat16
    )
    return model.to(device).eval()


def eager(model, dtype):
    model = copy.deepcopy(model).to(dtype)
    model.set_attn_implementation("eager")
    return model


def make_batch(padding, device="cuda"):
    tokens = torch.randint(97, (3, PROMPT + NEW), device=device)
    mask = torch.ones_like(tokens)
    for part in PADDING[padding]:
        mask[part] = 0
    return tokens, mask


@torch.no_grad()
def logits_of(model, tokens, mask, cache_type):
    """Two chunks of the prompt, and then one token at a time."""
    cache = cache_type(config=model.config)
    positions, parts = (mask.cumsum(1) - 1).clamp(min=0), []
    stops = [100, *range(PROMPT, PROMPT + NEW + 1)]
    for start, stop in zip([0, *stops], stops, strict=False):
        new = slice(start, stop)
        parts.append(model(tokens[:, new], mask[:, :stop], positions[:, new], cache).logits)
    return torch.cat(parts, dim=1).double() * mask[..., None]


def static_cache(config):
    return transformers.StaticCache(config=config, max_cache_len=200)


def assert_within_16_bit_error(ours, plain, exact):
    assert (ours - exact).abs().max() <= 2 * (plain - exact).abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [transformers.DynamicCache, static_cache])
@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_decode_logits(family, padding, cache):
    model = make_model(family)
    batch, models = (
        make_batch(padding),
        (model, eager(model, model.dtype), eager(model, torch.float)),
    )
    ours, plain, exact = (logits_of(it, *batch, cache) for it in models)
    for part in (slice(PROMPT), slice(PROMPT, None)):
        assert_within_16_bit_error(ours[:, part], plain[:, part], exact[:, part])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_packed_sequences_do_not_see_each_other(family):
    model, tokens = make_model(family), make_batch("none")[0]
    positions = torch.arange(PROMPT + NEW, device="cuda")[None] % 60
    models = (model, eager(model, model.dtype), eager(model, torch.float))
    assert_within_16_bit_error(
        *(it(tokens, position_ids=positions, use_cache=False).logits for it in models)
    )


@pytest.mark.gpu
def test_generate_compiles_into_one_cuda_graph():
    model, (tokens, mask) = make_model("gemma2"), make_batch("left")
    torch._dynamo.utils.counters.clear()
    result = model.generate(
        tokens[:, :PROMPT], attention_mask=mask[:, :PROMPT], do_sample=False,
        max_new_tokens=NEW + 1, eos_token_id=None, cache_implementation="static",
        compile_config=transformers.CompileConfig(fullgraph=True),
        return_dict_in_generate=True, output_logits=True,
    )  # fmt: skip
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] and not counters["inductor"]["cudagraph_skips"]
    plain, exact = (
        logits_of(eager(model, dtype), result.sequences, mask, transformers.DynamicCache)
        for dtype in (model.dtype, torch.float)
    )
    last = slice(PROMPT - 1, None)
    assert_within_16_bit_error(torch.stack(result.logits, 1), plain[:, last], exact[:, last])


@pytest.mark.gpu
def test_training_fails_aloud():
    logits = make_model("llama")(make_batch("none")[0]).logits
    with pytest.raises(UsageError, match="no backward pass"):
        logits.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_example_generates_from_the_models_bundle(family, cli, python, tmp_path):
    make_model(family, "cpu").config.to_json_file(tmp_path / "model.json")
    cli("prebuild", "--model", "model.json", "--bundle", "model.bundle")
    frozen = {"JITCACHE_BUNDLE": "model.bundle", "JITCACHE_FROZEN": 1, "JITCACHE_DIR": "empty"}
    assert "0 compiled" in python(EXAMPLES / "generate.py", "model.json", **frozen).stdout


@pytest.mark.parametrize(
    ("make_mask", "padding", "runs"),
    [
        (masking_utils.create_causal_mask, "left", [[0, 37, 149], [154, 117, 5]]),
        (masking_utils.create_sliding_window_causal_mask, "none", [[0, 0, 0], [154, 154, 154]]),
        (masking_utils.create_causal_mask, "between", None),
    ],
)
def test_a_mask_is_two_numbers_for_each_request_where_it_can_be(make_mask, padding, runs):
    config, (tokens, real) = make_model("gemma2", "cpu").config, make_batch(padding, "cpu")
    mask = make_mask(config, tokens[..., None], real, None)
    if runs:
        assert mask[..., 0, 0].tolist() == runs
    else:
        assert torch.equal(mask[:, 0], real[:, None].expand(-1, 154, -1).tril().bool())


def test_chunks_of_the_windows_size_are_no_window():
    config, tokens = make_model("gemma2", "cpu").config, torch.zeros(1, 30, 1)
    config.attention_chunk_size = config.sliding_window
    mask = masking_utils.create_chunked_causal_mask(config, tokens, None, None)
    assert mask[0, 0, 25].nonzero().flatten().tolist() == [24, 25]


@pytest.mark.parametrize("family", ["bloom", "gpt_neox_japanese", "mpnet"])
def test_a_model_with_its_own_attention_is_refused(family):
    register_transformers()
    config = transformers.AutoConfig.for_model(family, **SIZES)
    model = transformers.AutoModel.from_config(config, attn_implementation="jitcache").eval()
    tokens, mask = make_batch("left", "cpu")
    with pytest.raises(UsageError, match=f"{family} has its own attention code"):
        model(tokens, attention_mask=mask)


@pytest.mark.skipif(
    torch.__version__ < "2.8", reason="its Dynamo cannot trace transformers' configs"
)
@torch.no_grad()
def test_a_pass_is_one_graph_that_reaches_the_operator():
    model = torch.compile(make_model("qwen2", "cpu"), backend="eager", fullgraph=True)
    with pytest.raises(UsageError, match="must be on a GPU"):
        model(*make_batch("left", "cpu"))


def test_what_it_cannot_do_is_refused():
    model, (tokens, _) = (
        make_model("llama", "cpu", attention_dropout=0.1),
        make_batch("none", "cpu"),
    )
    with pytest.raises(UsageError, match="must be on a GPU"):
        model(tokens)
    for dtype in (torch.float32, torch.int32):
        with pytest.raises(UsageError, match=rf"\[requests, 1, queries, keys\]; it is {dtype}"):
            model(tokens, torch.zeros(3, 1, 154, 154, dtype=dtype))
    for name in ("indices", "block_indices", "sinks"):
        with pytest.raises(UsageError, match=f"does not take transformers' {name}"):
            model(tokens, **{name: tokens})
    with pytest.raises(UsageError, match="no dropout"):
        model.train()(tokens)
    with pytest.raises(UsageError, match="q's dtype must be float16"):
        model.eval().float()(tokens)

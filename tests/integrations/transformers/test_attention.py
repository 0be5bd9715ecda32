"""Models with `attn_implementation="jitcache"`, beside the eager implementation."""

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from jitcache import UsageError
from jitcache.integrations.transformers import refusals
from jitcache.ops import register_transformers
from support import EXAMPLES
from support.transformers.models import FAMILIES, SIZES, assert_within_16_bit_error, eager, make_model

PROMPT, NEW = 150, 4
PADDING = {
    "none": [],
    "left": [(1, slice(37)), (2, slice(PROMPT - 1))],
    "between": [(1, slice(140, 147)), (2, slice(9))],
}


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


@pytest.mark.parametrize("family", ["bloom", "gpt_neox_japanese", "mpnet"])
def test_a_model_with_its_own_attention_is_refused(family):
    register_transformers()
    config = transformers.AutoConfig.for_model(family, **SIZES)
    model = transformers.AutoModel.from_config(config, attn_implementation="jitcache").eval()
    tokens, mask = make_batch("left", "cpu")
    with pytest.raises(UsageError, match=f"{family} has its own attention code"):
        model(tokens, attention_mask=mask)


@pytest.mark.parametrize("family", ["falcon", "gptj", "git"])
def test_a_model_that_looks_its_attention_up_is_refused_as_it_is_built(family):
    register_transformers()
    config = transformers.AutoConfig.for_model(family)
    with pytest.raises(UsageError, match=f"{family} has its own attention code"):
        transformers.AutoModel.from_config(config, attn_implementation="jitcache")


def test_an_argument_of_a_models_eager_attention_is_never_ignored(monkeypatch):
    def eager_attention_forward(module, query, key, value, attention_mask, twist=None, **kwargs):
        raise AssertionError

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager_attention_forward)
    monkeypatch.setattr(refusals, "_refused_keywords", {})
    with pytest.raises(UsageError, match=r"LlamaAttention .* does not take transformers' twist"):
        make_model("llama", "cpu")(make_batch("none", "cpu")[0], twist=2)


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
    for name in ("indices", "block_indices", "sinks", "cu_seq_lens_q"):
        with pytest.raises(UsageError, match=f"does not take transformers' {name}"):
            model(tokens, **{name: tokens})
    with pytest.raises(UsageError, match="no dropout"):
        model.train()(tokens)
    with pytest.raises(UsageError, match="q's dtype must be float16"):
        model.eval().float()(tokens)

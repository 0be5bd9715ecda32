"""transformers' continuous batching: `generate_batch`."""

import pytest
import torch
import transformers

from jitcache import UsageError
from jitcache.build.model import Serving, model_variants
from jitcache.ops import register_transformers
from support.transformers.models import FAMILIES, eager, make_model
from support.transformers.references import References, identity

LENGTHS, NEW = (1, 150, 33, 16, 90, 150, 7), 6

register_transformers()
IN_PLACE = "paged|jitcache" in transformers.AttentionInterface()


def generate_batch(model, page=16, **settings):
    """The steps mix decodes with chunks of prompts, and the long prompts share their pages."""
    tokens = torch.randint(97, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    settings |= {"block_size" if IN_PLACE else "page_size": page}
    results = model.generate_batch(
        [tokens[length : 2 * length] for length in LENGTHS],
        transformers.GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(
            num_blocks=128, max_batch_tokens=64, return_logprobs=True, **settings
        ),
        warmup=False,
    )
    assert [(it.error, len(it.generated_tokens)) for it in results.values()] == [(None, NEW)] * 7
    return results.values()


@torch.no_grad()
def errors_of(results, exact):
    """Of each new token's log-probability, against one pass over the same text."""
    errors = []
    for it in results:
        tokens = torch.tensor([it.prompt_ids + it.generated_tokens], device=exact.device)
        wanted = exact(tokens).logits[0, -NEW - 1 : -1].log_softmax(-1)[range(NEW), tokens[0, -NEW:]]
        errors.append(wanted.cpu() - torch.tensor(it.logprobs))
    return torch.cat(errors)


@pytest.mark.parametrize(("family", "page"), [("llama", 16), ("llama", 12), ("gemma2", 16)])
def test_on_the_references(family, page, tmp_path):
    model = make_model(family, "cpu", torch.float)
    with References().installed() as references:
        results = generate_batch(model, page)
    assert errors_of(results, eager(model, torch.float)).abs().max() < 1e-4
    assert model.config._attn_implementation == "jitcache"
    assert ("paged_attention" in dict(references.calls)) == (IN_PLACE and page == 16)
    model.config.save_pretrained(tmp_path)
    prebuilt = model_variants(tmp_path, Serving(dtypes=["bfloat16"], engines=["transformers"]))
    assert references.variants <= set(map(identity, prebuilt))


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_within_16_bit_error(family, graphs):
    """SDPA has no soft cap, so Gemma 2 is held to twice the error of one eager pass."""
    model = make_model(family)
    exact, plain = eager(model, torch.float), eager(model, model.dtype)
    results = generate_batch(model, use_cuda_graph=graphs)
    if family == "gemma2":
        allowed = errors_of(results, plain) - errors_of(results, exact)
    else:
        plain.set_attn_implementation("paged|sdpa" if IN_PLACE else "sdpa")
        settings = {} if IN_PLACE else {"auto_switch_to_flash": False}
        allowed = errors_of(generate_batch(plain, **settings), exact)
    assert errors_of(results, exact).abs().max() <= 2 * allowed.abs().max()


@pytest.mark.skipif(not IN_PLACE, reason="this release has no paged implementations")
def test_the_paged_name_refuses_a_plain_pass():
    model = make_model("llama", "cpu")
    model.set_attn_implementation("paged|jitcache")
    with pytest.raises(UsageError, match="was not given continuous batching's step"):
        model(torch.zeros(1, 5, dtype=torch.long))

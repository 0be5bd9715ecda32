"""Our latent caches are vLLM's, byte for byte."""

from importlib.util import find_spec

import pytest
import torch

from jitcache.ops import append_latent
from support.latent_cases import E4M3, SCALED, make_case, random_tokens, run

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]


@pytest.mark.parametrize(
    ("name", "kv_dtype"), [("auto", torch.bfloat16), ("fp8", E4M3), ("fp8_ds_mla", SCALED)]
)
def test_we_write_and_read_what_vllms_writer_does(name, kv_dtype):
    from vllm._custom_ops import concat_and_cache_mla

    case = make_case([700, 64, 5], heads=32, kv_dtype=kv_dtype)
    theirs = case.arguments["kv_cache"]
    ours, count = theirs.clone(), theirs.shape[0] * theirs.shape[1]
    tokens = random_tokens(count, "cuda").bfloat16()
    tokens[0] = 0
    parts, slots = tokens.split([512, 64], 1), torch.randperm(count, device="cuda")
    scale = torch.tensor([case.arguments["kv_scale"]], device="cuda")

    as_vllm_has_it = theirs if name == "auto" else theirs.view(torch.uint8)
    concat_and_cache_mla(*parts, as_vllm_has_it, slots, name, scale)
    append_latent(*parts, ours, slots, kv_scale=scale)
    run(case)
    assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))

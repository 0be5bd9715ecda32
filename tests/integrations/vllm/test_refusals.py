"""Engines that need several GPUs or a large model are refused on their configuration alone."""

from types import SimpleNamespace

import pytest

from jitcache import UsageError
from jitcache.integrations.vllm.refusals import (
    check_engine,
    check_latent_engine,
    check_latent_sizes,
)

SERVED = {"decode_context_parallel_size": 1, "rswa_window": None, "is_diffusion": False}
SERVED |= {"head_size": 192, "head_size_v": 192}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"decode_context_parallel_size": 2}, "decode context parallelism"),
        ({"is_diffusion": True}, "diffusion models"),
        ({"head_size_v": 128}, "V heads of 128 beside K heads of 192"),
    ],
)
def test_the_reason_is_named(change, reason):
    fields = SimpleNamespace(**SERVED | change)
    with pytest.raises(UsageError, match=reason):
        check_engine(SimpleNamespace(parallel_config=fields, model_config=fields), fields)


def test_lora_with_latent_attention():
    fields = SimpleNamespace(**SERVED)
    config = SimpleNamespace(parallel_config=fields, model_config=fields, lora_config=object())
    with pytest.raises(UsageError, match="LoRA with latent attention"):
        check_latent_engine(config)


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ((16, 512, 0, 256, 256), "a latent of 512 with 0 rotated channels"),
        ((16, 512, 64, 320, 128), "K heads of 320 and V heads of 128"),
        ((256, 512, 64, 192, 128), "256 latent heads"),
    ],
)
def test_latent_sizes(sizes, reason):
    with pytest.raises(UsageError, match=reason):
        check_latent_sizes(*sizes)

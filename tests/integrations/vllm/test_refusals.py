"""Engines that need several GPUs or a large model are refused on their configuration alone."""

from types import SimpleNamespace

import pytest

from jitcache import UsageError
from jitcache.integrations.vllm.refusals import check_engine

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

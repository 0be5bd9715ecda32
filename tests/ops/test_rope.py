"""Rope's frequencies against those of transformers, and its checks. Neither needs a GPU."""

import pytest
import torch

from jitcache import UsageError
from jitcache.ops import Rope
from support.decode_reference import spectrum
from support.ropes import SCALINGS


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *((name, {}) for name in SCALINGS if name != "default"),
        ("yarn", {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0}),
        ("yarn", {"mscale": 1.0, "mscale_all_dim": 0.7}),
        ("yarn", {"attention_factor": 1.5, "rope_theta": 1e6}),
        ("longrope", {"factor": 16.0}),
        ("longrope", {"attention_factor": 1.1}),
    ],
)
def test_scalings_match_transformers(name, more):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaling = {"rope_theta": 1e4, **SCALINGS[name], **more}
    config = LlamaConfig(head_dim=64, max_position_embeddings=1024, rope_parameters=dict(scaling))
    rope = Rope(64, scaling=scaling, max_positions=1024)
    for length in (1, 256, 257, 1024, 1025, 9000):
        expected, expected_magnitude = ROPE_INIT_FUNCTIONS[name](config, "cpu", seq_len=length)
        radians, magnitude = spectrum(rope, length)
        torch.testing.assert_close(radians, expected.double(), rtol=2e-6, atol=0)
        assert magnitude == pytest.approx(expected_magnitude)


def test_the_plain_frequencies_and_their_spellings():
    assert spectrum(Rope(4, 100), 1)[0].tolist() == pytest.approx([1, 0.1])
    assert Rope(64, 5e5) == Rope(64, scaling=SCALINGS["default"]) != Rope(64)
    assert Rope(64, scaling={"type": "linear", "factor": 4}) == Rope(64, scaling=SCALINGS["linear"])
    assert len({Rope(64), Rope(64, 10000), Rope(64, style="gptj")}) == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dim": 63}, "dim must be even"),
        ({"dim": 512}, "dim must be an integer from 2 to 256"),
        ({"base": -1}, "base must be a positive number"),
        ({"base": 1}, "base must be above 1"),
        ({"style": "NeoX"}, "no RoPE style NeoX; did you mean neox"),
        ({"scaling": "yarn"}, "scaling must be a dictionary"),
        ({"scaling": {"factor": 2}}, "needs a rope_type"),
        ({"scaling": {"rope_type": "mrope"}}, "no RoPE scaling mrope"),
        ({"scaling": {"rope_type": "linear"}}, "factor must be a positive number, not None"),
        ({"scaling": SCALINGS["dynamic"]}, "max_positions, which this scaling needs"),
        ({"dim": 32, "scaling": SCALINGS["longrope"], "max_positions": 999}, "must list 16"),
        ({"vision_span": 4}, r"vision_span must be \(start, length\)"),
    ],
)
def test_wrong_arguments_are_named(keywords, message):
    with pytest.raises(UsageError, match=message):
        Rope(**{"dim": 64, **keywords})

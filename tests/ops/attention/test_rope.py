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


def assert_rotates_as(rope, embedding, length):
    """`embedding` is a model's own module, whose cosines have each frequency in both halves."""
    positions = torch.arange(length)
    cos, sin = embedding(torch.zeros(1), positions[None])
    radians, magnitude = spectrum(rope, length)
    angles = (positions[:, None] * radians).repeat(1, 2)
    for theirs, ours in ((cos, angles.cos()), (sin, angles.sin())):
        torch.testing.assert_close(theirs[0].double(), magnitude * ours, rtol=0, atol=2e-4)


def test_hunyuans_alpha():
    from transformers.models.hunyuan_v1_dense import modeling_hunyuan_v1_dense as hunyuan

    unused = {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
    scaling = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 1.0, "alpha": 1000.0, **unused}
    config = hunyuan.HunYuanDenseV1Config(head_dim=64, rope_parameters=dict(scaling))
    rope = Rope(64, scaling=scaling, max_positions=config.max_position_embeddings)
    assert_rotates_as(rope, hunyuan.HunYuanDenseV1RotaryEmbedding(config), 500)


def test_phis_partial_rotary_factor():
    from transformers.models.phi import modeling_phi as phi

    config = phi.PhiConfig(hidden_size=256, num_attention_heads=4, partial_rotary_factor=0.5)
    rope = Rope(32, scaling=config.rope_parameters)
    rope.require_fit(64)
    assert_rotates_as(rope, phi.PhiRotaryEmbedding(config), 500)
    with pytest.raises(UsageError, match="its dim must be 32, not 64"):
        Rope(64, scaling=config.rope_parameters).require_fit(64)


def test_phi_moes_mscales_are_refused_with_advice_that_is_right():
    from transformers.models.phimoe import modeling_phimoe as phimoe

    longrope = {"rope_theta": 1e4, **SCALINGS["longrope"]}
    scaling = longrope | {"short_mscale": 1.24, "long_mscale": 1.24}
    with pytest.raises(UsageError, match=r"short_mscale: .* pass that as attention_factor"):
        Rope(64, scaling=scaling, max_positions=1024)
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 1024}
    config = phimoe.PhimoeConfig(**sizes, rope_parameters=scaling)
    rope = Rope(64, scaling=longrope | {"attention_factor": 1.24})
    assert_rotates_as(rope, phimoe.PhimoeRotaryEmbedding(config), 256)


def test_ministrals_scaling_of_q_is_refused_and_the_rest_is_served():
    from transformers.models.ministral3 import modeling_ministral3 as ministral

    config = ministral.Ministral3Config(head_dim=64)
    scaling = dict(config.rope_parameters)
    with pytest.raises(UsageError, match="llama_4_scaling_beta: it scales Q"):
        Rope(64, scaling=scaling)
    del scaling["llama_4_scaling_beta"]
    assert_rotates_as(Rope(64, scaling=scaling), ministral.Ministral3RotaryEmbedding(config), 500)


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
        ({"scaling": SCALINGS["linear"] | {"twist": 3.0}}, "no RoPE scaling key twist"),
        ({"scaling": SCALINGS["linear"] | {"alpha": 3.0}}, "alpha goes with the type dynamic"),
        (
            {"scaling": SCALINGS["default"] | {"mrope_section": [8] * 4}},
            "not serve .* mrope_section",
        ),
        ({"vision_span": 4}, r"vision_span must be \(start, length\)"),
    ],
)
def test_wrong_arguments_are_named(keywords, message):
    with pytest.raises(UsageError, match=message):
        Rope(**{"dim": 64, **keywords})

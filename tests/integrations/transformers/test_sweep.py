"""A sample of the sweep over all architectures, which tests/support/transformers/sweep.py runs."""

import copy
import random

import pytest
import torch

import jitcache
from jitcache import UsageError
from jitcache.build.model import Serving, plan_model
from jitcache.ops import register_transformers
from support.transformers.small import ARCHITECTURES, build, small_config
from support.transformers.sweep import FAULTS, eager_results, error_of, judge, write_config

SERVED = ["bert", "deepseek_v3", "gemma3", "gemma4_text", "gpt_oss", "llama4_text", "mimo_v2_flash"]
SERVED += ["modernbert", "qwen3_vl", "whisper"]
REFUSED = ["bigbird_pegasus", "deepseek_v4", "doge", "git", "nllb-moe", "t5gemma2"]
SAMPLE = random.Random(0).sample(sorted(ARCHITECTURES.keys() - {*SERVED, *REFUSED}), 10)


@pytest.mark.parametrize("family", [*SERVED, *REFUSED, *SAMPLE])
def test_right_or_refused_and_prebuilt(family):
    verdict = judge(family)
    if family not in SAMPLE:
        assert verdict.outcome == ("matches" if family in SERVED else "refused"), verdict
    elif verdict.outcome == "not built":
        pytest.skip(f"{family} cannot be built small: {verdict.detail}")
    assert verdict.outcome not in FAULTS, verdict


@pytest.mark.gpu
@pytest.mark.parametrize("family", [*SERVED, *SAMPLE])
@torch.no_grad()
def test_on_the_kernels_of_a_bundle(family, command, monkeypatch, tmp_path, tmp_path_factory):
    register_transformers()
    monkeypatch.setattr("jitcache.build.model.read_experts", lambda *_: [])  # they are not chosen
    try:
        config = small_config(family, all_experts=True)
        exact = build(family, config, "eager").cuda()
    except Exception as error:
        pytest.skip(f"{family} cannot be built small: {error!r}")
    path, serving = (
        write_config(config, tmp_path),
        Serving(dtypes=["float16"], engines=["transformers"]),
    )
    try:
        plan = plan_model(path, serving)
    except UsageError as error:
        pytest.skip(str(error))
    if not plan.complete:
        pytest.skip(f"not served: {plan.gaps[0]}")
    monkeypatch.setenv("JITCACHE_DIR", str(tmp_path_factory.getbasetemp().parent / "sweep"))
    command("prebuild", "--model", path, "--dtype=float16", "--engine=transformers", "--bundle=b")
    frozen = jitcache.Registry(tmp_path / "empty", bundles=[tmp_path / "b"], frozen=True)
    monkeypatch.setattr("jitcache.cache.registry._default", None)  # so that it is restored
    jitcache.set_default_registry(frozen)

    plain, ours = copy.deepcopy(exact).half(), build(family, config, "jitcache").cuda().half()
    results = eager_results(exact)
    for name, (run, wanted) in results.items():
        try:
            error = error_of(run(ours), wanted)
        except UsageError as refusal:
            assert family not in SERVED
            pytest.skip(f"{name} is refused: {refusal}")
        assert error <= 2 * error_of(run(plain), wanted), name
    assert family not in SERVED or frozen.stats().hits["bundle"]

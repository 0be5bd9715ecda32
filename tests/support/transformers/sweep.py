"""Holds architectures against their eager attention, and their variants against the prebuild.

    PYTHONPATH=tests python -m support.transformers.sweep [FAMILY ...]

prints a line for each, and then the counts and the refused families as the docs have them.
"""

import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from jitcache import UsageError
from jitcache.build.model import Serving, plan_model
from jitcache.ops import register_transformers

from .references import References, identity
from .runs import runs_of
from .small import ARCHITECTURES, build, small_config

FAULTS = ("differs", "fails", "incomplete", "refused, and the prebuild is silent")


@dataclass
class Verdict:
    outcome: str
    detail: str = ""
    runs: list[str] = field(default_factory=list)  # those that matched


def eager_results(model):
    """Return, by name, each run that the model can do, and its result."""
    results = {}
    for name, run in runs_of(model):
        try:
            torch.manual_seed(0)
            result = run(model)
        except Exception:
            continue
        if isinstance(result, torch.Tensor) and result.isfinite().all():
            results[name] = run, result
    return results


def write_config(config, folder):
    config.save_pretrained(folder)
    return Path(folder) / "config.json"


def error_of(result, exact):
    return float((result.double() - exact).norm() / exact.double().norm())


@torch.no_grad()
def judge(family):
    """In float32, on the operators' references."""
    register_transformers()
    try:
        config = small_config(family)
        results = eager_results(build(family, config, "eager"))
    except Exception as error:
        return Verdict("not built", repr(error))
    if not results:
        return Verdict("not built", "it takes none of the usual inputs")
    with References().installed() as references:
        verdict = _compare(family, config, results)
    if verdict.outcome in FAULTS:
        return verdict
    if verdict.outcome == "matches" and not references.calls:
        return Verdict("has no attention", runs=verdict.runs)

    with tempfile.TemporaryDirectory() as folder:
        serving = Serving(dtypes=["bfloat16"], engines=["transformers"])
        try:
            plan = plan_model(write_config(config, folder), serving)
        except UsageError as error:
            return verdict if verdict.outcome == "refused" else Verdict("incomplete", str(error))
    gaps = [gap for gap in plan.gaps if gap.part != "experts"]
    if verdict.outcome == "refused":
        return verdict if gaps else Verdict(FAULTS[3], verdict.detail, verdict.runs)
    if missed := references.variants - set(map(identity, plan.variants)):
        return Verdict("incomplete", str(min(missed)))
    return Verdict("matches", "; ".join(map(str, gaps)), verdict.runs)


def _compare(family, config, results):
    """A refusal of one run does not excuse a difference in another."""
    try:
        model = build(family, config, "jitcache")
    except UsageError as error:
        return Verdict("refused", str(error))
    except Exception as error:
        return Verdict("fails", repr(error))
    verdict = Verdict("matches")
    for name, (run, exact) in results.items():
        try:
            torch.manual_seed(0)
            error = error_of(run(model), exact)
        except UsageError as refusal:
            verdict.outcome, verdict.detail = "refused", verdict.detail or f"{name}: {refusal}"
        except Exception as failure:
            return Verdict("fails", f"{name}: {failure!r}")
        else:
            if not error < 1e-4:
                return Verdict("differs", f"{name}: by {error:.1e}")
            verdict.runs.append(name)
    return verdict


def main(families):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    verdicts = {}
    for family in families or sorted(ARCHITECTURES):
        it = verdicts[family] = judge(family)
        towers = sum(name.startswith("tower") for name in it.runs)
        detail = " ".join(it.detail.split())[:230]
        print(f"{family}: {it.outcome} [{len(it.runs)} runs, {towers} towers] {detail}", flush=True)
    print(transformers.__version__, dict(Counter(it.outcome for it in verdicts.values())))
    print("Refused:", ", ".join(name for name, it in verdicts.items() if it.outcome == "refused"))
    return any(it.outcome in FAULTS for it in verdicts.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Says of each variant whether it is stored and current, with no compile."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ..cache.explain import Explainer, Wanted
from ..cache.tiers import Tiers
from ..compiler.sources import Sources
from ..cubin import Cubin
from ..tuning.candidates import problem_values
from ..variant import Variant
from .snapshots import Snapshots
from .winners import Winner

Status = Literal["current", "unverified", "stale", "missing"]
"""A variant is unverified where it would be served, but its source was not at hand to compare."""


class Verdict(NamedTuple):
    wanted: Wanted
    status: Status
    cubin: Cubin | None  # the one that serves, or else the nearest
    differences: Sequence[str] = ()


def audit(variants: Sequence[Variant], tiers: Tiers, bundles_only: bool) -> Iterator[Verdict]:
    snapshots, explain = Snapshots(), tiers.explainer(with_disk=not bundles_only)
    for variant in variants:
        template, archs = variant.template, [variant.arch]
        sources = snapshots[template]
        wanted = Wanted(template.name, variant.params, archs, template, sources)
        if sources is None:
            found = tiers.by_recipe(variant, archs)
        elif bundles_only:  # by name, so that `lookup` is vouched for as well
            found = tiers.by_name(wanted)
            found = found if found and tiers.is_current(found.cubin, variant, sources) else None
        else:
            found = tiers.by_source(variant, archs, sources)
        if found:
            yield Verdict(wanted, "current" if sources else "unverified", found.cubin)
        else:
            yield _miss(wanted, explain)


def audit_winner(winner: Winner, tiers: Tiers, bundles_only: bool) -> Verdict:
    problem, template = winner.tuning["problem"], winner.template
    wanted = Wanted(template.name, problem_values(problem), [winner.arch])
    found = tiers.winner(problem, template, Sources.if_there(template))
    if found and (found.cubin.origin == "bundle" or not bundles_only):
        return Verdict(wanted, "current", found.cubin)
    if edits := winner.edits():
        return Verdict(wanted, "stale", None, [f"since it was tuned, {', and '.join(edits)}"])
    return Verdict(wanted, "missing", None, [f"no winner is stored for {problem['gpu']}"])


def audit_name(wanted: Wanted, tiers: Tiers) -> Verdict:
    """Say what `lookup` would find."""
    if found := tiers.by_name(wanted):
        return Verdict(wanted, "unverified", found.cubin)
    return _miss(wanted, tiers.explainer(with_disk=not tiers.bundles))


def _miss(wanted: Wanted, explain: Explainer) -> Verdict:
    nearest, differences = explain(wanted)
    stale = nearest and nearest.params == wanted.params and nearest.arch in wanted.archs
    return Verdict(wanted, "stale" if stale else "missing", nearest, differences)

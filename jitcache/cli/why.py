"""`jitcache why`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ..arch import parse_arch, stand_ins
from ..build.audit import Verdict, audit, audit_name, audit_winner
from ..cache.explain import Wanted
from ..cache.tiers import Tiers
from ..errors import DriverError, UsageError
from ..runtime.frameworks import current_archs
from ..tuning.candidates import problem_values
from .options import Bundles, Filter, Name, SourceRoot, open_tiers, parse_params, select
from .output import JsonFlag, print_error, print_json, say
from .verdicts import verdict_facts, verdict_text


def why(
    target: Annotated[str, typer.Argument(help="A manifest, a record, or a kernel's name.")],
    params: Annotated[list[str] | None, typer.Argument(metavar="[NAME=VALUE]...")] = None,
    name: Name = None,
    arch: Annotated[
        list[str] | None, typer.Option(help="Ask for this, not the file's or the GPU's.")
    ] = None,
    bundle: Bundles = None,
    source_root: SourceRoot = None,
    as_json: JsonFlag = False,
) -> None:
    """Explain a miss by the nearest stored variant and how it differs.

    Given a manifest or a record, it compares sources, options and the compiler too.
    """
    tiers = open_tiers(bundle)
    if os.path.isfile(target) or "/" in target or target.endswith((".toml", ".jsonl")):
        from ..build.inputs import gather  # with pydantic, which other commands do without

        inputs = gather([Path(target)], arch or (), source_root)
        only = Filter.parse(name, [], params)
        for fault in inputs.faults:
            print_error(fault)
        variants = [it for it in inputs.variants if only.has(it.template.name, it.params)]
        winners = [
            audit_winner(it, tiers, bundles_only=bool(bundle))
            for it in (*inputs.winners, *inputs.stale_winners)
        ]
        winners = [it for it in winners if only.has(it.wanted.name, it.wanted.params)]
        if not variants and not winners:
            raise UsageError(f"{target} lists no such variant")
        verdicts = [*audit(variants, tiers, bundles_only=bool(bundle)), *winners]
    else:
        verdicts = _winners(target, params, arch, bundle) or _by_name(target, params, arch, tiers)
    if as_json:
        print_json([verdict_facts(verdict) for verdict in verdicts])
    else:
        say("\n".join(map(verdict_text, verdicts)))


def _winners(
    name: str, params: list[str] | None, archs: list[str] | None, bundles: list[Path] | None
) -> list[Verdict]:
    """Return the winners of the problem with these values; nothing if they name no problem."""
    values = parse_params(params)
    stored = select(bundles, Filter.parse(name, archs, None))
    problems = [(it, it.tuning["problem"]) for it in stored if it.tuning]
    if hits := [it for it, problem in problems if problem_values(problem) == values]:
        return [Verdict(Wanted(name, values, [it.arch]), "unverified", it) for it in hits]
    for it, problem in problems:
        if problem["key"] and problem_values(problem).keys() == values.keys():
            why = "no winner is stored for these values; `jitcache ls` lists the tuned problems"
            return [Verdict(Wanted(name, values, [it.arch]), "missing", None, [why])]
    return []


def _by_name(
    name: str, params: list[str] | None, archs: list[str] | None, tiers: Tiers
) -> list[Verdict]:
    try:
        chips = [stand_ins(parse_arch(arch)) for arch in archs or ()] or [current_archs()]
    except DriverError:
        raise UsageError("there is no GPU to take the architecture from: pass --arch") from None
    return [audit_name(Wanted(name, parse_params(params), chip), tiers) for chip in chips]

"""A kernel's candidates: the variant and the launch shape that each stands for."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..compiler.keys import winner_key
from ..compiler.options import checked_option
from ..compiler.sources import Seen, Sources
from ..cubin import Cubin, Problem, Tuning
from ..errors import UsageError, did_you_mean
from ..variant import Template, Value, Variant, canonical_params, digest

Candidate = dict[str, Any]
"""Plain data, as a winner's table stores it: parameters, "options", and keywords of a launch."""

_LAUNCH_KEYWORDS = ("block", "smem", "cluster", "cooperative")
_RESERVED = ("options", *_LAUNCH_KEYWORDS)


def as_list(values: Any) -> list[Any]:
    """One value may stand for a list of one."""
    return [*values] if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def checked_candidate(given: Mapping[str, Any], template: Template) -> Candidate:
    """A name that is neither reserved nor a placeholder is left for the grid function."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise UsageError(f"a candidate is a dict, such as {{'BLOCK': 256}}, not {given!r}")
    candidate: Candidate = {}
    for name, value in sorted(given.items()):
        if name == "options":
            candidate[name] = [*map(checked_option, as_list(value))]
        elif name in _LAUNCH_KEYWORDS and isinstance(value, list | tuple):
            candidate[name] = [canonical_params({name: it})[name] for it in value]
        elif name in ("grid", "stream", "device", "pdl"):
            raise UsageError(f"a candidate cannot set {name}")
        else:
            candidate |= canonical_params({name: value})
    for name in sorted(candidate.keys() - template.parameters - {*_RESERVED}):
        may_be_misspelt = name.islower() and not name.startswith(_RESERVED)  # unlike `blocks`
        if may_be_misspelt and (hint := did_you_mean(name, _RESERVED)):
            raise UsageError(f"{template.name} has no placeholder {name}{hint}")
    return candidate


def describe_candidate(candidate: Candidate) -> str:
    def spelled(value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    return " ".join(f"{name}={spelled(value)}" for name, value in candidate.items())


def describe_problem(name: str, problem: Problem) -> str:
    return f"{name}({describe_candidate(problem_values(problem))}) on {problem['gpu']}"


def problem_values(problem: Problem) -> dict[str, Value]:
    """Return all that `specialize` was given."""
    return problem["params"] | problem["key"]


def launch_keywords(candidate: Candidate) -> dict[str, Any]:
    given = {name: candidate[name] for name in _LAUNCH_KEYWORDS if name in candidate}
    return {name: tuple(it) if isinstance(it, list) else it for name, it in given.items()}


def variant_of(
    candidate: Candidate, template: Template, params: Mapping[str, Value], arch: str
) -> Variant:
    tuned = {name: candidate[name] for name in candidate.keys() & template.parameters}
    if options := candidate.get("options"):
        template = replace(template, options=(*template.options, *options))
    return template.variant(arch, {**params, **tuned})


def space_digest(template: Template, candidates: Iterable[Candidate], *settings: object) -> str:
    """Cover all that bears on the choice, apart from the files, the problem and the GPU."""
    tables = (sorted(it.items()) for it in (template.defines, template.constants, *candidates))
    return digest(template.entry, template.options, template.additions, *tables, settings)


def as_winner(cubin: Cubin, tuning: Tuning, sources: Sources, others: Iterable[Seen]) -> Cubin:
    """Return a winner's entry. What the other candidates read can make it stale too."""
    files, search = {**cubin.files}, {**(cubin.search or {})}
    for other in others:
        files |= other.files
        search |= other.search or {}
    if sources.match(Seen(files, search)):  # or they reached one file by different names
        cubin = cubin._replace(files=files, search=search)
    return cubin._replace(request=winner_key(tuning["problem"], sources), tuning=tuning)

"""Builds the winners that a record lists, with no GPU."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..cache.explain import file_changes
from ..cache.registry import Registry
from ..compiler.keys import winner_key
from ..compiler.parallel import map_side_by_side
from ..compiler.sources import Seen, Sources
from ..cubin import Cubin, Tuning, problem_key
from ..errors import Error
from ..store import Found
from ..tuning.candidates import as_winner, describe_problem, variant_of
from ..variant import Template, Variant


class Winner(NamedTuple):
    """A record's word on one problem."""

    template: Template
    arch: str
    tuning: Tuning
    request: str
    seen: Seen  # the files that it was tuned on

    def __str__(self) -> str:
        return f"the winner of {describe_problem(self.template.name, self.tuning['problem'])}"

    @property
    def name_key(self) -> str:
        """That of its entry in a bundle."""
        return problem_key(self.tuning["problem"], self.template.name)

    @property
    def chosen(self) -> Variant:
        return self.variant(self.tuning["winner"])

    def variant(self, number: int) -> Variant:
        candidate = self.tuning["trials"][number]["candidate"]
        return variant_of(candidate, self.template, self.tuning["problem"]["params"], self.arch)

    def edits(self) -> list[str]:
        """Say how the files differ from those that it was tuned on."""
        if not (sources := Sources.if_there(self.template)):
            return ["its source is not there"]
        edits = [*file_changes(sources, self.seen)]
        if not edits and self.request != winner_key(self.tuning["problem"], sources):
            return ["the search path differs"]
        return edits


def latest(winners: Iterable[Winner]) -> list[Winner]:
    """A record keeps growing. For each problem take its last line that is not stale, if any."""
    ordered = sorted(winners, key=lambda winner: not winner.edits())
    return [*{it.name_key: it for it in ordered}.values()]


def build_winners(
    winners: Sequence[Winner], registry: Registry, threads: int | None
) -> list[Cubin | Error]:
    """Return each one's entry, which the caches get too unless they have a winner of their own."""

    def build(winner: Winner) -> Cubin:
        variant, tiers = winner.chosen, registry._tiers
        cubin = registry._get(variant.template, variant.params, [variant.arch])
        sources = Sources(winner.template)
        if winner.edits() or not sources.match(cubin):
            raise Error(f"{winner} is stale: its files were edited during the build")
        entry = as_winner(cubin, winner.tuning, sources, [winner.seen])
        if not tiers.winner(winner.tuning["problem"], winner.template, sources):
            tiers.keep_winner(Found(entry), sources)
        return entry

    return map_side_by_side(build, winners, threads)

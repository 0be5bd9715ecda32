"""Gathers the variants that manifests, records and model configs ask for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..arch import parse_arch
from ..cache.explain import Wanted
from ..errors import Error, UsageError
from ..ops.catalog import DEFAULT_ARCH, lacks_target
from ..variant import Variant
from .manifest import load_variants
from .model import Gap, Serving, plan_model
from .reading import read_text
from .replay import is_record, replay
from .winners import Winner, latest


@dataclass
class Inputs:
    variants: list[Variant] = field(default_factory=list)
    skipped: list[Variant] = field(default_factory=list)  # operators, on targets they do not have
    faults: list[Error] = field(default_factory=list)  # lines of records that cannot be built
    gaps: list[Gap] = field(default_factory=list)  # what is not served of the models
    complete: bool = True  # false if, for its gaps, a model does not count as served
    winners: list[Winner] = field(default_factory=list)
    stale_winners: list[Winner] = field(default_factory=list)  # whose files were edited since
    notes: list[str] = field(default_factory=list)  # one for each winner that is left out


def gather(
    files: Sequence[Path],
    archs: Sequence[str] = (),
    source_root: Path | None = None,
    models: Sequence[Path] = (),
    serving: Serving = Serving(),  # noqa: B008
) -> Inputs:
    """Return the distinct variants of all inputs. `archs`, if given, replace their own."""
    archs = [parse_arch(arch) for text in archs for arch in text.replace(";", ",").split(",")]
    plans = [plan_model(model, serving, archs) for model in models]
    inputs = Inputs(
        gaps=[gap for plan in plans for gap in plan.gaps], complete=all(it.complete for it in plans)
    )
    variants = [variant for plan in plans for variant in plan.variants]
    lookups, winners = [], []
    for path in files:
        text = read_text(path, "manifest")
        if not text.strip():
            raise UsageError(f"{path} is empty")
        if is_record(text):
            record = replay(path, text, archs, source_root)
            variants += record.variants
            lookups += record.lookups
            winners += record.winners
            inputs.faults += record.faults
        elif text.lstrip().startswith("{"):
            raise UsageError(f"{path} is no manifest and no record; for a model, pass --model")
        else:
            variants += load_variants(path, text, archs)
    variants += _resolve(lookups, variants, inputs.faults)
    _sort_winners(latest(winners), archs, inputs)

    for variant in _distinct(variants):
        lacking = lacks_target(variant.template, variant.arch)
        (inputs.skipped if lacking else inputs.variants).append(variant)
    if not inputs.variants and not inputs.faults and (inputs.skipped or not inputs.gaps):
        no_target = f"these operators have no kernel for that target; try {DEFAULT_ARCH}"
        no_variant = "all is excluded" if files else "no layer of the model calls an operator"
        why = no_target if inputs.skipped else no_variant
        raise UsageError(f"there is nothing to build: {why}")
    return inputs


def _sort_winners(winners: Iterable[Winner], archs: Sequence[str], inputs: Inputs) -> None:
    for winner in winners:
        if archs and winner.arch not in archs:
            inputs.notes.append(f"{winner} is left out, since it was tuned for {winner.arch}")
        elif edits := winner.edits():
            inputs.stale_winners.append(winner)
            outlook = "the default serves until it is tuned again"
            inputs.notes.append(f"{winner} is left out, since {edits[0]}; {outlook}")
        else:
            inputs.winners.append(winner)


def _resolve(lookups: list[Wanted], known: list[Variant], faults: list[Error]) -> list[Variant]:
    """A lookup was recorded by name alone, so another input must say what that name stands for."""
    templates = {(it.template.name, *it.params): it.template for it in known}
    variants = []
    for wanted in {str(wanted): wanted for wanted in lookups}.values():
        if template := templates.get((wanted.name, *wanted.params)):
            variants += [template.variant(arch, wanted.params) for arch in wanted.archs]
        else:
            message = f"{wanted} was looked up by name: pass the manifest that defines it as well"
            faults.append(UsageError(message))
    return variants


def _distinct(variants: Iterable[Variant]) -> list[Variant]:
    def identity(variant: Variant) -> object:
        template = variant.template
        files = template.include_dirs, template.include_packages, template.link
        return template.name, template.path, template.text, files, variant.recipe

    return list({identity(variant): variant for variant in variants}.values())

"""`jitcache prebuild` and `jitcache merge`."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..build.audit import audit, audit_winner
from ..build.batch import build_all
from ..build.bundling import bundle_outcome
from ..build.cluster import dask_executor
from ..cache.registry import Registry
from ..errors import UsageError
from ..settings import bundle_paths
from ..store.bundle import Bundle, check_target, write_bundle
from .options import SourceRoot, open_tiers
from .output import JsonFlag, finish, print_error, say
from .verdicts import verdict_facts, verdict_text

if TYPE_CHECKING:
    from ..build.inputs import Inputs


def _for_model(text: str, **limits: Any) -> Any:
    return typer.Option(help=f"{text}; may be repeated.", rich_help_panel="Models", **limits)


def prebuild(
    files: Annotated[list[Path] | None, typer.Argument(help="Manifests and records.")] = None,
    arch: Annotated[
        list[str] | None, typer.Option(help="Build for this, not the files' own; may be repeated.")
    ] = None,
    bundle: Annotated[Path | None, typer.Option(help="Write the cubins to this file.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Build nothing; fail unless all is there and current.")
    ] = False,
    jobs: Annotated[
        int | None, typer.Option("-j", "--jobs", min=1, help="Compiles at once; one per core.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Compile on this Dask cluster.")
    ] = None,
    source_root: SourceRoot = None,
    model: Annotated[
        list[Path] | None, _for_model("A config.json, its folder or its hub name")
    ] = None,
    engine: Annotated[list[str] | None, _for_model("transformers, vllm or direct")] = None,
    tp: Annotated[list[int] | None, _for_model("GPUs that the heads are split over", min=1)] = None,
    dtype: Annotated[list[str] | None, _for_model("Activations, if not the config's")] = None,
    kv_dtype: Annotated[list[str] | None, _for_model("auto, fp8, int8 or fp8_ds_mla")] = None,
    page_size: Annotated[list[int] | None, _for_model("Tokens in a page")] = None,
    max_q: Annotated[
        int | None,
        typer.Option(help="The most drafts for a request.", rich_help_panel="Models", min=1),
    ] = None,
    context_parallel: Annotated[
        bool,
        typer.Option(
            "--context-parallel", help="GPUs share each history.", rich_help_panel="Models"
        ),
    ] = False,
    allow_missing: Annotated[
        bool,
        typer.Option(
            "--allow-missing", help="Succeed though a part is not served.", rich_help_panel="Models"
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Compile the variants of manifests, records and models, and bundle them. Needs no GPU."""
    from ..build.inputs import gather  # with pydantic, which other commands do without
    from ..build.model import Serving

    serving = Serving(
        tp=tp or (),
        dtypes=dtype or (),
        kv_dtypes=kv_dtype or (),
        page_sizes=page_size or (),
        max_q=max_q,
        context_parallel=context_parallel,
        engines=engine or (),
    )
    if not files and not model:
        raise UsageError("name a manifest or a record, or pass --model")
    if (any(serving) or allow_missing) and not model:
        raise UsageError(
            "--engine, --tp, --dtype, --kv-dtype, --page-size, --max-q, --context-parallel and "
            "--allow-missing go with --model"
        )
    if check and scheduler is not None:
        raise UsageError("--check builds nothing, so it takes no --scheduler")
    if bundle and not check:
        bundle = check_target(bundle, [*(files or ()), *(model or ())])
    inputs = gather(files or (), arch or (), source_root, model or (), serving)
    for name, target in sorted({(it.template.name, it.arch) for it in inputs.skipped}):
        say(f"note: {name} has no kernel for {target}, and is left out there", stderr=True)
    for note in () if check else inputs.notes:
        say(f"note: {note}", stderr=True)
    for fault in inputs.faults:
        print_error(fault)
    inputs.complete |= allow_missing
    for gap in inputs.gaps:
        say(f"{'note' if inputs.complete else 'error'}: not served: {gap}", stderr=True)
    if check:
        _check(inputs, bundle, as_json)
    else:
        _build(inputs, bundle, jobs, scheduler, as_json)


def merge(
    bundles: Annotated[list[Path], typer.Argument(help="The bundles to join.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="Write them to this file.")],
    as_json: JsonFlag = False,
) -> None:
    """Join bundles, of other kernels or other architectures, into one."""
    output = check_target(output)
    entries = write_bundle(output, [it for path in bundle_paths(bundles) for it in Bundle(path)])
    finish({"bundle": str(output), "entries": entries}, f"{entries} in {output}", as_json)


def _build(
    inputs: "Inputs", bundle: Path | None, jobs: int | None, scheduler: str | None, as_json: bool
) -> None:
    registry = Registry(bundles=(), frozen=False, record="")
    stderr = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        nullcontext() if scheduler is None else dask_executor(scheduler) as executor,
        Progress(*columns, console=stderr, disable=not stderr.is_terminal) as progress,
    ):
        task = progress.add_task("Building", total=len(inputs.variants))
        outcome = build_all(
            inputs.variants,
            registry,
            jobs,
            lambda: progress.advance(task),
            executor,
            inputs.winners,
        )

    failures: list[dict[str, Any]] = [{"error": str(fault)} for fault in inputs.faults]
    for it, error in outcome.failures:
        print_error(error)
        named = {"name": it.template.name, "params": it.params, "arch": it.arch}
        failures.append(named | {"error": str(error)})
    cached = len(outcome.cubins) - outcome.compiled
    counts = {"compiled": outcome.compiled, "cached": cached, "failed": len(failures)}
    summary = ", ".join(f"{count} {what}" for what, count in counts.items())
    summary += "" if scheduler is None else f"; {outcome.by_workers} by the cluster"
    written = str(bundle) if bundle and outcome.cubins else None
    facts = {**counts, "skipped": len(inputs.skipped), "bundle": written, "failures": failures}
    if written:
        bundled = bundle_outcome(Path(written), outcome, unknown_failures=bool(inputs.faults))
        summary += f"; {bundled.entries} in {written}"
        if bundled.kept:
            say(f"note: {bundled.warning}", stderr=True)
            facts["kept"] = len(bundled.kept)
    facts |= {} if scheduler is None else {"by_cluster": outcome.by_workers}
    _finish(inputs, facts, summary, as_json)


def _check(inputs: "Inputs", bundle: Path | None, as_json: bool) -> None:
    tiers = open_tiers([bundle] if bundle else None)
    entries = sum(1 for each in tiers.bundles for _ in each)  # and so checks every byte
    verdicts = list(audit(inputs.variants, tiers, bundles_only=bool(tiers.bundles)))
    for winner in (*inputs.winners, *inputs.stale_winners):
        verdicts.append(audit_winner(winner, tiers, bundles_only=bool(tiers.bundles)))
    wrong = [verdict for verdict in verdicts if verdict.status != "current"]
    failures = [*({"error": str(fault)} for fault in inputs.faults), *map(verdict_facts, wrong)]
    current = len(verdicts) - len(wrong)
    unlisted = max(0, entries - sum(verdict.status != "missing" for verdict in verdicts))
    counts = {"compiled": 0, "cached": current, "failed": len(failures), "unlisted": unlisted}
    summary = f"{current} current, {len(failures)} not, in {tiers}"
    summary += f", which holds {unlisted} more" if unlisted else ""
    text = "\n".join([*map(verdict_text, wrong), summary])
    _finish(inputs, {**counts, "failures": failures}, text, as_json)


def _finish(inputs: "Inputs", facts: dict[str, Any], text: str, as_json: bool) -> None:
    if inputs.gaps:
        facts["missing"] = [gap._asdict() for gap in inputs.gaps]
        parts = dict.fromkeys(f"{gap.part} in {gap.engine}" for gap in inputs.gaps)
        text += f"; not served: {', '.join(parts)}"
    finish(facts, text, as_json, failed=bool(facts["failures"]) or not inputs.complete)

"""`jitcache verify`, `stats` and `prune`."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from .. import settings
from ..cubin import Cubin
from ..errors import BundleError, Error, UsageError
from ..store.bundle import Bundle, write_bundle
from ..store.database import Damaged
from ..store.disk import DiskStore, Entry
from ..store.usage import UsageLog
from ..tuning.candidates import describe_problem
from ..variant import describe
from .options import Archs, Bundles, Filter, Name, Params, open_tiers
from .output import JsonFlag, finish, labelled, pairs


def verify(
    bundle: Bundles = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Remove what is damaged from the cache.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check every byte of the cache and the bundles."""
    reports = [verify_bundle(path) for path in settings.bundle_paths(bundle)]
    if not bundle:
        reports.append(verify_cache(open_tiers(()).disk, repair))
    lines = []
    for report in reports:
        state = "repaired" if report["repaired"] else "DAMAGED" if report["faults"] else "ok"
        lines.append(f"{report['path']}: {state}, {report['entries']} sound entries")
        lines += (f"  {fault}" for fault in report["faults"])
    failed = any(report["faults"] and not report["repaired"] for report in reports)
    finish({"ok": not failed, "stores": reports}, "\n".join(lines), as_json, failed=failed)


def verify_bundle(path: str) -> dict[str, Any]:
    report: dict[str, Any] = {"path": path, "entries": 0, "faults": [], "repaired": False}
    try:
        for _ in Bundle(path):
            report["entries"] += 1
    except BundleError as error:
        report["faults"].append(str(error))
    return report


def verify_cache(disk: DiskStore, repair: bool) -> dict[str, Any]:
    with _as_error(disk):
        try:
            damaged = disk.faults()
            entries = len(disk.entries()) - len(damaged)
            faults = [f"{key[:12]}: {fault}" for key, fault in damaged.items()]
            if repair and damaged:
                disk.remove(damaged)
        except Damaged as error:
            entries, faults = 0, [f"the database is damaged: {error}"]
            if repair:
                disk.discard()
    repaired = repair and bool(faults)
    return {"path": str(disk.folder), "entries": entries, "faults": faults, "repaired": repaired}


def stats(bundle: Bundles = None, as_json: JsonFlag = False) -> None:
    """Show what the cache and the bundles hold, and how requests were served on this machine."""
    tiers = open_tiers(bundle)
    held = [_contents(each.path, each.size, each) for each in tiers.bundles]
    facts: dict[str, Any] = {"bundles": held}
    usage: dict[str, str] = {}
    if not bundle:
        disk, served = tiers.disk, UsageLog(tiers.folder).read().stats()
        cache = _contents(str(disk.folder), disk.size(), disk.scan(lambda _: True))
        facts = {**asdict(served), "cache": cache | {"max_size": disk.max_size}, **facts}
        facts["remote"] = remote = tiers.remote.location if tiers.remote else None
        held = [*held, cache]
        usage = {
            "cap": decimal(disk.max_size),
            "remote": remote or "",
            "hits": pairs(served.hits),
            "compiles": f"{served.compiles} in {served.compile_seconds:.1f} s",
            "failures": str(served.failures),
            "misses": f"{served.misses} that raised CacheMiss",
            "time saved": f"{served.saved_seconds:.1f} s by disk and remote hits",
        }
    rows = [_contents_rows(contents) for contents in held]
    rows[-1] |= usage
    finish(facts, "\n\n".join(map(labelled, rows)), as_json)


def _contents(path: str, size: int, cubins: Iterable[Cubin]) -> dict[str, Any]:
    rows = [(cubin.name, cubin.arch, cubin.toolchain) for cubin in cubins]
    tallies = {
        kind: dict(sorted(Counter(row[column] for row in rows).items()))
        for column, kind in enumerate(("kernels", "archs", "toolchains"))
    }
    return {"path": path, "entries": len(rows), "bytes": size, **tallies}


def _contents_rows(contents: dict[str, Any]) -> dict[str, str]:
    return {
        "store": contents["path"],
        "entries": f"{contents['entries']} in {decimal(contents['bytes'])}",
        "kernels": pairs(contents["kernels"]),
        "archs": pairs(contents["archs"]),
        "toolchains": "; ".join(contents["toolchains"]),
    }


def prune(
    max_size: Annotated[
        str | None, typer.Option(help="Remove the least recently used, down to a size like 500MB.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(help="Only what was last used longer ago, like 30d.")
    ] = None,
    name: Name = None,
    arch: Archs = None,
    param: Params = None,
    bundle: Annotated[Path | None, typer.Option(help="Rewrite this bundle, not the cache.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List, and remove nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove the variants that meet every condition given."""
    if all(it is None for it in (max_size, older_than, name)) and not (arch or param):
        raise UsageError("say what to remove: --max-size, --older-than, --name, --arch or --param")
    if bundle and (max_size, older_than) != (None, None):
        raise UsageError("a bundle keeps no times of use: prune it by --name, --arch or --param")
    size = None if max_size is None else settings.parse_size("--max-size", max_size)
    age = None if older_than is None else settings.parse_age("--older-than", older_than)
    wanted = Filter.parse(name, arch, param)
    if bundle:
        doomed = _prune_bundle(Path(settings.expand_home(bundle)), wanted, dry_run)
    else:
        doomed = _prune_cache(open_tiers(()).disk, wanted, size, age, dry_run)

    freed = sum(entry["bytes"] for entry in doomed)
    lines = [*map(_removal_text, doomed)]
    lines.append(f"{'would remove' if dry_run else 'removed'} {len(doomed)}, {decimal(freed)}")
    facts = {"removed": len(doomed), "bytes": freed, "dry_run": dry_run, "entries": doomed}
    finish(facts, "\n".join(lines), as_json)


def _prune_bundle(path: Path, wanted: Filter, dry_run: bool) -> list[dict[str, Any]]:
    cubins = list(Bundle(path))
    doomed = [_removal(cubin, len(cubin.to_bytes())) for cubin in filter(wanted, cubins)]
    if doomed and not dry_run:
        write_bundle(path, (cubin for cubin in cubins if not wanted(cubin)))
    return doomed


def _prune_cache(
    disk: DiskStore, wanted: Filter, size: int | None, age: float | None, dry_run: bool
) -> list[dict[str, Any]]:
    with _as_error(disk):
        entries = disk.entries()
        doomed: dict[Entry, dict[str, Any]] = {}
        for entry in entries:
            old_enough = age is None or entry.used < time.time() - age
            if old_enough and (stored := disk.get(entry.key)) and wanted(stored.cubin):
                doomed[entry] = _removal(stored.cubin, entry.size)
        if size is not None:
            spared = [entry for entry in entries if entry not in doomed]
            over = disk.beyond([*spared, *doomed], size)
            doomed = {entry: doomed[entry] for entry in over if entry in doomed}
        if doomed and not dry_run:
            disk.remove(entry.key for entry in doomed)
    return list(doomed.values())


def _removal(cubin: Cubin, size: int) -> dict[str, Any]:
    facts = {"key": cubin.key, "name": cubin.name, "params": cubin.params, "arch": cubin.arch}
    return facts | {"bytes": size} | ({"problem": cubin.tuning["problem"]} if cubin.tuning else {})


def _removal_text(facts: dict[str, Any]) -> str:
    if "problem" in facts:
        what = f"the winner of {describe_problem(facts['name'], facts['problem'])}"
    else:
        what = describe(facts["name"], facts["params"], facts["arch"])
    return f"{facts['key'][:12]}  {what}"


@contextmanager
def _as_error(disk: DiskStore) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        advice = "`jitcache verify --repair` mends it"
        raise Error(f"the cache in {disk.folder} is damaged ({error}): {advice}") from None
    except OSError as error:
        raise Error(f"the cache in {disk.folder} is not usable: {error}") from None

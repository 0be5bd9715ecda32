"""Writes a prebuild's bundle, so that a failure costs no kernel that the bundle had before."""

from pathlib import Path
from typing import NamedTuple

from ..cubin import Cubin
from ..errors import BundleError
from ..store.bundle import Bundle, write_bundle
from .batch import Outcome


class Bundled(NamedTuple):
    entries: int
    kept: list[Cubin]  # from the bundle that was replaced

    @property
    def warning(self) -> str:
        return (
            f"the bundle keeps {len(self.kept)} of its earlier entries in place of what failed; "
            "`lookup` serves them, though they may be stale"
        )


def bundle_outcome(path: Path, outcome: Outcome, *, unknown_failures: bool) -> Bundled:
    """Write the successes, and the old bundle's entry for each failure.

    With `unknown_failures`, such as a torn line of a record, any old entry may be one of those.
    """
    failed, kept = outcome.lacking, []
    if (failed or unknown_failures) and path.exists() and path.stat().st_size:
        try:
            old = {it.name_key: it for it in Bundle(path)}
        except BundleError as error:
            raise BundleError(
                f"{error}. It is left as it is, since some variants failed: mend them, or remove it"
            ) from None
        built = {it.name_key for it in outcome.cubins}
        kept = [old[key] for key in old.keys() - built if unknown_failures or key in failed]
    return Bundled(write_bundle(path, [*outcome.cubins, *kept]), kept)

"""Prints whether variants are stored, for `why` and `prebuild --check`."""

from textwrap import indent
from typing import Any

from ..build.audit import Verdict
from ..cache.explain import Explanation
from .timings import timings_table


def verdict_facts(verdict: Verdict) -> dict[str, Any]:
    wanted, status, cubin, differences = verdict
    fields = ("name", "params", "arch", "key", "origin")
    return {
        "name": wanted.name,
        "params": wanted.params,
        "arch": wanted.archs[0],
        "status": status,
        "nearest": cubin and {field: getattr(cubin, field) for field in fields},
        "differences": differences,
        **({"tuning": cubin.tuning} if cubin and cubin.tuning else {}),
    }


def verdict_text(verdict: Verdict) -> str:
    wanted, status, cubin, differences = verdict
    if differences or not cubin:
        return f"{wanted} is {status}: {Explanation(cubin, list(differences))}"
    caveat = "; its source was not at hand to compare" if status == "unverified" else ""
    if cubin.tuning:
        heading = f"{wanted} has a winner on {cubin.tuning['problem']['gpu']}, in {cubin.origin}"
        return f"{heading}{caveat}\n{indent(timings_table(cubin.tuning), '  ')}"
    return f"{wanted} hits: key {cubin.key[:12]} for {cubin.arch}, in {cubin.origin}{caveat}"

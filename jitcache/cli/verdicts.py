"""Prints whether variants are stored, for `why` and `prebuild --check`."""

from typing import Any

from ..build.audit import Verdict
from ..cache.explain import Explanation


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
    }


def verdict_text(verdict: Verdict) -> str:
    wanted, status, cubin, differences = verdict
    if differences or not cubin:
        return f"{wanted} is {status}: {Explanation(cubin, list(differences))}"
    caveat = "; its source was not at hand to compare" if status == "unverified" else ""
    return f"{wanted} hits: key {cubin.key[:12]} for {cubin.arch}, in {cubin.origin}{caveat}"

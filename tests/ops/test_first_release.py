"""What was written for the first release keeps working. That release wrote first_release/.

Its record is of `traced_calls.FIRST_RELEASE_CALLS`, with the folders' names replaced.
"""

import json
from pathlib import Path

import torch

import jitcache
from jitcache.ops.catalog import OPERATORS, SHIPPED
from support.traced_calls import FIRST_RELEASE_CALLS, inputs

FOLDER = Path(__file__).parent / "first_release"


def test_its_record_builds_a_bundle_that_serves_todays_operators(command, fake_gpu):
    record = FOLDER / "record.jsonl"
    assert {json.loads(it)["name"] for it in record.read_text().splitlines()} <= SHIPPED.keys()
    command("prebuild", record, "--bundle", "old.bundle")
    jitcache.set_default_registry(jitcache.Registry("none", bundles="old.bundle", frozen=True))
    for call in FIRST_RELEASE_CALLS:
        call(**inputs("cpu"))
    assert {it.cubin.origin for it in fake_gpu.launches} <= {"bundle", "memory"}
    assert len(fake_gpu.launches) > len(FIRST_RELEASE_CALLS)


def test_its_schemas_are_the_start_of_todays():
    """An option may be added at the end."""
    for operator in OPERATORS.values():
        assert callable(operator.function)  # which defines its ops
    for line in (FOLDER / "schemas.txt").read_text().splitlines():
        name, _, overload = line.partition("(")[0].removeprefix("jitcache::").partition(".")
        today = str(getattr(getattr(torch.ops.jitcache, name), overload or "default")._schema)
        parameters, _, returned = line.rpartition(") -> ")
        assert today.startswith(parameters) and today.endswith(returned)

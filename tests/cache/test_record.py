"""Recording a run, and building its variants again elsewhere."""

import json
import shutil

import pytest

import jitcache
from jitcache import Kernel, Registry, UsageError
from jitcache.ops.catalog import OPERATORS
from jitcache.store.bundle import Bundle
from support import ROOT
from support.deployment import BUILD, PARAMS, SCALE, manifest

APP = """
import jitcache
kernel = jitcache.Kernel("src/k.cu", "k<{T}>", name="mine", include_dirs=["my include"],
    defines={"N": "{N}"}, constants={"block": "N * VALUE"}, options=["--use_fast_math"])
inline = jitcache.Kernel.from_source("#include <value.h>\\n__global__ void e() {}",
    "e", include_dirs=["my include"])
print(kernel.specialize(arch=ARCH, T="bf16", N=2).cubin.origin, inline.compile(arch=ARCH).origin)
"""


def blocks(path):
    return [json.loads(line)["params"]["BLOCK"] for line in path.read_text().splitlines()]


def test_many_processes_record_each_variant_once(spawn, scale_cu, tmp_path):
    script = f"{BUILD}\nimport sys\nfor n in (1, 2, 3, int(sys.argv[1])): build(BLOCK=n)"
    ranks = [spawn("-c", script, 10 + rank, JITCACHE_RECORD="run.jsonl") for rank in range(8)]
    assert {rank.communicate() for rank in ranks} == {("", "")}
    assert sorted(blocks(tmp_path / "run.jsonl")) == [1, 2, 3, *range(10, 18)]


@pytest.mark.parametrize("record", ["with the tree", "elsewhere"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_replay_on_another_machine(record, arch, python, command, write, tmp_path, monkeypatch):
    write("app/src/k.cu", "#include <value.h>\ntemplate <class T> __global__ void k(T*) {}")
    write("app/my include/value.h", "#define VALUE 16")
    here, there = tmp_path / "app", tmp_path / "other/plàce"
    python("-c", f"ARCH = 'sm_80'{APP}", popen={"cwd": here}, JITCACHE_RECORD="run.jsonl")
    shutil.move(here, there)
    shutil.rmtree(tmp_path / "cache")

    arguments = ["--bundle", tmp_path / "k.bundle", *(["--arch", arch] if arch != "sm_80" else [])]
    if record == "elsewhere":
        shutil.move(there / "run.jsonl", tmp_path)
        assert "pass --source-root" in command("prebuild", "run.jsonl", expect=1)
        arguments += ["run.jsonl", "--source-root", there]
    else:
        arguments += [there / "run.jsonl"]
    assert command("prebuild", *arguments, "--json")["compiled"] == 2
    frozen = {"JITCACHE_BUNDLE": tmp_path / "k.bundle", "JITCACHE_FROZEN": 1}
    served = python("-c", f"ARCH = '{arch}'{APP}", popen={"cwd": there}, **frozen)
    assert served.stdout == "bundle bundle\n"


def test_a_block_records_what_was_first_used_before_it(scale_cu, new_registry, tmp_path):
    registry = new_registry()
    kernel = Kernel(scale_cu, SCALE, registry=registry)

    def use():
        kernel.specialize(**PARAMS | {"BLOCK": 1})
        kernel.compile(**PARAMS | {"BLOCK": 2})
        return registry.lookup("scale", **PARAMS | {"BLOCK": 2})

    use()
    with jitcache.record(tmp_path / "outer"):
        kernel.specialize(**PARAMS | {"BLOCK": 3})
        use()
        with jitcache.record(tmp_path / "inner"):
            assert use() is use()
    kernel.specialize(**PARAMS | {"BLOCK": 4})
    assert blocks(tmp_path / "outer") == [3, 1, 2, 2] and blocks(tmp_path / "inner") == [1, 2, 2]
    assert registry.stats().compiles == 4


def test_an_operator_replays_from_this_installation(command, tmp_path):
    row = {"dtype": "bf16", "head_dim": 64, "group_size": 1}
    ((kernel, params),) = OPERATORS["decode_attention"].builds(row)
    with jitcache.record("run.jsonl"):
        request = kernel.compile(arch="sm_90a", **params).request
    line = json.loads((tmp_path / "run.jsonl").read_text())
    line |= {"package": "/gone/jitcache", "source": "/gone/jitcache/kernels_src/decode/decode.cu"}
    (tmp_path / "run.jsonl").write_text(json.dumps(line))
    command("prebuild", "run.jsonl", "--bundle", "k.bundle")
    assert [cubin.request for cubin in Bundle("k.bundle")] == [request]


def test_a_lookup_replays_beside_its_manifest(command, write, scale_cu):
    command("prebuild", write("k.toml", manifest([32])), "--bundle", "k.bundle")
    Registry(bundles="k.bundle", frozen=True, record="run.jsonl").lookup("scale", **PARAMS)
    assert "pass the manifest that defines it" in command("prebuild", "run.jsonl", expect=1)
    write("k.toml", manifest([64]))
    command("prebuild", "run.jsonl", "k.toml", "--bundle", "k.bundle")
    assert {cubin.params["BLOCK"] for cubin in Bundle("k.bundle")} == {32, 64}


def test_bad_lines_are_named_and_the_rest_is_built(command, write, scale_cu):
    path = write("run.jsonl", '{"jitcache": 2}\n{"jitcache": 1, "name": "k"}\n{"jitcache": 1, "na')
    Kernel(scale_cu, SCALE, registry=Registry(record=path)).compile(**PARAMS)
    report = command("prebuild", path, "--json", expect=1)
    assert (report["cached"], report["failed"]) == (1, 3)
    wanted = (
        "line 1: it has format 2",
        "line 2: it is not valid: params",
        "line 3: it is cut short",
    )
    assert all(text in it["error"] for text, it in zip(wanted, report["failures"], strict=True))


def test_a_record_that_cannot_be_written(scale_cu, caplog):
    kernel = Kernel(scale_cu, SCALE, registry=Registry(record=scale_cu / "run"))
    assert kernel.compile(**PARAMS).data == kernel.compile(**PARAMS).data
    assert len(caplog.messages) == 1 and "cannot record to" in caplog.text
    with pytest.raises(UsageError, match="cannot record to"), jitcache.record(scale_cu / "run"):
        pass


@pytest.mark.gpu
def test_a_record_of_every_operator_serves_a_frozen_process(python, cli):
    calls = "from support.traced_calls import *; [call(**inputs('cuda')) for call in CALLS]"
    script = f"import sys; sys.path.append({str(ROOT / 'tests')!r}); {calls}"
    python("-c", script, JITCACHE_RECORD="run.jsonl")
    cli("prebuild", "run.jsonl", "--bundle", "all.bundle")
    python("-c", script, JITCACHE_BUNDLE="all.bundle", JITCACHE_FROZEN=1, JITCACHE_DIR="empty")

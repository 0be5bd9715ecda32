"""`jitcache prebuild`, `ls` and `show`, as real processes."""

import json

SCALE = """
[[kernel]]
source = "scale.cu"
entry = "scale<{T}, {BLOCK}>"
"""
MANIFEST = f"""
archs = ["sm_80", "sm_90a"]
{SCALE}
matrix = {{ T = ["float16", "bfloat16"], BLOCK = [128, 256] }}
exclude = [{{ T = "half", BLOCK = 128 }}]
"""


def counts(result):
    report = json.loads(result.stdout)
    return report["compiled"], report["cached"], report["failed"]


def test_prebuild_ls_and_show(cli, write, scale_cu, tmp_path):
    write("kernels.toml", MANIFEST)
    assert counts(cli("prebuild", "kernels.toml", "--bundle", "a.bundle", "--json")) == (6, 0, 0)
    again = cli("prebuild", "kernels.toml", "--bundle", "b.bundle", "-j", "1", "--json")
    assert counts(again) == (0, 6, 0)
    assert (tmp_path / "a.bundle").read_bytes() == (tmp_path / "b.bundle").read_bytes()
    assert "3 compiled, 0 cached" in cli("prebuild", "kernels.toml", "--arch", "8.9").stdout

    assert len(json.loads(cli("ls", "--json").stdout)) == 9
    listed = json.loads(cli("ls", "--bundle", "a.bundle", "--json").stdout)
    assert {(entry["params"]["T"], entry["params"]["BLOCK"]) for entry in listed} == {
        ("float16", 256),
        ("bfloat16", 128),
        ("bfloat16", 256),
    }
    assert cli("ls", "--bundle", "a.bundle").stdout.count("scale") == 6

    shown = cli("show", listed[0]["key"][:10], "--bundle", "a.bundle").stdout
    for fact in ("BLOCK=128 T=bfloat16", "const __nv_bfloat16*, float, int)", "NVRTC 1"):
        assert fact in shown
    for label in ("registers", "spills", "shared memory"):
        assert label in shown
    assert len(json.loads(cli("show", "scale", "--json").stdout)) == 9
    assert "no variant" in cli("show", "absent", expect=1).stderr


def test_every_failure_is_reported_and_every_success_kept(cli, write, scale_cu):
    matrix = 'matrix = { T = ["Absent", "float", "Missing", "double"], BLOCK = 32 }'
    write("kernels.toml", f'archs = "sm_80"\n{SCALE}{matrix}')
    result = cli("prebuild", "kernels.toml", "--bundle", "k.bundle", "--json", expect=1)
    assert counts(result) == (2, 0, 2)
    assert '"Absent" is undefined' in result.stderr and '"Missing" is undefined' in result.stderr
    assert len(json.loads(cli("ls", "--bundle", "k.bundle", "--json").stdout)) == 2


def test_paths_are_relative_to_the_manifest(cli, write):
    write("project/inc/value.h", "#define VALUE 1")
    write("project/src/k.cu", "#include <value.h>\n__global__ void k(int* p) { *p = VALUE * N; }")
    write(
        "project/kernels.toml",
        'archs = ["sm_80"]\n[[kernel]]\nsource = "src/k.cu"\nentry = "k"\n'
        'include_dirs = ["inc"]\ndefines = { N = "{N}" }\nmatrix = { N = [1, 2] }',
    )
    assert counts(cli("prebuild", "project/kernels.toml", "--json")) == (2, 0, 0)


def test_operators_prebuild_without_torch(python, write):
    matrix = '{ dtype = ["bfloat16"], head_dim = [64] }'
    write("ops.toml", f'archs = ["sm_90a"]\n[[op]]\nname = "decode_attention"\nmatrix = {matrix}')
    script = "import sys; sys.modules['torch'] = None; from jitcache.cli import app; app()"
    assert counts(python("-c", script, "prebuild", "ops.toml", "--json")) == (3, 0, 0)


def test_wrong_use_exits_with_2(cli):
    assert "cannot read the manifest absent.toml" in cli("prebuild", "absent.toml", expect=2).stderr
    assert cli("prebuild", expect=2).stderr

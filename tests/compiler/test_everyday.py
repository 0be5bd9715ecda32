"""Float parameters, lists of variants, a manifest's rows, and the code that `show` prints."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from jitcache import CompileError, Kernel, Module, ToolchainError, UsageError
from jitcache.compiler.disassembly import disassemble
from support import ROOT
from support.deployment import SCALE

ARCH = "sm_80"


def test_a_float_has_one_spelling_and_keeps_every_bit():
    kernel = Kernel.from_source(
        "__global__ void k() {}", "k", defines={"X": "{X}"}, constants={"x": "X", "half": "X / 2"}
    )
    keys = {kernel.compile(arch=ARCH, X=it).key for it in (0.5, "0.5", "5e-1", np.float32(0.5))}
    assert len(keys) == 1
    for value, half in [(1, 0), (1.0, 0.5), (-1e-300, -5e-301), (0.1 + 0.2, (0.1 + 0.2) / 2)]:
        assert kernel.specialize(arch=ARCH, X=value).cubin.constants == {"x": value, "half": half}
    assert str(kernel.compile(arch=ARCH, X=-0.0).params) == "{'X': 0.0}"
    for value in (float("nan"), float("inf"), "1e999"):
        with pytest.raises(UsageError, match="is not a 64-bit int, a finite float"):
            kernel.compile(arch=ARCH, X=value)


def test_a_float_is_a_template_argument_from_cpp20():
    source = "template <float X> __global__ void k() {}"
    with pytest.raises(UsageError, match=r"add the option -std=c\+\+20"):
        Kernel.from_source(source, "k<{X}f>").compile(arch=ARCH, X=0.5)
    cubin = Kernel.from_source(source, "k<{X}f>", options="-std=c++20").compile(arch=ARCH, X=0.5)
    assert "3f000000" in cubin.symbol


def test_a_list_compiles_in_order_and_names_every_failure(scale_cu, new_registry):
    kernel = Kernel(scale_cu, SCALE, registry=(registry := new_registry()))
    rows = [{"T": name, "BLOCK": 32} for name in ("float32", "Nope", "int32", "Neither")]
    with pytest.raises(UsageError, match="has no value"):
        kernel.compile_all([*rows, {}], arch=ARCH)
    assert registry.stats().compiles == 0
    with pytest.raises(CompileError, match=r"(?s)2 of 4 variants failed.*Nope.*Neither"):
        kernel.compile_all(rows, arch=ARCH)
    cubins = kernel.compile_all(rows[::2], arch=ARCH)
    assert [(it.params, it.origin) for it in cubins] == [(row, "memory") for row in rows[::2]]


@pytest.mark.parametrize(
    ("matrix", "blocks"), [("", [64, 96]), ('matrix = { T = "int", BLOCK = 32 }', [32, 64, 96])]
)
def test_rows_stand_beside_the_matrix(matrix, blocks, command, write, scale_cu):
    rows = 'rows = [{ T = "int", BLOCK = 64 }, { T = "float", BLOCK = 96 }]'
    write("k.toml", f'[[kernel]]\nsource = "scale.cu"\nentry = "{SCALE}"\n{rows}\n{matrix}')
    verdicts = command("why", "k.toml", "--arch", ARCH, "--json")
    assert [it["params"]["BLOCK"] for it in verdicts] == blocks


def test_an_operators_rows_are_checked(command, write):
    write("k.toml", '[[op]]\nname = "decode_attention"\nrows = [{ dtype = "bf16", headdim = 64 }]')
    assert "did you mean head_dim" in command("why", "k.toml", "--arch", ARCH, expect=2)


@pytest.fixture
def bundled(command, write, scale_cu):
    rows = 'rows = { T = "float", BLOCK = 32 }'
    write("k.toml", f'[[kernel]]\nsource = "scale.cu"\nentry = "{SCALE}"\n{rows}')
    command("prebuild", "k.toml", "--arch", ARCH, "--bundle", "b")


def test_show_prints_ptx_for_as_long_as_the_cache_has_the_variant(bundled, command):
    assert ".entry _Z5scaleIfLi32E" in command("show", "scale", "--ptx", "--bundle", "b")
    assert command("verify", "--json")["stores"][0]["entries"] == 1
    command("prune", "--name", "scale")
    assert "only the cache that compiled" in command(
        "show", "scale", "--ptx", "--bundle", "b", expect=1
    )


def test_show_prints_sass(bundled, command):
    try:
        assert "FMUL" in disassemble(Kernel("scale.cu", "scale<float, 32>").compile(arch=ARCH).data)
    except ToolchainError as error:
        pytest.skip(str(error))
    assert "FMUL" in command("show", "scale", "--sass", "--bundle", "b", "--json")[0]["sass"]


def test_saving_a_source_replaces_nothing(tmp_path):
    kernel = Kernel.from_source("__global__ void k() {}", "k")
    assert kernel.save_source(tmp_path).name in kernel.compile(arch=ARCH).files
    with pytest.raises(UsageError, match="holds other text"):
        Kernel.from_source("__global__ void k(int) {}", "k").save_source(tmp_path)


PROFILED = """
import jitcache
from jitcache.runtime import driver
text = '#include "twice.h"\\n__global__ void NAME(float* p) { if (p) *p = twice(*p); }  // of NAME\\n'
open("src/file.cu", "w").write(text.replace("NAME", "a_file"))
keywords = {"options": "-lineinfo", "include_dirs": "include"}
string = jitcache.Kernel.from_source(text.replace("NAME", "a_string"), "a_string", **keywords)
string.save_source("src")
for kernel in (jitcache.Kernel("src/file.cu", "a_file", **keywords), string):
    kernel.specialize()(None, grid=1, block=1)
driver.api().cuCtxSynchronize()
"""  # noqa: E501


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute's ncu")
def test_nsight_compute_shows_source_lines(write, tmp_path):
    def ncu(*args):
        env = {**os.environ, "PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}"}
        done = subprocess.run(["ncu", *args], cwd=tmp_path, env=env, capture_output=True, text=True)
        if "ERR_NVGPUCTRPERM" in done.stdout:
            pytest.skip("this user may not profile")
        return done.stdout + done.stderr

    write("include/twice.h", "__device__ float twice(float x) { return 2 * x; }")
    folders = ("--import-source", "yes", "--source-folders", "src,include")
    program = (sys.executable, write("src/run.py", PROFILED))
    ncu("-o", "k", "--section", "LaunchStats", *folders, *program)
    report = ncu("-i", "k.ncu-rep", "--page", "source", "--print-source", "cuda")
    assert "// of a_file" in report and "// of a_string" in report


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Kernel("k.cu", "k", link=["a.cu"]), TypeError, "no keyword link; a Module does"),
        (lambda: Module("k.cu", ["k"], lnk=["a.cu"]), TypeError, "did you mean link"),
        (lambda: Module("k.cu", None), UsageError, "one kernel's C\\+\\+ name, not None"),
        (lambda: Module("k.cu", ["k"], link=[5]), UsageError, "5 is not a path"),
        (lambda: Module(["k.cu", "a.cu"], ["k"]), UsageError, "is not a path"),
        (lambda: Kernel("k.cu", "k", structs=["Params"]), UsageError, "structs must give"),
        (lambda: Kernel("k.cu", "k").compile_all({"N": [1]}, arch=ARCH), UsageError, "of dicts"),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()

"""Manifests and sources as people write and save them."""

import pytest

from jitcache import Kernel, Registry, UsageError
from jitcache.build.inputs import gather
from support.deployment import TABLE, manifest

OP = '[[op]]\nname = "decode_attention"\n'
ARCHS = 'archs = ["sm_80"]\n'
SAVED = {
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
}


def recipes(path):
    return [(variant.template.path, variant.recipe) for variant in gather([path]).variants]


@pytest.mark.parametrize("saved", SAVED)
def test_encodings(saved, write, tmp_path):
    text = "# café\n" + manifest().replace('"scale.cu"', r"'mes noyaux\échelle.cu'")
    assert recipes(write("k.toml", SAVED[saved](text))) == recipes(write("k.toml", text))
    assert recipes(tmp_path / "k.toml")[0][0] == str(tmp_path / "mes noyaux/échelle.cu")


@pytest.mark.parametrize("saved", SAVED)
def test_sources_in_any_encoding_give_the_same_code(saved, write, tmp_path):
    def build(folder, encode):
        write(f"{folder}/a b.cuh", encode("// café\n#define A \\\n 7\n"))
        write(f"{folder}/sub/plain.cuh", '#include "../a b.cuh"\n')
        write(f"{folder}/named.cuh", encode("// by a macro\n#define B 2\n"))
        includes = '#include "sub/plain.cuh"\n#define NAMED "named.cuh"\n#include NAMED\n'
        text = f"// déjà\n{includes}__global__ void k(int* p) {{ *p = A + B; }}\n"
        kernel = Kernel(
            write(f"{folder}/k é.cu", encode(text)), "k", registry=Registry(tmp_path / folder)
        )
        return kernel.compile(arch="sm_80").data

    assert build("mes noyaux", SAVED[saved]) == build("plain", str.encode)


@pytest.mark.parametrize(
    ("archs", "matrix"),
    [
        ('"SM_90A"', 'T = "bf16", BLOCK = 32'),
        ('["9.0a", "sm_90a"]', 'T = ["torch.bfloat16", "__nv_bfloat16"], BLOCK = "32"'),
    ],
)
def test_spellings(archs, matrix, write):
    clean = write("a.toml", manifest([32]).replace('"float"', '["bfloat16"]'))
    assert recipes(write("b.toml", f"archs = {archs}\n{TABLE}matrix = {{{matrix}}}")) == recipes(
        clean
    )


def test_numbers_as_architectures_and_lists_in_exclude(write):
    text = manifest([1, 2, 3], [80, 8.9], "exclude = { BLOCK = [1, 3] }")
    variants = gather([write("k.toml", text)]).variants
    assert [(it.params["BLOCK"], it.arch) for it in variants] == [(2, "sm_80"), (2, "sm_89")]


def test_operators_are_left_out_of_targets_that_they_lack(write):
    op = OP + 'matrix = { dtype = "bf16", head_dim = 64, group_size = 1 }'
    inputs = gather([write("k.toml", manifest([32], ["sm_75", "sm_90a"], op))])
    assert [it.arch for it in inputs.variants if it.template.name != "scale"] == ["sm_90a"]
    assert [it.arch for it in inputs.skipped] == ["sm_75"] and len(inputs.variants) == 3
    op = op.replace("decode", "prefill").replace(", group_size = 1", "")
    inputs = gather([write("k.toml", manifest([32], ["sm_90", "sm_90a", "sm_100"], op))])
    assert [it.arch for it in inputs.skipped] == ["sm_90", "sm_100"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ('{"hidden_size": 4096}', "pass --model"),
        ("archs = [", "not valid TOML"),
        (ARCHS, r"no \[\[kernel\]\]"),
        (TABLE, "names no architecture"),
        (f'archs = ["hopper"]\n{TABLE}', r"archs\[0\]: 'hopper' is not a GPU architecture"),
        (f'arch = "sm_80"\n{TABLE}', "arch: unknown key; did you mean archs"),
        (TABLE + ARCHS, r"kernel\[0\]\.archs: it belongs above the first table"),
        (f"{ARCHS}{TABLE}matrx = {{}}", r"kernel\[0\]\.matrx: unknown key; did you mean matrix"),
        (f"{ARCHS}{TABLE}zzz = 1", "the keys here are matrix, exclude, source"),
        (f"{ARCHS}{TABLE}matrix = {{ T = [] }}", r"kernel\[0\]\.matrix\.T"),
        (f'{ARCHS}{TABLE}matrix = {{ T = "int" }}', r"kernel\[0\].*BLOCK. has no value"),
        (manifest().replace("BLOCK =", "block ="), "named block; did you mean BLOCK"),
        (manifest(more="exclude = [{ BLOK = 1 }]"), "exclude names BLOK.*did you mean BLOCK"),
        (manifest(more='exclude = [{ T = "float" }]'), "nothing to build: all is excluded"),
        (ARCHS + OP.replace("tion", "ton"), "no operator .*did you mean decode_attention"),
        (ARCHS + OP, "needs the field dtype"),
        (ARCHS + OP + "matrix = { headdim = 64 }", r"op\[0\].*did you mean head_dim"),
        (manifest(range(50_001), [80, 90]), "100,002 variants, past the limit of 100,000"),
        (
            manifest().replace("T = ", "".join(f"P{n} = [1, 2], " for n in range(99)) + "T = "),
            "past",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_manifests(text, message, write):
    with pytest.raises(UsageError, match=message):
        gather([write("kernels.toml", text)])


@pytest.mark.parametrize(
    "text",
    [
        *("-G", "--pre-include=x.h", "int -G", "int -DX=1", "@options"),
        *("/tmp/x", "../x", "x.h", '"x"', "<x>", "int\n#include <x>", "int\0"),
        *("int, 2", "int>, k<int", "_Pragma(x)", "int;", "{T}", "9" * 5000),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_parameter_is_never_an_option_a_path_or_more_code(text):
    kernel = Kernel.from_source("template <class T> __global__ void k() {}", "k<{T}>")
    with pytest.raises(UsageError, match="parameter T="):
        kernel.compile(arch="sm_80", T=text)


def test_a_template_type_is_a_parameter():
    source = "template <class, int> struct P {}; template <class T> __global__ void k(T) {}"
    cubin = Kernel.from_source(source, "k<{T}>").compile(arch="sm_80", T="P<P<int, 1>, -2>")
    assert cubin.signature[0].type.replace(" ", "") == "P<P<int,1>,-2>"

"""The commands lose no file, and an ordinary mistake ends in a message."""

import os
import pwd

import pytest

import jitcache
from jitcache import CompileError, Kernel, Registry, UsageError
from jitcache.store.bundle import Bundle

TABLES = "".join(f'[[kernel]]\nsource = "{it}.cu"\nentry = "{it}"\n' for it in "abc")
MANIFEST = f'archs = "sm_80"\n{TABLES}'
BUILD = ("prebuild", "m.toml", "--bundle", "good")


@pytest.fixture(autouse=True)
def project(write, command):
    for name in "abc":
        write(f"{name}.cu", f"__global__ void {name}() {{}}")
    write("m.toml", MANIFEST)
    command(*BUILD)


def keys():
    return {cubin.name: cubin.key for cubin in Bundle("good")}


@pytest.mark.parametrize(
    "start", [BUILD[:3], ("merge", "good", "-o"), ("show", "a", "--extract")], ids=lambda it: it[0]
)
def test_another_kind_of_file_is_not_overwritten(start, write, command):
    notes = write("notes.txt", "precious")
    assert "is left as it is" in command(*start, notes, expect=2)
    assert notes.read_text() == "precious"
    write("reserved", "")
    for _ in range(2):  # an empty file, and then one of its own kind
        command(*start, "reserved")


def test_a_record_is_not_added_to_another_kind_of_file(tmp_path):
    with pytest.raises(UsageError, match="something else"), jitcache.record("m.toml"):
        pass
    Kernel("a.cu", "a", registry=Registry(record="m.toml")).compile(arch="sm_80")
    assert (tmp_path / "m.toml").read_text() == MANIFEST


def test_a_failure_keeps_the_old_entry_and_says_so(write, command):
    before = keys()
    write("a.cu", "__global__ void a(int) {}")
    write("b.cu", "oops")
    write("m.toml", MANIFEST.rpartition("[[kernel]]")[0])
    assert "keeps 1 of its earlier entries" in command(*BUILD, expect=1)
    after = keys()
    assert after.keys() == {"a", "b"} and after["a"] != before["a"] and after["b"] == before["b"]
    with pytest.raises(CompileError, match="keeps 1 of its earlier entries"):
        jitcache.prebuild("m.toml", bundle="good")
    assert keys() == after


def test_a_torn_line_of_a_record_keeps_every_old_entry(write, command):
    write("m.toml", MANIFEST.rpartition("[[kernel]]")[0])
    assert (
        command(*BUILD, write("run.jsonl", '{"jitcache": 1, "na'), "--json", expect=1)["kept"] == 1
    )
    assert keys().keys() == set("abc")


def test_a_rewritten_bundle_keeps_its_link_and_mode(command, tmp_path):
    os.chmod("good", 0o640)
    os.symlink("good", "link")
    command("prune", "--name", "a", "--bundle", "link")
    assert os.path.islink("link") and os.stat("good").st_mode & 0o777 == 0o640
    assert keys().keys() == set("bc")


def test_mistakes_end_in_a_message(command, write):
    os.symlink("loop", "loop")
    os.truncate(write("weights", ""), 3 << 30)
    mistakes = {
        ("prune", "--older-than", "", "--arch", "sm_80"): "is not an age",
        ("prune", "--max-size", "", "--arch", "sm_80"): "is not a size",
        (*BUILD[:3], "loop"): "symbolic links",
        (*BUILD[:3], "a.cu/k.bundle"): "Not a directory",
        ("prebuild", "weights"): "the limit is 32 MiB",
        ("prebuild", "--model", "weights"): "the limit is 32 MiB",
        ("prebuild", "/dev/zero"): "the limit is 32 MiB",
        ("prebuild", write("long.toml", "n = " + "1" * 5000)): "not valid TOML",
    }
    for arguments, message in mistakes.items():
        assert message in command(*arguments, expect=2)
    assert len(command("ls", "--json")) == 3


def test_limits_too_large_to_matter(command, monkeypatch):
    monkeypatch.setenv("JITCACHE_COMPILE_TIMEOUT", "9999999")
    monkeypatch.setenv("JITCACHE_COMPILE_MEMORY", "9" * 400)
    assert command("prebuild", "m.toml", "--arch", "sm_86", "--json")["compiled"] == 3


def test_a_manifest_on_a_pipe(spawn, tmp_path):
    process = spawn("-m", "jitcache", "prebuild", "/dev/stdin")
    stdout, _ = process.communicate(MANIFEST.replace('source = "', f'source = "{tmp_path}/'))
    assert "3 cached" in stdout


def test_deeply_nested_headers(write, command):
    for depth in range(1200):
        write(f"{depth}.h", f'#include "{depth + 1}.h"\n' * (depth < 1199))
    write("a.cu", '#include "0.h"\n__global__ void a() {}')
    assert command("prebuild", "m.toml", "--json")["failed"] == 0


def test_text_reaches_any_terminal_as_text(cli, command):
    source = '#warning "\x1b[2J\x07\u202e"\n__global__ void w() {}'
    Kernel.from_source(source, "w", name="日本", registry=Registry()).compile(arch="sm_80")
    shown = command("show", "日本")
    assert r"\x1b[2J" in shown and not set(shown) & set("\x1b\x07\u202e")
    assert r"\u65e5\u672c" in cli("ls", PYTHONIOENCODING="latin-1").stdout


def test_with_no_home_folder_nothing_is_named_tilde(command, monkeypatch, tmp_path, caplog):
    for name in ("HOME", "XDG_CACHE_HOME", "JITCACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert command("prebuild", "m.toml", "--json")["compiled"] == 3
    assert "set JITCACHE_DIR" in caplog.text
    assert "no home folder" in command(*BUILD[:3], "~/k.bundle", expect=2)
    for setting in ("remote", "record"):
        with pytest.raises(UsageError, match="no home folder"):
            Registry(**{setting: "~/x"})
    assert not (tmp_path / "~").exists()


def test_the_version(command):
    assert command("--version").startswith("jitcache 0.")

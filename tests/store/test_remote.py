"""The remote: a shared folder and a real S3 server, sound and in trouble."""

import itertools
import logging
import os
import socket
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from jitcache import CacheMiss, Kernel, Registry, ToolchainError, UsageError
from jitcache.compiler.toolchain import find_toolchain
from jitcache.store import remote as remote_module
from jitcache.store.remote import Remote
from support.deployment import BUILD, PARAMS, SCALE, files_under, manifest, sample
from support.s3_server import BUCKET, READER, WRITER, seaweedfs

THREE = f"{BUILD}\nprint(*(build(BLOCK=n).origin for n in (32, 64, 128)))"


@pytest.fixture(scope="session")
def endpoint(tmp_path_factory):
    pytest.importorskip("obstore")
    with seaweedfs(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture(autouse=True)
def setenv(monkeypatch):
    """No test reaches the user's own buckets or proxies, and none times out under load."""

    def setenv(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, str(value))

    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refusing = f"http://127.0.0.1:{closed.getsockname()[1]}"
        setenv(**WRITER, AWS_ENDPOINT_URL=refusing, JITCACHE_REMOTE_TIMEOUT=120)
        yield setenv


@pytest.fixture
def folder(setenv, tmp_path):
    setenv(JITCACHE_REMOTE=tmp_path / "shared")
    return tmp_path / "shared"


@pytest.fixture
def no_server(setenv):
    pytest.importorskip("obstore")
    setenv(JITCACHE_REMOTE=f"s3://{BUCKET}/{uuid.uuid4()}")


@pytest.fixture
def bucket(no_server, endpoint, setenv):
    setenv(AWS_ENDPOINT_URL=endpoint)


@pytest.fixture(params=["folder", "bucket"])
def remote(request):
    request.getfixturevalue(request.param)
    return Registry()._tiers.remote


@pytest.fixture
def node(scale_cu, tmp_path):
    """Makes the `compile` of a process on a node, by default a new one, with its own disk cache."""
    names = (f"node{number}" for number in itertools.count())

    def start(name=None, source=scale_cu, **settings):
        registry = Registry(tmp_path / (name or next(names)), **settings)
        kernel = Kernel(source, SCALE, registry=registry)
        return lambda **params: kernel.compile(**PARAMS | params)

    return start


def warnings(caplog):
    return [it.getMessage() for it in caplog.records if it.levelno >= logging.WARNING]


def test_one_nodes_compile_is_every_nodes_hit(remote, node, write, scale_cu, caplog):
    built = node()()
    build = node("other", write("moved/scale.cu", scale_cu.read_text()))
    served = [built, build(), build(), node("other")()]
    assert [cubin.origin for cubin in served] == ["compiled", "remote", "memory", "disk"]
    assert {cubin.to_bytes() for cubin in served} == {built.to_bytes()}
    assert not warnings(caplog)


def test_an_entry_matches_on_the_request_and_the_toolchain(folder, node, scale_cu):
    try:
        find_toolchain(12), find_toolchain(13)
    except ToolchainError as error:
        pytest.skip(str(error))
    origins = [node(nvrtc=major)().origin for major in (12, 13, 12, 13)]
    assert origins == ["compiled", "compiled", "remote", "remote"]
    scale_cu.write_text(scale_cu.read_text() + "// edited")
    assert node(nvrtc=12)().origin == "compiled"


def test_a_header_that_a_macro_names_is_compared(folder, node, write, scale_cu):
    scale_cu.write_text('#define HEADER "n.h"\n#include HEADER\n' + scale_cu.read_text())
    origins = []
    for number in (1, 1, 2):
        write("n.h", f"#define N {number}")
        origins.append(node()().origin)
    assert origins == ["compiled", "remote", "compiled"]


def test_a_hit_takes_this_nodes_name(folder, node, scale_cu, new_registry):
    node()()
    cubin = Kernel(scale_cu, SCALE, name="mine", registry=new_registry()).compile(**PARAMS)
    assert (cubin.origin, cubin.name) == ("remote", "mine")
    assert new_registry().lookup("mine", **PARAMS).cubin.data == cubin.data


def test_of_two_first_writers_one_wins_and_both_learn_which(remote, caplog):
    one, other = sample(1), sample(2)
    firsts = [remote.put_first(one.key, cubin, 1.0).cubin.params for cubin in (one, other)]
    assert firsts == [one.params] * 2 and not warnings(caplog)


def test_read_only(remote, node, setenv):
    node()()
    setenv(JITCACHE_REMOTE_READ_ONLY=1)
    assert [node()(BLOCK=n).origin for n in (32, 64, 64)] == ["remote", "compiled", "compiled"]


def test_frozen_reads_the_remote_and_writes_nothing(folder, node, tmp_path, caplog):
    node()()
    before = files_under(tmp_path)
    build = node(frozen=True)
    assert build().origin == "remote"
    with pytest.raises(CacheMiss):
        build(BLOCK=64)
    Registry(frozen=True)._tiers.remote.probe()
    assert files_under(tmp_path) == before and not warnings(caplog)


def test_prebuild_fills_the_remote_and_takes_from_it(
    remote, command, write, scale_cu, setenv, tmp_path
):
    def prebuild(cache, blocks, location=remote.location):
        setenv(JITCACHE_DIR=tmp_path / cache, JITCACHE_REMOTE=location)
        path = write("k.toml", manifest(blocks))
        report = command("prebuild", path, "--bundle", f"{cache}.bundle", "--json")
        return report["compiled"], report["cached"]

    assert prebuild("one", [32], location="") == (1, 0)
    assert prebuild("one", [32, 64]) == (1, 1)
    assert prebuild("two", [32, 64]) == (0, 2)
    assert (tmp_path / "one.bundle").read_bytes() == (tmp_path / "two.bundle").read_bytes()
    stats = command("stats", "--json")
    assert (stats["hits"]["remote"], stats["remote"]) == (2, remote.location)
    assert stats["saved_seconds"] > 0 and "remote=2" in command("stats")


def test_nodes_that_race_leave_sound_entries(remote, spawn, python, scale_cu):
    for racer in [spawn("-c", THREE, JITCACHE_DIR=f"racer{n}") for n in range(3)]:
        assert (racer.communicate()[1], racer.returncode) == ("", 0)
    result = python("-c", THREE)
    assert (result.stdout, result.stderr) == ("remote remote remote\n", "")


def test_a_forked_child_uses_the_remote(remote, node, python):
    node()(BLOCK=64)
    script = f"""{BUILD}
import os
build()
if not os.fork():
    print(build(BLOCK=64).origin, build(BLOCK=128).origin, flush=True)
    os._exit(0)
os.wait()"""
    result = python("-W", "ignore", "-c", script)
    assert (result.stdout, result.stderr) == ("remote compiled\n", "")
    assert node()(BLOCK=128).origin == "remote"


def test_a_local_hit_imports_no_client(no_server, python, scale_cu):
    python("-c", f"{BUILD}\nbuild()", JITCACHE_REMOTE="")
    clients = "{'obstore', 'dask', 'distributed'} & sys.modules.keys()"
    result = python("-c", f"{BUILD}\nimport sys; print(build().origin, *{clients})")
    assert (result.stdout, result.stderr) == ("disk\n", "")


DAMAGE = {
    "cut short": lambda own, other: own[:-1],
    "flipped": lambda own, other: own[:-100] + bytes([own[-100] ^ 1]) + own[-99:],
    "a web page": lambda own, other: b"<html>",
    "another key's": lambda own, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_one_warning_and_mends(damage, remote, node, caplog):
    sound = [node()(BLOCK=n) for n in (32, 64)]
    names = [remote_module._name(cubin.key) for cubin in sound]
    records = list(map(remote._files.read, names))
    for name, own, other in zip(names, records, records[::-1], strict=True):
        remote._files.write(name, DAMAGE[damage](own, other))
    for origin in ("compiled", "remote"):
        build = node()
        served = [build(BLOCK=n) for n in (32, 64)]
        assert [(it.origin, it.data) for it in served] == [(origin, it.data) for it in sound]
    (warning,) = warnings(caplog)
    assert "is damaged" in warning


def test_no_changed_or_missing_byte_is_served(folder):
    remote, cubin = Registry()._tiers.remote, sample(1)
    remote.put(cubin.key, cubin, 1.0)
    assert remote.get(cubin.key).cubin.data == cubin.data
    path = folder / remote_module._name(cubin.key)
    record = path.read_bytes()
    for at in [*range(64), *range(64, len(record), 97)]:
        for damaged in (record[:at], record[:at] + bytes([record[at] ^ 4]) + record[at + 1 :]):
            path.write_bytes(damaged)
            assert remote.get(cubin.key) is None


@pytest.fixture
def assert_survives(python, cli, scale_cu):
    """A process compiles with one warning, doctor names the cause, and nothing shows a secret."""

    def check(cause, prelude="", doctor=True):
        result = python("-c", prelude + THREE)
        assert result.stdout == "compiled compiled compiled\n"
        (shown,) = result.stderr.splitlines()
        assert cause in shown
        debug = "import logging; logging.basicConfig(level=0)\n"
        shown += python("-c", prelude + debug + THREE, JITCACHE_DIR="other").stderr
        if doctor:
            report = cli("doctor", expect=1)
            assert "problem remote" in report.stdout and cause in report.stdout
            shown += report.stdout + report.stderr + cli("stats").stdout
        assert "s3cret" not in shown and "key-id" not in shown

    return check


def test_a_folder_that_is_a_file(folder, assert_survives):
    folder.touch()
    assert_survives("Not a directory")


def test_a_read_only_folder_that_is_not_there(folder, setenv, assert_survives):
    setenv(JITCACHE_REMOTE_READ_ONLY=1)
    assert_survives("no such folder")
    assert not folder.exists()


def test_a_folder_that_hangs(folder, node, setenv, assert_survives):
    for block in (32, 64, 128):
        node()(BLOCK=block)
    for path in [*folder.glob("v1/*/*"), folder / "v1/probe"]:
        path.unlink(missing_ok=True)
        os.mkfifo(path)  # opening it never returns
    setenv(JITCACHE_REMOTE_TIMEOUT=0.2)
    assert_survives("no answer in 0.2 s")


def test_a_failing_remote_rests_and_comes_back(folder, monkeypatch):
    remote, cubin = Registry()._tiers.remote, sample(1)
    folder.touch()
    assert remote.get(cubin.key) is None
    folder.unlink()
    Registry()._tiers.remote.put(cubin.key, cubin, 1.0)
    now = remote_module.time.monotonic()
    monkeypatch.setattr(remote_module.time, "monotonic", lambda: now)
    assert remote.get(cubin.key) is None
    now += 61
    assert remote.get(cubin.key).cubin.data == cubin.data


def test_a_hung_folder_holds_one_thread(folder, monkeypatch):
    monkeypatch.setattr(remote_module, "_REST_SECONDS", 0)
    remote, key = Remote(str(folder), read_only=False, timeout=0.05), sample(1).key
    path = folder / remote_module._name(key)
    path.parent.mkdir(parents=True)
    os.mkfifo(path)
    before = set(threading.enumerate())
    assert [remote.get(key) for _ in range(3)] == [None] * 3
    (stuck,) = set(threading.enumerate()) - before
    path.write_bytes(b"")
    stuck.join()


def test_a_server_that_is_down(no_server, setenv, assert_survives):
    setenv(AWS_ENDPOINT_URL=os.environ["AWS_ENDPOINT_URL"].replace("//", "//user:s3cret@"))
    assert_survives("the connection was refused")


class Troubled(BaseHTTPRequestHandler):
    """Misbehaves as the bucket's name says."""

    def do_GET(self):
        body = f"<Error><Code>SlowDown</Code>{self.headers}</Error>".encode()
        with suppress(OSError):
            if self.path.startswith("/silent"):
                self.rfile.read()
                return
            trickles = self.path.startswith("/trickling")
            self.send_response(200 if trickles else 503)
            self.send_header("Content-Length", 10**6 if trickles else len(body))
            self.end_headers()
            self.wfile.write(body)
            while trickles and not self.server.closing.wait(0.05):
                self.wfile.write(b".")

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "timeout", "cause"),
    [("silent", 0.5, "no answer"), ("trickling", 0.5, "no answer"), ("echoing", 120, "answered")],
)
def test_a_server_in_trouble(name, timeout, cause, no_server, setenv, assert_survives):
    with ThreadingHTTPServer(("127.0.0.1", 0), Troubled) as server:
        server.closing = threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        setenv(AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.server_port}")
        setenv(JITCACHE_REMOTE=f"s3://{name}", JITCACHE_REMOTE_TIMEOUT=timeout)
        setenv(AWS_SESSION_TOKEN="token-s3cret")
        try:
            assert_survives(cause)
        finally:
            server.closing.set()
            server.shutdown()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong-s3cret"}, "SignatureDoesNotMatch"),
        ({"AWS_ACCESS_KEY_ID": "writer-key-id\n"}, "AWS_ACCESS_KEY_ID holds a space"),
        ({"JITCACHE_REMOTE": "s3://absent", "JITCACHE_REMOTE_READ_ONLY": 1}, "NoSuchBucket"),
        (READER, "AccessDenied"),
    ],
)
def test_a_server_that_refuses(settings, cause, bucket, setenv, assert_survives):
    setenv(**settings)
    assert_survives(cause)


def test_a_refused_write_does_not_stop_reads(bucket, node, setenv, caplog):
    node()()
    setenv(**READER)
    build = node()
    assert [build(BLOCK=n).origin for n in (64, 32)] == ["compiled", "remote"]
    assert "cannot be written" in warnings(caplog)[0]


def test_without_obstore(setenv, assert_survives):
    setenv(JITCACHE_REMOTE=f"s3://{BUCKET}")
    assert_survives("the s3 extra", "import sys; sys.modules['obstore'] = None\n", doctor=False)


def test_doctor_on_a_sound_remote(remote, command):
    assert f"ok      remote    {remote.location}, read and written" in command("doctor")


@pytest.mark.parametrize(
    "location",
    [
        "s3://key:s3cret@bucket/prefix",
        "s3://key:s3/s3cret@bucket",
        "s3://bucket?secret=s3cret",
        "https://key:s3cret@127.0.0.1/bucket",
        "key:s3cret@bucket",
        "s3://",
    ],
)
def test_a_bad_location_is_refused_and_never_quoted(location, command, setenv):
    with pytest.raises(UsageError, match="JITCACHE_REMOTE is neither") as caught:
        Registry(remote=location)
    setenv(JITCACHE_REMOTE=location)
    assert (
        "s3cret" not in f"{caught.value}{command('doctor', expect=1)}{command('stats', expect=2)}"
    )


def test_spellings_of_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "a b"
    for spelling in (path, "a b/", Path("a b"), path.as_uri()):
        assert Registry(remote=spelling)._tiers.remote.location == str(path)

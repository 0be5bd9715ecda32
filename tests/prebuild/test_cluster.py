"""Prebuilding on a real Dask cluster, and on other executors."""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import jitcache
from jitcache import CompileError, Registry, UsageError
from jitcache.build import cluster as cluster_module
from jitcache.build import workers
from support.deployment import manifest, wait_for, workers_of

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
PRIVATE = ("unshare", "--map-root-user", "--mount", "sh", "-c")

PROJECT = """
archs = ["sm_90a"]
[[kernel]]
source = "src/k.cu"
entry = "k<{N}>"
include_dirs = ["inc", "absent"]
matrix = { N = [1, 2, 3, 4] }
"""
SOURCE = """#include <value.h>
#include "../near.h"
template <int N> __global__ void k(char* p) { *p = __FILE__[N] * VALUE + near(); }
"""


@pytest.fixture
def project(write):
    write("project/inc/value.h", b"\xef\xbb\xbf#define VALUE 3\r\n")
    write("project/near.h", "int near() { int unused; return __FILE__[1]; }\r\n")
    write("project/src/k.cu", SOURCE)
    return write("project/k.toml", PROJECT)


@pytest.fixture
def local_bundle(tmp_path):
    def build(path):
        jitcache.prebuild(path, bundle=tmp_path / "local", registry=Registry(tmp_path / "own"))
        return (tmp_path / "local").read_bytes()

    return build


class Cluster:
    def __init__(self, spawn, folder):
        self._spawn, self._folder = spawn, folder
        self._quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        file = folder / "scheduler.json"
        command = ("scheduler", "--port", 0, "--scheduler-file", file, *LOOPBACK)
        (folder / "bare").mkdir()
        (folder / "bare/jitcache.py").write_text("raise ImportError('No module named jitcache')")
        self.no_jitcache = {"PYTHONPATH": os.pathsep.join([str(folder / "bare"), *sys.path])}
        env = {"TMPDIR": folder, **self.no_jitcache}
        self.scheduler = spawn("-m", "dask", *command, popen=self._quiet, **env)
        wait_for(lambda: file.exists() and file.read_text().rstrip().endswith("\n}"))
        self.address = json.loads(file.read_text())["address"]

    def add_worker(self, before=(), **env):
        from distributed import Client

        command = ("-m", "dask", "worker", self.address, "--nthreads=1", "--no-nanny", *LOOPBACK)
        launch = f"import os; os.execvp({before[0]!r}, {[*before, *command]})" if before else ""
        with Client(self.address, set_as_default=False) as client:
            count = len(client.nthreads())
            arguments = ("-c", launch) if before else command
            worker = self._spawn(*arguments, popen=self._quiet, TMPDIR=self._folder, **env)
            wait_for(lambda: len(client.nthreads()) > count)
        return worker


@pytest.fixture
def cluster(spawn, tmp_path):
    pytest.importorskip("distributed")
    return Cluster(spawn, tmp_path)


@pytest.fixture
def start_build(cluster, spawn, tmp_path):
    """Starts `prebuild --scheduler`, and returns what waits for its counts, warnings and bundle."""

    def start(path, **env):
        options = ("--scheduler", cluster.address, "--bundle", "fleet", "--json")
        process = spawn("-m", "jitcache", "prebuild", path, *options, **env)

        def finish():
            stdout, stderr = process.communicate(timeout=300)
            assert process.returncode == 0, stderr
            report = json.loads(stdout)
            counts = report["compiled"], report["by_cluster"]
            return counts, stderr, (tmp_path / "fleet").read_bytes()

        return finish

    return start


def test_workers_that_cannot_see_the_files_build_the_same_bundle(
    cluster, start_build, project, local_bundle, tmp_path
):
    hide = f"mount -t tmpfs none {project.parent} && mount -t tmpfs none {tmp_path / 'cache'}"
    (tmp_path / "cache").mkdir()
    if not shutil.which("unshare") or subprocess.run([*PRIVATE, hide]).returncode:
        pytest.skip("a folder cannot be hidden from a process here")
    project.write_text(PROJECT + '[[op]]\nname = "helix_merge"\nmatrix = { dtype = "float16" }')
    expected = local_bundle(project)
    count = len(jitcache.prebuild(project, registry=Registry(tmp_path / "own")))
    for _ in range(2):
        cluster.add_worker([*PRIVATE, f'{hide} && exec "$0" "$@"', sys.executable])
    assert start_build(project)() == ((count, count), "", expected)
    assert start_build(project)() == ((0, 0), "", expected)


def stopped_in_a_compile(worker):
    """Stop the worker at a moment when it has a compiler process, and so an unfinished task."""
    if workers_of(worker.pid):
        worker.send_signal(signal.SIGSTOP)
        if workers_of(worker.pid):
            return True
        worker.send_signal(signal.SIGCONT)
    return False


@pytest.fixture
def slow_project(project, write):
    write("project/src/k.cu", f"#include <cuda_fp8.h>\n#include <mma.h>\n{SOURCE}")
    return project


def test_a_killed_worker_loses_nothing(cluster, start_build, slow_project, local_bundle):
    doomed = cluster.add_worker()
    finish = start_build(slow_project)
    wait_for(lambda: stopped_in_a_compile(doomed))
    cluster.add_worker()
    doomed.kill()
    counts, _, bundle = finish()
    assert (counts, bundle) == ((4, 4), local_bundle(slow_project))


def test_a_killed_scheduler_loses_nothing(cluster, start_build, slow_project, local_bundle):
    worker = cluster.add_worker()
    finish = start_build(slow_project, DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT="5s")
    wait_for(lambda: stopped_in_a_compile(worker))
    cluster.scheduler.kill()
    (compiled, by_cluster), stderr, bundle = finish()
    assert by_cluster < compiled == 4 and bundle == local_bundle(slow_project)
    assert "run here instead" in stderr


def test_a_worker_with_another_compiler_is_detected(
    cluster, start_build, project, local_bundle, tmp_path
):
    toolchain = Registry()._tiers.toolchain
    major, other = toolchain.version[0], tmp_path / "other"
    wheel = "nvidia_cuda_nvrtc" + "_cu12" * (major == 12)
    (other / f"{wheel}-{major}.99.1.dist-info").mkdir(parents=True)
    (other / "nvidia").symlink_to(Path(toolchain.library).parents[2])
    cluster.add_worker(PYTHONPATH=os.pathsep.join([str(other), *sys.path]))
    counts, stderr, bundle = start_build(project)()
    assert (counts, bundle) == ((4, 0), local_bundle(project))
    (warning,) = stderr.splitlines()
    assert f"it has NVRTC {major}.99.1" in warning and toolchain.description in warning


def test_a_worker_without_jitcache(cluster, start_build, project, local_bundle):
    worker = cluster.add_worker(**cluster.no_jitcache)
    counts, stderr, bundle = start_build(project)()
    assert (counts, bundle) == ((4, 0), local_bundle(project))
    assert stderr.count("No module named jitcache") == 1 and worker.poll() is None


def test_a_cluster_with_no_worker(cluster, command, project, monkeypatch, caplog):
    monkeypatch.setattr(cluster_module, "_EMPTY_SECONDS", 0)
    report = command("prebuild", project, "--scheduler", cluster.address, "--json")
    assert (report["compiled"], report["by_cluster"]) == (4, 0)
    assert "has had no worker" in caplog.text


def test_a_scheduler_that_is_not_there(cli, project):
    pytest.importorskip("distributed")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        quick = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1s"}
        result = cli("prebuild", project, "--scheduler", address, expect=1, **quick)
    assert result.stderr.startswith(f"error: cannot reach a Dask scheduler at {address}")
    for address in ("", "tcp://127.0.0.1:port", "pigeon://127.0.0.1:1"):
        assert "is not like" in cli("prebuild", project, "--scheduler", address, expect=2).stderr


def test_wrong_use(command, project, monkeypatch):
    arguments = ("prebuild", project, "--scheduler", "tcp://127.0.0.1:0")
    assert "takes no --scheduler" in command(*arguments, "--check", expect=2)
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "[dask]" in command(*arguments, expect=2)
    with pytest.raises(UsageError, match="get_executor"):
        jitcache.prebuild(project, executor=object())
    with pytest.raises(UsageError, match="would replace the input"):
        jitcache.prebuild(project, bundle=project)


class Watched(ThreadPoolExecutor):
    def __init__(self):
        super().__init__(2)
        self.futures = []

    def submit(self, *call):
        self.futures.append(super().submit(*call))
        return self.futures[-1]

    @property
    def delivered(self):
        return sum(future.result() is not None for future in self.futures)


@pytest.fixture
def assert_same_bundle(project, local_bundle, new_registry, tmp_path):
    def check(executor, **settings):
        bundle, registry = tmp_path / "fleet", new_registry(**settings)
        with executor:
            cubins = jitcache.prebuild(project, bundle=bundle, executor=executor, registry=registry)
        assert [cubin.origin for cubin in cubins] == ["compiled"] * 4
        assert bundle.read_bytes() == local_bundle(project)

    return check


def process_pool():
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


def test_a_process_pool(assert_same_bundle, caplog):
    assert_same_bundle(process_pool())
    assert not caplog.text


def test_more_variants_than_may_be_in_flight(assert_same_bundle, monkeypatch):
    monkeypatch.setattr(workers, "_IN_FLIGHT", 3)
    assert_same_bundle(executor := Watched())
    assert executor.delivered == 4


def test_a_broken_pool(assert_same_bundle, caplog):
    pool = process_pool()
    assert pool.submit(os._exit, 1).exception()
    assert_same_bundle(pool)
    assert caplog.text.count("the workers take no more") == 1


def test_workers_that_never_answer(project, new_registry, monkeypatch, caplog):
    futures = []

    class Silent(Executor):
        def submit(self, *_):
            futures.append(Future())
            return futures[-1]

    registry = new_registry()
    monkeypatch.setattr(workers, "_TRAVEL_SECONDS", 0.1 - registry._limits.seconds)
    assert len(jitcache.prebuild(project, executor=Silent(), registry=registry)) == 4
    assert "no worker has answered" in caplog.text
    assert [future.cancelled() for future in futures] == [True] * 4


@pytest.mark.parametrize("how", ["macro", "probe", "absolute", "link", "shadow"])
def test_a_parcel_that_lacks_a_file_gives_no_wrong_cubin(
    how, project, write, assert_same_bundle, caplog
):
    extra = write("project/src/extra.h", "#define EXTRA 1")
    write("elsewhere/deep/inner.h", '#include "../outer.h"')
    write("elsewhere/outer.h", "#define EXTRA 1")
    (project.parent / "src/link").symlink_to(project.parent.parent / "elsewhere/deep")
    start = {
        "macro": '#define H "extra.h"\n#include H',
        "probe": '#define H "extra.h"\n#if __has_include(H)\n#define EXTRA 1\n#endif',
        "absolute": f'#include "{extra}"',
        "link": '#include "link/inner.h"',
        "shadow": "#include <cuda_fp16.h>",
    }.get(how, "")
    default = "#ifndef EXTRA\n#define EXTRA 2\n#endif"
    write("project/src/k.cu", f"{start}\n{default}\n{SOURCE.replace('VALUE', 'VALUE * EXTRA')}")
    if how == "shadow":
        write("project/inc/vector_functions.h", "")
    assert_same_bundle(executor := Watched())
    assert len(executor.futures) == 4 and not caplog.text


def test_line_info_travels(project, assert_same_bundle):
    project.write_text(PROJECT + 'options = "-lineinfo"')
    assert_same_bundle(executor := Watched())
    assert executor.delivered == 4


def test_a_failure_names_the_callers_file_and_keeps_the_rest(
    project, write, new_registry, tmp_path
):
    source = write("project/src/k.cu", SOURCE.replace("{ *p", "{ static_assert(N != 2); *p"))
    with Watched() as executor, pytest.raises(CompileError, match="1 of 4 variants") as caught:
        jitcache.prebuild(
            project, bundle=tmp_path / "b", executor=executor, registry=new_registry()
        )
    assert f"k(N=2) for sm_90a from {source}" in str(caught.value)
    assert executor.delivered == 3
    assert Registry(bundles=tmp_path / "b").lookup("k", arch="sm_90a", N=4).cubin.origin == "bundle"


def test_the_workers_builds_reach_the_remote(write, scale_cu, tmp_path):
    def build(node, blocks):
        registry = Registry(tmp_path / node, remote=tmp_path / "shared", remote_timeout=120)
        with Watched() as executor:
            path = write("k.toml", manifest(blocks))
            cubins = jitcache.prebuild([path], archs="8.0", executor=executor, registry=registry)
        return [cubin.origin for cubin in cubins], executor.delivered

    assert build("one", [32]) == (["compiled"], 1)
    assert build("two", [32, 64]) == (["remote", "compiled"], 1)


def test_a_frozen_registry_hands_nothing_out(project, new_registry):
    with Watched() as executor, pytest.raises(CompileError, match="never compiles"):
        jitcache.prebuild(project, executor=executor, registry=new_registry(frozen=True))
    assert not executor.futures

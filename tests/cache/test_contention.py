"""Many want one variant, builders die or hang, and processes fork."""

import os
import signal
import sqlite3
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from jitcache import CompileError, Kernel
from jitcache.store.bundle import Bundle
from jitcache.store.usage import UsageLog
from support.deployment import (
    BUILD,
    ENDLESS,
    PARAMS,
    SCALE,
    is_gone,
    manifest,
    wait_for,
    workers_of,
)

# Stands in for a long compile: says so, and goes on when a line comes.
SLOW_BUILDER = f"""{BUILD}
from jitcache.compiler import nvrtc
import os, sys
run_worker = nvrtc.run_worker
def slow(*args):
    if "fork" in sys.argv and not os.fork():
        sys.stdin.readline()
        os._exit(0)
    print("building", flush=True)
    sys.stdin.readline()
    return run_worker(*args)
nvrtc.run_worker = slow
build()
"""
WAITER = f"""{BUILD}
from jitcache import locks
import time, types
def announce(seconds):
    print("waiting", flush=True)
    locks.time = time
locks.time = types.SimpleNamespace(monotonic=time.monotonic, sleep=announce)
print(build().origin)
"""
HANG = f"import jitcache; jitcache.Kernel.from_source({ENDLESS!r}, 'k').compile(arch='sm_80')"


def test_32_processes_compile_once(spawn, scale_cu, command):
    script = f"{BUILD}\nprint(flush=True); input(); cubin = build(); print(cubin.origin, cubin.key)"
    ranks = [spawn("-c", script) for _ in range(32)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    outputs = [rank.communicate() for rank in ranks]
    assert {stderr for _, stderr in outputs} == {""}
    origins, keys = zip(*(stdout.split() for stdout, _ in outputs), strict=True)
    assert Counter(origins) == {"compiled": 1, "disk": 31} and len(set(keys)) == 1
    stats = command("stats", "--json")
    assert (stats["compiles"], stats["hits"]["disk"]) == (1, 31)


def test_many_processes_create_one_database(spawn):
    script = """
from pathlib import Path
from jitcache.store.database import Database
while folder := input():
    with Database(Path(folder).resolve(), read_only=False).transaction() as cache:
        cache.set("key", b"value")
    print("stored", flush=True)
"""
    ranks = [spawn("-c", script) for _ in range(12)]
    for attempt in range(30):
        for rank in ranks:
            print(attempt, file=rank.stdin, flush=True)
        assert [rank.stdout.readline() for rank in ranks] == ["stored\n"] * len(ranks)


@pytest.mark.parametrize("sharing", ["a registry", "a cache", "a registry with no cache"])
def test_32_threads_compile_once(sharing, scale_cu, new_registry, write):
    if sharing.endswith("no cache"):
        write("cache", "a file where the folder should be")
    shared, barrier = new_registry(), threading.Barrier(32)

    def build(_):
        kernel = Kernel(
            scale_cu, SCALE, registry=new_registry() if sharing == "a cache" else shared
        )
        barrier.wait()
        return kernel.compile(**PARAMS).origin

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(build, range(32))).count("compiled") == 1
    logged = UsageLog(shared.dir).read().stats()
    assert logged.compiles + sum(logged.hits.values()) == (0 if "no cache" in sharing else 32)


@pytest.mark.parametrize("argument", ["alone", "fork"])
def test_a_waiter_takes_over_from_a_killed_builder(argument, spawn, scale_cu):
    builder = spawn("-c", SLOW_BUILDER, argument)
    assert builder.stdout.readline() == "building\n"
    waiter = spawn("-c", WAITER, JITCACHE_COMPILE_TIMEOUT=10_000)  # it never gives up waiting
    assert waiter.stdout.readline() == "waiting\n"
    builder.kill()
    assert waiter.communicate(timeout=120) == ("compiled\n", "")


def test_a_waiter_gives_up_on_a_stuck_builder(spawn, python, scale_cu):
    assert spawn("-c", SLOW_BUILDER).stdout.readline() == "building\n"
    impatient = "from jitcache.cache import registry; registry._STORE_SECONDS = -299.9\n"
    result = python("-c", impatient + WAITER)
    assert result.stdout.endswith("compiled\n") and result.stderr.count("has held its lock") == 1


def test_a_stuck_transaction_is_one_warning(scale_cu, new_registry, tmp_path, monkeypatch, caplog):
    Kernel(scale_cu, SCALE, registry=new_registry()).compile(**PARAMS)
    monkeypatch.setattr("jitcache.store.database.PATIENCE", 0.05)
    stuck = sqlite3.connect(tmp_path / "cache/cache.db", isolation_level=None)
    stuck.execute("BEGIN IMMEDIATE")
    kernel = Kernel(scale_cu, SCALE, registry=new_registry())
    assert {kernel.compile(**PARAMS | {"BLOCK": n}).origin for n in (1, 2)} == {"compiled"}
    assert len(caplog.messages) == 1 and "locked" in caplog.text


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_forking_after_use(method, python, write, scale_cu):
    script = f"""{BUILD}
import multiprocessing, threading
def origins(block):
    return build().origin, build(BLOCK=block).origin
if __name__ == "__main__":
    build()
    busy = threading.Thread(target=lambda: [build(BLOCK=n) for n in range(100, 110)])
    busy.start()
    with multiprocessing.get_context("{method}").Pool(2, maxtasksperchild=1) as pool:
        assert all(new == "compiled" for _, new in pool.map(origins, range(1, 5), 1))
    busy.join()
    print(*(build(BLOCK=n).origin for n in range(1, 5)), jitcache.stats().compiles)
"""
    result = python("-W", "ignore", write("forks.py", script))
    assert (result.stdout, result.stderr) == ("disk disk disk disk 11\n", "")


def test_a_child_gets_the_variant_that_its_parent_was_compiling(python, scale_cu):
    script = f"""{BUILD}
import os, threading
from jitcache.compiler import nvrtc
run_worker, started, forked = nvrtc.run_worker, threading.Event(), threading.Event()
nvrtc.run_worker = lambda *args: (started.set(), forked.wait(), run_worker(*args))[-1]
threading.Thread(target=build).start()
started.wait()
if not os.fork():
    print(build().origin, flush=True)
    os._exit(0)
forked.set()
os.wait()
"""
    assert python("-c", script).stdout == "disk\n"


def test_a_compile_that_eats_memory_is_stopped(new_registry, nvrtc):
    source = "__device__ int big[200000000] = {1};\n__global__ void k(int* p) { *p = big[*p]; }"
    registry = new_registry(compile_memory="200MiB", nvrtc=nvrtc)
    with pytest.raises(CompileError, match="limit of 200 MiB; JITCACHE_COMPILE_MEMORY"):
        Kernel.from_source(source, "k", registry=registry).compile(arch="sm_80")
    assert registry.stats().failures == 1


def test_a_compiler_that_crashes_is_an_error(spawn):
    process = spawn("-c", HANG)
    os.kill(wait_for(lambda: workers_of(process.pid))[0], signal.SIGSEGV)
    assert "k() for sm_80: the compiler crashed: Segmentation fault" in process.communicate()[1]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("caller", ["library", "thread", "prebuild"])
def test_stopping_leaves_no_worker_and_the_old_bundle(caller, how, spawn, write, command, scale_cu):
    command("prebuild", write("old.toml", manifest()), "--bundle", "k.bundle")
    write("k.cu", ENDLESS)
    write("k.toml", 'archs = [80, 86, 89]\n[[kernel]]\nsource = "k.cu"\nentry = "k"')
    prebuild = ("-m", "jitcache", "prebuild", "k.toml", "--bundle", "k.bundle", "-j2")
    terminal = {"process_group": 0, "preexec_fn": lambda: signal.signal(2, signal.SIG_DFL)}
    threaded = f"import threading; threading.Thread(target=exec, args=[{HANG!r}]).start(); input()"
    arguments = {"library": ("-c", HANG), "thread": ("-c", threaded), "prebuild": prebuild}
    process = spawn(*arguments[caller], popen=terminal)
    wait_for(lambda: len(workers_of(process.pid)) == (2 if caller == "prebuild" else 1))
    workers = workers_of(process.pid)
    os.killpg(process.pid, how)
    assert process.wait(timeout=120) in (-how, 128 + how)
    wait_for(lambda: all(map(is_gone, workers)))
    assert len(list(Bundle("k.bundle"))) == 2


def test_a_writer_killed_halfway_leaves_the_old_bundle(python, write, command, scale_cu, tmp_path):
    command("prebuild", write("k.toml", manifest()), "--bundle", "out/k.bundle")
    before = (tmp_path / "out/k.bundle").read_bytes()
    script = (
        "import os, jitcache.cli; os.fsync = lambda _: os.kill(os.getpid(), 9); jitcache.cli.app()"
    )
    python(
        "-c", script, "prebuild", "k.toml", "--arch", "80", "--bundle", "out/k.bundle", expect=-9
    )
    assert (tmp_path / "out/k.bundle").read_bytes() == before and len(os.listdir("out")) == 2
    command("prebuild", "k.toml", "--bundle", "out/k.bundle")
    assert os.listdir("out") == ["k.bundle"]

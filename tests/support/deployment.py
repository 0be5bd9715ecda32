"""What the tests of caches, bundles and faults have in common."""

import os
import tempfile
import time
from functools import cache
from pathlib import Path

from jitcache import Kernel, Registry
from jitcache.variant import digest

SCALE = "scale<{T}, {BLOCK}>"
PARAMS = {"arch": "sm_90a", "T": "float", "BLOCK": 32}
TABLE = f'[[kernel]]\nsource = "scale.cu"\nentry = "{SCALE}"\n'

BUILD = f"""
import jitcache
kernel = jitcache.Kernel("scale.cu", "{SCALE}")
def build(**params):
    return kernel.compile(**{PARAMS} | params)
"""
"""The start of a script that compiles `scale_cu`."""

ENDLESS = """
template <int N, class T> struct Tree : Tree<N - 1, T*>, Tree<N - 1, T[1]> {};
template <class T> struct Tree<0, T> {};
__global__ void k() { Tree<40, int> tree; }
"""


def manifest(blocks=(32, 64), archs=("sm_90a",), more=""):
    return (
        f'archs = {list(archs)}\n{TABLE}matrix = {{ T = "float", BLOCK = {list(blocks)} }}\n{more}'
    )


@cache
def _real_cubin():
    with tempfile.TemporaryDirectory() as folder:  # not in the cache of the test that comes first
        source = "template <int N> __global__ void k() {}"
        registry = Registry(folder, bundles=(), remote="")
        kernel = Kernel.from_source(source, "k<{N}>", registry=registry)
        return kernel.compile(arch="sm_80", N=0)


def sample(number, **fields):
    """A cubin to store, for tests that need more of them than is worth compiling."""
    key = digest(number, fields)
    made = _real_cubin()._replace(params={"N": number}, key=key, request=digest(key))
    return made._replace(**{"data": made.data + key.encode(), "origin": "disk", **fields})


def wait_for(condition):
    """Return the condition's first true value. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


def _status(pid):
    """Return a process's state, parent and command line."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return state, int(parent), Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return "X", 0, b""


def workers_of(parent):
    statuses = {int(pid): _status(pid) for pid in os.listdir("/proc") if pid.isdigit()}
    return [
        pid for pid, (_, up, line) in statuses.items() if up == parent and b"worker.main" in line
    ]


def is_gone(pid):
    return _status(pid)[0] in "ZX"


def files_under(folder):
    """Return enough of each file and folder to show any write."""
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}

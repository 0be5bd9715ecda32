import json
import os
import subprocess
import sys
from functools import cache

import pytest
from typer.testing import CliRunner

import jitcache
from jitcache.cli import app
from jitcache.compiler.toolchain import find_toolchain
from support import ROOT


@cache
def why_no_gpu():
    import torch

    if not torch.cuda.is_available():
        return "needs a GPU, and torch sees none"
    return None if torch.cuda.get_device_capability()[0] == 9 else "needs a Hopper GPU"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and why_no_gpu():
            item.add_marker(pytest.mark.skip(reason=why_no_gpu()))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's cache, and the user's settings out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - {"JITCACHE_NVRTC"}:
            if name.startswith("JITCACHE_"):
                patch.delenv(name)
        patch.setenv("JITCACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(params=[12, 13], ids=["nvrtc12", "nvrtc13"])
def nvrtc(request):
    try:
        find_toolchain(request.param)
    except jitcache.ToolchainError as error:
        pytest.skip(str(error))
    return request.param


@pytest.fixture
def new_registry(tmp_path):
    """Makes registries that share a fresh disk cache, as the processes of one machine do."""
    return lambda **settings: jitcache.Registry(tmp_path / "cache", **settings)


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def spawn(tmp_path):
    """Starts Python in a new process, in the test's folder and with its fresh disk cache."""
    processes = []

    def start(*args, popen=(), **env):
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": paths, "JITCACHE_DIR": tmp_path / "cache", **env}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(
            subprocess.Popen(
                [sys.executable, *map(str, args)],
                env={name: str(value) for name, value in env.items()},
                text=True,
                **{"cwd": tmp_path, **pipes, **dict(popen)},
            )
        )
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def python(spawn):
    """Like `spawn`, and waits for the exit code that is expected."""

    def run(*args, expect=0, **keywords):
        process = spawn(*args, **keywords)
        stdout, stderr = process.communicate(timeout=300)
        assert process.returncode == expect, stdout + stderr
        return subprocess.CompletedProcess(args, expect, stdout, stderr)

    return run


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command line in this process, which is quicker. `--json` output is parsed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JITCACHE_DIR", str(tmp_path / "cache"))

    def run(*args, expect=0):
        result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
        assert result.exit_code == expect, result.output
        return json.loads(result.stdout) if "--json" in args else result.output

    return run


@pytest.fixture
def cli(python):
    return lambda *args, **keywords: python("-m", "jitcache", *args, **keywords)


@pytest.fixture
def as_ampere(monkeypatch):
    """Decode runs the code that sm_80 would: cp.async, less shared memory, no e4m3 instructions."""
    from jitcache.ops.attention.decode import config

    for name in ("ATTENTION", "APPEND"):
        kernel = getattr(config, name)
        it = kernel.template
        keywords = {"name": it.name, "constants": it.constants, "defines": {"JC_ARCH": 800}}
        monkeypatch.setattr(config, name, type(kernel)(it.path, it.entry, kernel.archs, **keywords))
    monkeypatch.setattr("jitcache.cache.registry._default", jitcache.Registry())  # so no plan holds


@pytest.fixture
def fake_gpu(monkeypatch):
    """CPU tensors pose as a GPU's, and launches are listed instead of run."""
    from support.fake_gpu import FakeGpu

    with FakeGpu().installed(monkeypatch) as gpu:
        yield gpu


@pytest.fixture
def scale_cu(write):
    return write("scale.cu", (ROOT / "examples/scale.cu").read_text())

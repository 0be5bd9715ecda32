import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import jitcache
from jitcache.compiler.toolchain import find_toolchain

ROOT = Path(__file__).parent.parent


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
def python(tmp_path):
    """Runs Python in a new process, in the test's folder and with its fresh disk cache."""

    def run(*args, expect=0, **env):
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": paths, "JITCACHE_DIR": tmp_path / "cache", **env}
        result = subprocess.run(
            [sys.executable, *map(str, args)],
            env={name: str(value) for name, value in env.items()},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == expect, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def cli(python):
    return lambda *args, **keywords: python("-m", "jitcache", *args, **keywords)


@pytest.fixture
def scale_cu(write):
    return write("scale.cu", (ROOT / "examples/scale.cu").read_text())

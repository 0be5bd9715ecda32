"""What the tests of linked modules share."""

import pytest

from jitcache import ToolchainError
from jitcache.compiler.toolchain import find_toolchain, with_linker
from jitcache.compiler.worker import main as worker
from jitcache.settings import environment


def need_linker(major=None):
    """Skip unless the toolchain has nvJitLink, and return it."""
    try:
        return with_linker(find_toolchain(major or int(environment("JITCACHE_NVRTC") or 0) or None))
    except ToolchainError as error:
        pytest.skip(str(error))


def precompiled(text, suffix, arch="sm_90a"):
    """Return what another build system would hand over: a .cubin, .ltoir or .ptx file."""
    toolchain = need_linker()
    options = [f"-arch={arch}", "-rdc=true", *["-dlto"] * (suffix == ".ltoir")]
    options += ["--no-cache"] * (toolchain.version >= (12, 9))
    job = {"filename": "lib.cu", "options": options, "expressions": []}
    result = worker._compile(worker._load(toolchain.library), text.encode(), job)
    return result["ptx"].encode() if suffix == ".ptx" else bytes.fromhex(result["cubin"])

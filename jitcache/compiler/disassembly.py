"""Turns a cubin into SASS, with NVIDIA's nvdisasm."""

import os
import shutil
import subprocess
import sys
import tempfile

from ..errors import Error, ToolchainError


def disassemble(cubin: bytes) -> str:
    """Return the code, with the source's lines named if it was compiled with -lineinfo."""
    folders = [os.path.join(it, "nvidia/cu13/bin") for it in sys.path]
    folders += [*os.get_exec_path(), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    if not (program := shutil.which("nvdisasm", path=os.pathsep.join(folders))):
        raise ToolchainError("nvdisasm is not installed; run pip install nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [program, "--print-code", "--print-line-info", file.name]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Error(f"{program} cannot read the cubin: {done.stderr.strip()}")
    return done.stdout

"""Runs compile workers under limits, and stops them."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import CompileError
from ..locks import fork_safe_lock

_WORKER = str(Path(__file__).with_name("worker.py"))
_OUT_OF_MEMORY = re.compile(
    r"(?im)(error|fatal)\s*: (out of memory|memory allocation fail)|std::bad_alloc|^MemoryError"
    r"|failed to map segment|cannot map zero-fill pages|cannot allocate memory"
)

_starting = fork_safe_lock()  # a fork in the middle of Popen would keep the worker's pipes open
_running: set[subprocess.Popen[bytes]] = set()
os.register_at_fork(after_in_child=_running.clear)


class Limits(NamedTuple):
    seconds: float
    memory: int  # bytes


def run_worker(job: dict[str, Any], cwd: str, limits: Limits) -> tuple[dict[str, Any], str]:
    """Return the worker's result and what it printed on stderr."""
    with _start(cwd, limits) as worker:
        _running.add(worker)
        try:
            reply, printed = worker.communicate(json.dumps(job).encode() + b"\n", limits.seconds)
        except subprocess.TimeoutExpired:
            raise CompileError(
                f"the compiler was stopped after {limits.seconds:g} s; "
                "JITCACHE_COMPILE_TIMEOUT sets this limit"
            ) from None
        finally:
            worker.kill()
            worker.wait()
            _running.discard(worker)

    stderr = printed.decode(errors="surrogateescape")
    result = json.loads(reply) if reply and not worker.returncode else {}
    output = stderr + result.get("log", "")
    if "cubin" not in result and _OUT_OF_MEMORY.search(output):
        raise CompileError(
            f"the compiler ran out of memory under a limit of {limits.memory / 2**20:g} MiB; "
            "JITCACHE_COMPILE_MEMORY sets this limit",
            output,
        )
    if not result:
        raise CompileError(_cause_of_death(worker.returncode, stderr), stderr)
    return result, stderr


def stop_workers() -> None:
    """Kill every compile in progress; each raises CompileError in its own thread."""
    for worker in list(_running):
        worker.kill()


def _start(cwd: str, limits: Limits) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-I", "-S", _WORKER, str(os.getpid()), str(limits.memory)]
    pipe = subprocess.PIPE
    try:
        with _starting:
            return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=cwd)
    except OSError as error:
        raise CompileError(f"the compiler could not be started: {error}") from None


def _cause_of_death(code: int, stderr: str) -> str:
    if code == -signal.SIGKILL:
        return "the compiler was killed, perhaps because the machine ran out of memory"
    if code == -signal.SIGINT:
        return "the compiler was interrupted"
    if code < 0:
        return f"the compiler crashed: {signal.strsignal(-code)}"
    last_line = stderr.strip().rpartition("\n")[2]
    return f"the compiler exited with {code}: {last_line}"

"""Runs compile workers under limits, and stops them."""

import json
import os
import re
import signal
import subprocess
import sys
from typing import Any, NamedTuple

from ..errors import CompileError
from ..locks import fork_safe_lock

_WORKER = (
    f"import sys; sys.path.append({os.path.dirname(os.path.abspath(__file__))!a}); "
    "from worker.main import main; main()"
)
_MAX_WAIT_SECONDS = 2_000_000  # poll() takes milliseconds in an int
_INHERITED = ("LD_", "LANG", "LC_")  # to load Python, and to spell file names as the caller does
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


def run_worker(job: dict[str, Any], limits: Limits) -> dict[str, Any]:
    with _start(limits) as worker:
        _running.add(worker)
        try:
            seconds = min(limits.seconds, _MAX_WAIT_SECONDS)
            reply, printed = worker.communicate(json.dumps(job).encode() + b"\n", seconds)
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
    result: dict[str, Any] = json.loads(reply) if reply and not worker.returncode else {}
    output = stderr + result.get("log", "")
    if "cubin" not in result and _OUT_OF_MEMORY.search(output):
        raise CompileError(
            f"the compiler ran out of memory under a limit of {limits.memory / 2**20:g} MiB; "
            "JITCACHE_COMPILE_MEMORY sets this limit",
            output,
        )
    if not result:
        raise CompileError(_cause_of_death(worker.returncode, stderr), stderr)
    return result | {"printed": stderr}


def stop_workers() -> None:
    """Kill every compile in progress; each raises CompileError in its own thread."""
    for worker in list(_running):
        worker.kill()


def _start(limits: Limits) -> subprocess.Popen[bytes]:
    """The worker gets no variable and no folder of the caller's, which could steer NVRTC."""
    command = [sys.executable, "-I", "-S", "-c", _WORKER, str(os.getpid()), str(limits.memory)]
    needed = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
    environment, pipe = needed | {"TZ": "UTC"}, subprocess.PIPE
    try:
        with _starting:
            return subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, cwd="/", env=environment
            )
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

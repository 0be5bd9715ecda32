"""Runs compile workers, and stops them."""

import json
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from ..errors import CompileError

_WORKER = str(Path(__file__).with_name("worker.py"))
_running: set[subprocess.Popen[bytes]] = set()


def run_worker(job: dict[str, Any], cwd: str, timeout: float) -> tuple[dict[str, Any], str]:
    """Return the worker's result and what it printed on stderr."""
    command = [sys.executable, "-I", "-S", _WORKER]
    pipe = subprocess.PIPE
    try:
        worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=cwd)
    except OSError as error:
        raise CompileError(f"the compiler could not be started: {error}") from None
    with worker:
        _running.add(worker)
        try:
            reply, printed = worker.communicate(json.dumps(job).encode(), timeout)
        except subprocess.TimeoutExpired:
            raise CompileError(
                f"the compiler was stopped after {timeout:g} s; "
                "JITCACHE_COMPILE_TIMEOUT sets this limit"
            ) from None
        finally:
            worker.kill()
            _running.discard(worker)
    stderr = printed.decode(errors="surrogateescape")
    if worker.returncode < 0:
        raise CompileError(f"the compiler crashed: {signal.strsignal(-worker.returncode)}", stderr)
    if worker.returncode or not reply:
        last_line = stderr.strip().rpartition("\n")[2]
        raise CompileError(f"the compiler exited with {worker.returncode}: {last_line}", stderr)
    return json.loads(reply), stderr


def stop_workers() -> None:
    """Kill every compile in progress; each raises CompileError in its own thread."""
    for worker in list(_running):
        worker.kill()

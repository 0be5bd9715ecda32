"""A Dask cluster, as an executor."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import Error, UsageError

_log = logging.getLogger("jitcache")

_EMPTY_SECONDS = 30.0


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    client = _connect(address)
    executor, finished = client.get_executor(pure=False), threading.Event()
    threading.Thread(target=_stop_if_empty, args=(client, executor, finished), daemon=True).start()
    try:
        yield executor
    finally:
        finished.set()
        client.close()


def _connect(address: str) -> Any:
    try:
        from distributed import Client, comm
    except ImportError:
        advice = "run pip install '.[dask]' in a checkout of jitcache"
        raise UsageError(f"--scheduler needs Dask: {advice}") from None
    try:  # first, since a Client that fails on its address delays the exit by a minute
        if not all(comm.get_address_host_port(address)):
            raise ValueError("it needs a host and a port")
    except ValueError as error:
        raise UsageError(f"--scheduler {address!r} is not like tcp://HOST:8786: {error}") from None
    try:
        return Client(address, set_as_default=False)
    except Exception as error:
        raise Error(f"cannot reach a Dask scheduler at {address}: {error}") from None


def _stop_if_empty(client: Any, executor: Executor, finished: threading.Event) -> None:
    """Cancel the tasks, which Dask would keep for ever where it has no worker."""
    staffed = time.monotonic()
    with suppress(Exception):  # the scheduler is gone, which ends the tasks too
        while not finished.wait(1):
            if client.nthreads():
                staffed = time.monotonic()
            elif time.monotonic() - staffed > _EMPTY_SECONDS:
                _log.warning("the cluster has had no worker for %g s", _EMPTY_SECONDS)
                executor.shutdown(wait=False)
                return

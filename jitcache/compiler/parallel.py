"""Runs compiles side by side."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from ..errors import Error
from .process import stop_workers

In = TypeVar("In")
Out = TypeVar("Out")


def side_by_side(
    step: Callable[[In], Out], items: Sequence[In], threads: int | None = None
) -> Iterator[tuple[In, Out | Error]]:
    """Yield each item with its result as that arrives. By default there is a thread for each core.

    Each thread waits on a compiler process of its own, or on the remote. They are daemons, unlike a
    pool's, so that Ctrl-C never waits for one that is itself waiting for another process's compile.
    """
    waiting = deque(items)
    done: SimpleQueue[tuple[In, Out | Exception]] = SimpleQueue()

    def work() -> None:
        with suppress(IndexError):
            while True:
                item = waiting.popleft()
                try:
                    done.put((item, step(item)))
                except Exception as error:
                    done.put((item, error))

    try:
        for _ in items[: threads or len(os.sched_getaffinity(0))]:
            threading.Thread(target=work, daemon=True).start()
        for _ in items:
            item, result = done.get()
            if isinstance(result, Exception) and not isinstance(result, Error):
                raise result
            yield item, result
    except BaseException:
        waiting.clear()
        stop_workers()
        raise


def map_side_by_side(
    step: Callable[[In], Out], items: Sequence[In], threads: int | None = None
) -> list[Out | Error]:
    """Like `side_by_side`, but return the results in the order of the items."""
    results = dict(side_by_side(lambda it: step(items[it]), range(len(items)), threads))
    return [results[position] for position in range(len(items))]

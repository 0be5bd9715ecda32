"""Scratch memory for kernels whose blocks hand results to each other."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch

from ...runtime.driver import capture_id


class _Allocation(NamedTuple):
    capture: int | None
    addresses: tuple[int, int]
    tensors: tuple[torch.Tensor, torch.Tensor]


_of_call: ContextVar[list[_Allocation] | None] = ContextVar("scratch", default=None)


@contextmanager
def own_scratch() -> Iterator[None]:
    """Scratch that is allocated within this is freed at its end, except the default stream's.

    torch.compile warms up and captures in a memory pool where only the graph's results may remain.
    """
    token = _of_call.set([])
    try:
        yield
    finally:
        _of_call.reset(token)


class Scratch:
    """Some bytes, and counters that are zero between kernels.

    Only kernels that run in order may share these, so each stream has its own. So has each CUDA
    graph, which may be replayed on any stream: its scratch lives in the graph's memory pool, and
    a replay starts by zeroing the counters.
    """

    def __init__(self, device: int, size: int, counters: int) -> None:
        self._device, self._size, self._counters = device, size, counters
        self._of_streams: dict[int, _Allocation] = {}
        self._of_captures: dict[int, _Allocation] = {}  # each stream's latest

    def addresses(self, stream: int) -> tuple[int, int]:
        """Return where the bytes and the counters are for `stream`, which is the current one."""
        # The default stream cannot be captured, and torch answers sooner than the driver's binding.
        if not (stream and torch.cuda.is_current_stream_capturing()):
            return (self._of_streams.get(stream) or self._find(stream, None)).addresses
        return self._find(stream, capture_id(stream)).addresses

    def _find(self, stream: int, capture: int | None) -> _Allocation:
        allocations = self._of_streams if capture is None else self._of_captures
        found = allocations.get(stream)
        if found is None or found.capture != capture:
            memory = torch.empty(self._size, dtype=torch.uint8, device=self._device)
            zeros = torch.zeros(self._counters, dtype=torch.int32, device=self._device)
            addresses = (memory.data_ptr(), zeros.data_ptr())
            found = _Allocation(capture, addresses, (memory, zeros))
            if stream and (of_call := _of_call.get()) is not None:
                of_call.append(found)
            else:
                allocations[stream] = found
        return found


@cache
def shared_scratch(device: int, size: int, counters: int) -> Scratch:
    """Return the one Scratch of this size, whatever the batch that asks."""
    return Scratch(device, size, counters)

"""Scratch memory for kernels whose blocks hand results to each other."""

from typing import NamedTuple

import torch

from ..runtime.driver import capture_id


class _Scratch(NamedTuple):
    capture: int | None
    addresses: tuple[int, int]
    tensors: tuple[torch.Tensor, torch.Tensor]


_scratch: dict[tuple[int, int, bool, int, int], _Scratch] = {}


def scratch_for(device: int, stream: int, size: int, counters: int) -> tuple[int, int]:
    """Return the addresses of `size` bytes, and of counters that are zero between kernels.

    Only kernels that run in order may share these, so each stream has its own. So has each CUDA
    graph, which may be replayed on any stream: its scratch lives in the graph's memory pool, and
    a replay starts by zeroing the counters. `stream` must be the current one.
    """
    capturing = stream != 0 and torch._C._cuda_isCurrentStreamCapturing()
    capture = capture_id(stream) if capturing else None
    key = (device, stream, capturing, size, counters)
    found = _scratch.get(key)
    if found is None or found.capture != capture:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        zeros = torch.zeros(counters, dtype=torch.int32, device=device)
        addresses = (memory.data_ptr(), zeros.data_ptr())
        found = _scratch[key] = _Scratch(capture, addresses, (memory, zeros))
    return found.addresses

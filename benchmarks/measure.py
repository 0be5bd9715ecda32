"""How the benchmarks time things and print them."""

import gc
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from random import Random
from statistics import median
from typing import Any

Call = Callable[[], object]

ROTATED_BYTES = 200e6  # four times the L2 cache
GPU_ROUNDS = 31


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n## {title}\n")
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def span(lengths: Sequence[int]) -> str:
    return " to ".join(f"{n:,}" for n in sorted({min(lengths), max(lengths)}))


def require_gpu() -> str:
    """Return the GPU's name."""
    import torch

    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU, and torch sees none")
    return torch.cuda.get_device_name()


def release_gpu_memory() -> None:
    """Return what torch has cached to the driver, for the benchmarks that start other processes."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def require_agreement(ours: Any, theirs: Any, tolerance: float) -> None:
    """Guards against timing a peer that was called wrongly. Accuracy is for the tests."""
    ours, theirs = ours.float().flatten(), theirs.float().flatten()
    if not (difference := (ours - theirs).norm() / theirs.norm()) < tolerance:
        sys.exit(f"the two kernels disagree by {difference:.1%}")


def gpu_microseconds(contenders: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    """Replay each contender's calls from a CUDA graph, in turns. Return the median for one call.

    At the power limit a kernel inherits its clock from the one before, so the turns are shuffled.
    """
    import torch

    graphs = {name: torch.cuda.CUDAGraph() for name in contenders}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, calls in contenders.items():
            calls[0]()
            graphs[name].capture_begin()
            for call in calls:
                call()
            graphs[name].capture_end()
        for seed in range(GPU_ROUNDS):
            for name, graph in Random(seed).sample(list(graphs.items()), len(graphs)):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                graph.replay()  # keeps the GPU busy while the timed replay is enqueued
                start.record()
                graph.replay()
                end.record()
                end.synchronize()
                times[name].append(1000 * start.elapsed_time(end) / len(contenders[name]))
    return {name: median(values) for name, values in times.items()}


def host_microseconds(contenders: Mapping[str, Call], rounds: int = 101) -> dict[str, float]:
    """Time the host's side of each call."""
    return burst_microseconds({name: ([it] * 200).copy for name, it in contenders.items()}, rounds)


def burst_microseconds(
    contenders: Mapping[str, Callable[[], Sequence[Call]]], rounds: int
) -> dict[str, float]:
    """Take turns at the bursts that the contenders prepare, too short to fill the launch queue.

    Return the host's median time for one call.
    """
    import torch

    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, prepare in contenders.items():
            burst = prepare()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for call in burst:
                call()
            times[name].append(1e6 * (time.perf_counter() - start) / len(burst))
    return {name: median(values) for name, values in times.items()}


def in_new_process(function: Callable[..., object], *args: str, **env: str) -> str:
    """Call a module-level function in a fresh interpreter, and return its result as text."""
    name = function.__name__
    script = f"from {function.__module__} import {name}; print({name}(*{args!r}))"
    return run_python("-c", script, **env).splitlines()[-1]


def run_python(*args: str, **env: str) -> str:
    return subprocess.check_output([sys.executable, *args], env={**os.environ, **env}, text=True)

"""The autotuner on examples/autotune.py: its choice, its time beside Triton's, a frozen launch."""

import json
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import jitcache
from examples.autotune import RMS_NORM, specialize
from jitcache.tuning.candidates import describe_candidate

from .measure import (
    ROTATED_BYTES,
    gpu_microseconds,
    host_microseconds,
    in_new_process,
    print_table,
    require_agreement,
    require_gpu,
    run_python,
)

SHAPES = ((4096, 4096), (16384, 1024), (1024, 16384))
KERNEL = RMS_NORM._kernel


def operands(rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    x = torch.randn(rows, columns, dtype=torch.bfloat16, device="cuda")
    return torch.empty_like(x), x, torch.rand_like(x[0]), columns


def seconds_of(call: partial[None]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def tune(*args: torch.Tensor) -> None:
    specialize(args[1])(*args)


def exhaustive(rows: int, columns: int) -> dict[str, float]:
    """Time every candidate in another way than the tuner: in graphs, on more data than L2 holds."""
    copies = [operands(rows, columns) for _ in range(int(ROTATED_BYTES / (4 * rows * columns)) + 1)]
    contenders = {}
    for candidate in RMS_NORM._candidates:
        function = KERNEL.specialize(T=torch.bfloat16, **candidate)
        contenders[describe_candidate(candidate)] = [function.bind(*it, grid=rows) for it in copies]
    return gpu_microseconds(contenders)


def tritons_seconds() -> str:
    """Run in a new process, with an empty cache. The first shape includes the compiles."""
    import triton

    from .triton_rms_norm import rms_norm

    triton.runtime.driver.active.get_current_target()  # builds its own C extension, untimed
    taken = []
    for rows, columns in SHAPES:
        y, x, weight, _ = args = operands(rows, columns)
        taken.append(seconds_of(partial(rms_norm[rows,], *args)))
        require_agreement(y, torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6), 0.01)
    return json.dumps(taken)


def frozen_launches() -> str:
    """Run in a frozen process. The checked launch is the default's, with a constant grid."""
    tuned = specialize(operands(*SHAPES[0])[1])
    checked = KERNEL.specialize(T=torch.bfloat16, **RMS_NORM._candidates[0])
    y, x, weight, columns = operands(1, 256)
    times = host_microseconds({
        "checked": lambda: checked(y, x, weight, columns, grid=1, block=256),
        "tuned": lambda: tuned(y, x, weight, columns),
    })  # fmt: skip
    return json.dumps([describe_candidate(tuned.candidate), tuned.cubin.origin, times])


def main() -> dict[str, float]:
    gpu, rows, ours = require_gpu(), [], []
    with TemporaryDirectory() as name:
        folder = Path(name)
        record, bundle = str(folder / "run.jsonl"), str(folder / "bundle")
        jitcache.set_default_registry(jitcache.Registry(folder / "cache", remote="", record=record))
        for shape in SHAPES:
            args = operands(*shape)
            ours.append(seconds_of(partial(tune, *args)))
        jitcache.set_default_registry(jitcache.Registry(folder / "cache", remote="", record=""))
        for shape in SHAPES:
            chosen = describe_candidate(specialize(operands(*shape)[1]).candidate)
            times = exhaustive(*shape)
            default, best = next(iter(times.values())), min(times, key=times.__getitem__)
            figures = (f"{it:.2f}" for it in (default, times[chosen], times[best]))
            rows.append((shape, chosen, best, *figures, f"{times[chosen] / times[best]:.3f}x"))
        jitcache.set_default_registry(None)
        headings = ("Shape", "Chosen", "Best", "Default, us", "Chosen, us", "Best, us", "Cost")
        print_table(f"Autotuning RMSNorm over 24 candidates, {gpu}", headings, rows)

        no_gpu = {"CUDA_VISIBLE_DEVICES": "", "JITCACHE_DIR": str(folder / "builder")}
        run_python("-m", "jitcache", "prebuild", record, "--bundle", bundle, **no_gpu)
        frozen = {"JITCACHE_BUNDLE": bundle, "JITCACHE_FROZEN": "1", "JITCACHE_DIR": name}
        launched, origin, host = json.loads(in_new_process(frozen_launches, **frozen))
        if (launched, origin) != (rows[0][1], "bundle"):
            raise SystemExit(f"the frozen process launched {launched} from {origin}")
        costs = [(it, f"{us:.2f}", f"{us / host['checked']:.2f}x") for it, us in host.items()]
        print_table("Host cost in a frozen process", ("Launch", "us", "Cost"), costs)

        theirs = json.loads(
            in_new_process(tritons_seconds, TRITON_CACHE_DIR=str(folder / "triton"))
        )
    runs = ("first, with the compiles", "second", "third")
    taken = [(run, f"{a:.2f}", f"{b:.2f}") for run, a, b in zip(runs, ours, theirs, strict=True)]
    print_table("Seconds to tune 24 candidates", ("Shape", "jitcache", "Triton"), taken)
    return {"Autotuning from cold, beside Triton's": theirs[0] / ours[0]}

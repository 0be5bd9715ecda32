"""vLLM on Llama-3-8B's sizes with 8 layers: our attention beside its default backend.

`python -m benchmarks.engine --steps FILE` also writes each step as a line of JSON, whose `lengths`
are in the form that paged.py's rows take.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from .measure import print_table, require_gpu, span

CONFIG = Path(__file__).parent.parent / "examples/llama.json"
LAYERS, ROUNDS = 8, 3
BACKENDS = ("CUSTOM", "auto")
OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_num_batched_tokens": 2048,
    "max_num_seqs": 128,
    "enable_prefix_caching": False,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    "kv_cache_memory_bytes": 20 << 30,  # no request is preempted, and both engines fit in 80 GB
    "gpu_memory_utilization": 0.1,  # only checked to be free, since the cache's size is given
}

Lengths = list[tuple[int, int]]  # each request's queries, and its length with them


class Workload(NamedTuple):
    name: str
    requests: int
    prompt: tuple[int, int]  # the fewest and the most tokens
    new: tuple[int, int]


WARM_UP = Workload("Warm-up", 32, (200, 3000), (2, 20))
WORKLOADS = [
    Workload("Chat", 256, (200, 3000), (50, 400)),
    Workload("Long", 24, (8000, 24000), (200, 200)),
]


@cache
def engine(folder: str, backend: str) -> Any:
    """It lives as long as its process, which has no other."""
    from vllm import LLM

    return LLM(folder, attention_backend=backend, **OPTIONS)


def run(folder: str, backend: str, load: Workload, log: bool) -> tuple[float, list[Lengths]]:
    """Return the seconds that the workload took and, with `log`, its steps."""
    from vllm import SamplingParams

    llm, rng = engine(folder, backend), Random(0)
    lengths = [(rng.randint(*load.prompt), rng.randint(*load.new)) for _ in range(load.requests)]
    prompts = [{"prompt_token_ids": rng.choices(range(100), k=count)} for count, _ in lengths]
    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    sampling = [SamplingParams(max_tokens=new, **greedy) for _, new in lengths]

    scheduler, steps = llm.llm_engine.engine_core.engine_core.scheduler, []
    schedule = scheduler.schedule

    def schedule_and_log(*args: Any, **keywords: Any) -> Any:
        step = schedule(*args, **keywords)
        if queries := step.num_scheduled_tokens.items():  # which now count as computed
            steps.append([(n, scheduler.requests[it].num_computed_tokens) for it, n in queries])
        return step

    scheduler.schedule = schedule_and_log if log else schedule
    start = time.perf_counter()
    llm.generate(prompts, sampling, use_tqdm=False)
    seconds = time.perf_counter() - start
    scheduler.schedule = schedule
    return seconds, steps


def compare(folder: str, rounds: int, steps_file: Path | None) -> list[list[float]]:
    """Return each workload's best time on each backend. The two engines take turns."""
    times: list[list[float]] = []
    logged: dict[str, list[Lengths]] = {}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {it: stack.enter_context(ProcessPoolExecutor(1, spawn)) for it in BACKENDS}
        for started in [pools[it].submit(run, folder, it, WARM_UP, False) for it in BACKENDS]:
            started.result()
        for load in WORKLOADS:
            best = dict.fromkeys(BACKENDS, float("inf"))
            for backend in BACKENDS * rounds:
                turn = pools[backend].submit(run, folder, backend, load, bool(steps_file))
                seconds, logged[load.name] = turn.result()
                best[backend] = min(best[backend], seconds)
                print(f"{load.name}, {backend}: {seconds:.2f} s", flush=True)
            times.append(list(best.values()))
    if steps_file:
        lines = ({"workload": name, "lengths": it} for name in logged for it in logged[name])
        steps_file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return times


def main(rounds: int = ROUNDS, steps_file: Path | None = None) -> None:
    gpu = require_gpu()
    changes = {"num_hidden_layers": LAYERS, "architectures": ["LlamaForCausalLM"]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(json.loads(CONFIG.read_text()) | changes))
        times = compare(folder, rounds, steps_file)
    rows = []
    for load, (ours, default) in zip(WORKLOADS, times, strict=True):
        sizes = load.requests, span(load.prompt), span(load.new)
        rows.append((load.name, *sizes, f"{ours:.2f}", f"{default:.2f}", f"{default / ours:.3f}x"))
    headings = ("Workload", "Requests", "Prompt", "New tokens", "s", "vLLM's default", "Speed")
    print_table(f"A whole engine, {gpu}", headings, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="turns for each engine")
    parser.add_argument("--steps", type=Path, metavar="FILE", help="write the steps' shapes there")
    arguments = parser.parse_args()
    main(arguments.rounds, arguments.steps)

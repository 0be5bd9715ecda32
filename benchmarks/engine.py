"""vLLM on a few layers of Llama-3-8B, Qwen3-30B-A3B and DeepSeek-V3: our plugin and its defaults.

`python -m benchmarks.engine --steps FILE` also writes each step as a line of JSON, whose `lengths`
are in the form that paged.py's rows take.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from .measure import print_table, require_gpu, span

EXAMPLES = Path(__file__).parent.parent / "examples"
# What is changed in each example's config.
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 8},
    "qwen3_moe": {"architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 8},
    # One GPU's share of 8, of layers with experts, as all but 3 of the 61 are.
    "deepseek_v3": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "num_hidden_layers": 4,
        "first_k_dense_replace": 0,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "moe_intermediate_size": 256,
        "vocab_size": 16160,
    },
}
ROUNDS = 2
PARTS = ("attention", "experts")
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
Parts = tuple[str, ...]  # those of PARTS that run on our kernels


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
def engine(folder: str, parts: Parts) -> Any:
    """It lives as long as its process, which has no other."""
    os.environ["JITCACHE_VLLM_EXPERTS"] = str(int("experts" in parts))
    from vllm import LLM

    llm = LLM(folder, attention_backend="CUSTOM" if "attention" in parts else "auto", **OPTIONS)
    for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
        if experts := getattr(layer, "routed_experts", None):
            assert hasattr(experts.quant_method, "vllm_class") == ("experts" in parts)
    return llm


def run(folder: str, parts: Parts, load: Workload, log: bool) -> tuple[float, list[Lengths]]:
    """Return the seconds that the workload took and, with `log`, its steps."""
    from vllm import SamplingParams

    llm, rng = engine(folder, parts), Random(0)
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


def compare(folder: str, ours: Parts, rounds: int, steps_file: Path | None) -> list[list[float]]:
    """Return each workload's best time with our parts and without. The two engines take turns."""
    times: list[list[float]] = []
    logged: dict[str, list[Lengths]] = {}
    setups = (ours, ())
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {it: stack.enter_context(ProcessPoolExecutor(1, spawn)) for it in setups}
        for started in [pools[it].submit(run, folder, it, WARM_UP, False) for it in setups]:
            started.result()
        for load in WORKLOADS:
            best = dict.fromkeys(setups, float("inf"))
            for parts in setups * rounds:
                turn = pools[parts].submit(run, folder, parts, load, bool(steps_file))
                seconds, logged[load.name] = turn.result()
                best[parts] = min(best[parts], seconds)
                print(
                    f"{load.name}, {' and '.join(parts) or 'defaults'}: {seconds:.2f} s", flush=True
                )
            times.append(list(best.values()))
    if steps_file:
        lines = ({"workload": name, "lengths": it} for name in logged for it in logged[name])
        steps_file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return times


def main(
    rounds: int = ROUNDS,
    steps_file: Path | None = None,
    models: Sequence[str] = tuple(MODELS),
    ours: Parts = PARTS,
) -> None:
    gpu, rows = require_gpu(), []
    for model in models:
        config = json.loads((EXAMPLES / f"{model}.json").read_text())
        config |= MODELS[model]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            times = compare(folder, ours, rounds, steps_file)
        for load, (own, default) in zip(WORKLOADS, times, strict=True):
            sizes = load.requests, span(load.prompt), span(load.new)
            figures = f"{own:.2f}", f"{default:.2f}", f"{default / own:.3f}x"
            rows.append((model, load.name, *sizes, *figures))
    headings = ("Model", "Workload", "Requests", "Prompt", "New tokens", "s", "vLLM's default")
    print_table(f"A whole engine, {gpu}", (*headings, "Speed"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="turns for each engine")
    parser.add_argument("--steps", type=Path, metavar="FILE", help="write the steps' shapes there")
    parser.add_argument("--model", choices=MODELS, help="by default all, or llama with --steps")
    parser.add_argument("--only", choices=PARTS, help="leave the other part to vLLM")
    given = parser.parse_args()
    models = [given.model] if given.model else ["llama"] if given.steps else list(MODELS)
    main(given.rounds, given.steps, models, (given.only,) if given.only else PARTS)

"""A transformers model of Llama-3-8B's sizes: its first token in a cold process, and its rates."""

import random
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
    PreTrainedModel,
    StoppingCriteria,
)

from jitcache.ops import register_transformers

from .measure import in_new_process, print_table, require_gpu, run_python, span

CONFIG = Path(__file__).parent.parent / "examples/llama.json"
BATCHES = [[1024], [16384], [*range(512, 4097, 512)]]
NEW_TOKENS = 24
ROUNDS = 6  # a step is bound by Python, whose speed drifts by more than the attentions differ
RAGGED = random.Random(0).choices(range(64, 2049), k=48)  # the prompts of continuous batching


class Clock(StoppingCriteria):
    """Notes when each token is ready."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        return tokens.new_zeros(len(tokens), dtype=torch.bool)


def load(attention: str) -> PreTrainedModel:
    register_transformers()
    config = AutoConfig.from_pretrained(CONFIG, eos_token_id=None, pad_token_id=0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def generate(model: PreTrainedModel, lengths: list[int], new: int) -> tuple[float, ...]:
    """Return the seconds that each token took."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    prompts, mask = torch.randint(1000, mask.shape).cuda(), mask.long().cuda()
    clock = Clock()
    clock(prompts)
    model.generate(prompts, attention_mask=mask, max_new_tokens=new, stopping_criteria=[clock])
    return tuple(torch.tensor(clock.times, dtype=torch.double).diff().tolist())


def first_tokens(attention: str) -> str:
    return " ".join(f"{seconds:.2f}" for seconds in generate(load(attention), BATCHES[0], 2))


def cold_starts() -> list[tuple[str, ...]]:
    with tempfile.TemporaryDirectory() as folder:
        bundle, build_cache = f"{folder}/bundle", {"JITCACHE_DIR": f"{folder}/build"}
        prebuild = ("-m", "jitcache", "prebuild", "--model", str(CONFIG), "--bundle", bundle)
        run_python(*prebuild, **build_cache)
        empty = {"JITCACHE_DIR": f"{folder}/empty", "JITCACHE_BUNDLE": "", "JITCACHE_REMOTE": ""}
        frozen = empty | {"JITCACHE_BUNDLE": bundle, "JITCACHE_FROZEN": "1"}
        return [
            (name, *in_new_process(first_tokens, attention, **settings).split())
            for name, attention, settings in (
                ("jitcache, from a bundle", "jitcache", frozen),
                ("jitcache, compiling", "jitcache", empty),
                ("SDPA", "sdpa", empty),
            )
        ]


def rates(model: PreTrainedModel, lengths: list[int]) -> list[str]:
    runs: dict[str, list[tuple[float, ...]]] = {"jitcache": [], "sdpa": []}
    for attention in [*runs] * ROUNDS:  # only the first round meets new lengths
        model.set_attn_implementation(attention)
        runs[attention].append(generate(model, lengths, NEW_TOKENS))
    prefill = [min(run[0] for run in own[1:]) for own in runs.values()]
    new = [median(own[0][1:]) for own in runs.values()]
    seen = [median(it for run in own[1:] for it in run[1:]) for own in runs.values()]
    per_second = (f"{len(lengths) / step:.1f}" for step in new + seen)
    return [*(f"{1000 * it:,.0f}" for it in prefill), *per_second]


def batching_seconds(model: PreTrainedModel, attention: str, lengths: list[int]) -> float:
    """Time a whole `generate_batch`. The settings hold transformers to the attention named."""
    settings = ContinuousBatchingConfig(num_blocks=512, max_batch_tokens=2048)
    settings.auto_switch_to_flash = False
    paged = f"paged|{attention}"
    model.set_attn_implementation(paged if paged in AttentionInterface() else attention)
    prompts = [torch.randint(1000, [length]).tolist() for length in lengths]
    generation = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    start = time.perf_counter()
    results = model.generate_batch(prompts, generation, settings, warmup=False)
    seconds = time.perf_counter() - start
    if sum(len(it.generated_tokens) for it in results.values()) != NEW_TOKENS * len(lengths):
        raise RuntimeError(f"generate_batch did not finish with {attention}")
    return seconds


def batching(model: PreTrainedModel) -> list[str]:
    """The better of two runs, of which the second meets only lengths already seen."""
    ours, sdpa = (
        min(batching_seconds(model, attention, RAGGED) for _ in range(2))
        for attention in ("jitcache", "sdpa")
    )
    return [f"{ours:.2f}", f"{sdpa:.2f}", f"{sdpa / ours:.2f}x"]


def main() -> None:
    gpu = require_gpu()
    headings = ("Attention", "First token, s", "Second token, s")
    print_table(f"A cold process, {gpu}", headings, cold_starts())
    model = load("jitcache")
    rows = ((len(it), span(it), *rates(model, it)) for it in BATCHES)
    headings = ("Requests", "Prompt", "First token, ms", "SDPA")
    headings += ("Tokens/s, new lengths", "SDPA", "Tokens/s, seen lengths", "SDPA")
    print_table(f"A warm process, {gpu}", headings, rows)
    headings = ("Requests", "Prompt", "Seconds", "SDPA", "Speed-up")
    row = (len(RAGGED), span(RAGGED), *batching(model))
    print_table(f"Continuous batching, {gpu}", headings, [row])

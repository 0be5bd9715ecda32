"""Starts an engine on a folder that `make_model` wrote, and gives it a mixed load.

An engine leaves global state behind, so each needs a process of its own.
"""

import json
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from typing import NamedTuple

import torch

from .models import FP8_SCALES

OURS = {"attention_backend": "CUSTOM"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
NGRAM |= {"prompt_lookup_max": 3}

# Few requests and tokens fit a step, so prompts are cut into chunks and meet others' decodes.
_DEFAULTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_model_len": 4096,
    "max_num_seqs": 5,
    "max_num_batched_tokens": 128,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.02,  # only checked to be free, since the cache's size is given
    "disable_log_stats": False,
}


class Answer(NamedTuple):
    prompt: list
    generated: list
    log_probabilities: list  # a row of the whole vocabulary for each generated token
    cached: int  # the prompt's tokens that the prefix cache had


class Served(NamedTuple):
    answers: list
    implementations: set  # the names of the layers' attention classes
    graph_mode: str  # vLLM falls back to a lesser one for a backend that cannot serve it
    counters: dict  # vLLM's metrics, and its counts of compilations and captures


def in_process(method, function, *args, **keywords):
    """Return the future of a call in a new process, which starts by "fork" or "spawn"."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context(method))
    future = pool.submit(function, *args, **keywords)
    pool.shutdown(wait=False)
    return future


def start(folder, environment=(), **options):
    """Return an `LLM`, whose dummy weights are those of the folder."""
    os.environ.update(environment, VLLM_CACHE_ROOT=str(folder / f"cache-{os.getpid()}"))
    from vllm import LLM, ModelRegistry
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    # vLLM starts a slow subprocess to inspect a class that it knows only by name.
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    weights = torch.load(folder / "weights.pt")
    DummyModelLoader.load_weights = lambda _, model, *__: model.load_weights(weights.items())
    return LLM(str(folder), max_logprobs=-1, **_DEFAULTS | options)


def serve(folder, longest, **options):
    """Answer two rounds of prompts. The second starts as the longest of the first does."""
    llm = start(folder, **options)
    from vllm.compilation.counter import compilation_counter

    config = llm.llm_engine.vllm_config
    layers = config.compilation_config.static_forward_context.values()
    layers = [layer for layer in layers if hasattr(layer, "kv_cache")]
    with torch.inference_mode():
        for layer in layers:
            if layer.kv_cache_dtype == "fp8":
                layer._k_scale.fill_(FP8_SCALES[0])
                layer._v_scale.fill_(FP8_SCALES[1])
            if options.get("attention_backend") == OURS["attention_backend"]:
                layer.kv_cache.view(torch.uint8).fill_(0xFF)  # NaN in each of the cache's types

    vocabulary, rng = config.model_config.get_vocab_size(), random.Random(0)
    first = [rng.choices(range(vocabulary), k=n) for n in (1, 150, 5, longest, 16, 33, 70)]
    second = [first[3][: longest * 2 // 3] + first[5], first[1], first[2]]
    answers = _generate(llm, first, vocabulary) + _generate(llm, second, vocabulary)
    counters = {it.name: it.value for it in llm.get_metrics() if hasattr(it, "value")}
    names = {type(layer.impl).__name__ for layer in layers}
    graph_mode = config.compilation_config.cudagraph_mode.name
    return Served(answers, names, graph_mode, counters | asdict(compilation_counter))


def _generate(llm, prompts, vocabulary):
    from vllm import SamplingParams

    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False, "logprobs": vocabulary}
    sampling = [SamplingParams(max_tokens=18 - 2 * i, **greedy) for i in range(len(prompts))]
    results = llm.generate([{"prompt_token_ids": it} for it in prompts], sampling, use_tqdm=False)
    answers = []
    for prompt, result in zip(prompts, results, strict=True):
        (output,) = result.outputs
        rows = [[row[token].logprob for token in range(vocabulary)] for row in output.logprobs]
        answers.append(Answer(prompt, list(output.token_ids), rows, result.num_cached_tokens))
    return answers

"""Benchmarks, each beside its peers in one run."""

from .vllm_settings import keep_vllm_local

keep_vllm_local()

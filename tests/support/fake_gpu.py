"""A driver that lists launches, so that the host's side can be tested with no GPU."""

import ctypes
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import torch
from cuda.bindings import driver as bindings

import jitcache
from jitcache.ops.host import planning
from jitcache.runtime import driver, module, tensormap, torch_internals
from jitcache.tuning import search


class Launch(NamedTuple):
    cubin: jitcache.Cubin
    grid: tuple
    stream: int
    attributes: int
    arguments: list  # the bytes of each

    def field(self, argument, layout, name, size=8):
        start = layout.offsets[name]
        return int.from_bytes(self.arguments[argument][start : start + size], "little")


class FakeGpu:
    """Every tensor is on `device`. Allocations of one shape are one tensor, so addresses repeat."""

    def __init__(self):
        self.capabilities = {0: (9, 0), 1: (8, 0)}
        self.device, self.stream, self.capturing = 0, 0, False
        self.launches, self.waits, self.plans = [], [], 0
        self.model, self.searches = "H100", 0
        self.microseconds = lambda launch: 1.0  # what the autotuner measures for a Launch

    def __getattr__(self, name):
        return getattr(bindings, name)  # its types and enums

    def cuLaunchKernelEx(self, config, cubin, table, _):
        addresses = (ctypes.c_void_p * len(cubin.signature)).from_address(table)
        arguments = [*map(ctypes.string_at, addresses, (it.size for it in cubin.signature))]
        grid = (config.gridDimX, config.gridDimY, config.gridDimZ)
        self.launches.append(Launch(cubin, grid, int(config.hStream), config.numAttrs, arguments))
        return (0,)

    def cuFuncSetAttribute(self, *_):
        return (0,)

    def take_launches(self):
        launches, self.launches = self.launches, []
        return [it._replace(cubin=it.cubin._replace(origin="memory")) for it in launches]

    def trials(self, *_):
        """Stands in for the autotuner's: all candidates agree, and their launches are unlisted."""

        def time(run):
            before = len(self.launches)
            run()
            launch, self.launches[before:] = self.launches[-1], []
            return self.microseconds(launch)

        self.searches += 1
        steps = dict.fromkeys(("learn_from", "start", "finish", "disagreement"), lambda *_: None)
        return SimpleNamespace(time=lambda runs: [*map(time, runs)], **steps)

    @contextmanager
    def installed(self, monkeypatch):
        attributes = {"MULTIPROCESSOR_COUNT": 132, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 * 1024}
        for name, fake in {
            "api": lambda: self,
            "c_function": lambda name: _encode_tiled,
            "capability": self.capabilities.__getitem__,
            "device_attribute": lambda device, name: attributes[name],
            "model": lambda device: self.model,
            "current_context": lambda: (self.device + 1, self.device),
            "primary_context_id": lambda device: device + 1,
            "context_on": lambda device: nullcontext(device + 1),
            "pointer_device": lambda address: self.device,
            "order_streams": lambda *streams: self.waits.append(streams),
            "capture_id": lambda stream: 1 if self.capturing else None,
        }.items():
            monkeypatch.setattr(driver, name, fake)
        monkeypatch.setattr(module, "_handles", {})
        monkeypatch.setattr(module.Module, "_load", lambda it: it.cubin)
        monkeypatch.setattr("jitcache.cache.registry._default", jitcache.Registry())
        monkeypatch.setattr(search, "Workbench", lambda *_: nullcontext())
        monkeypatch.setattr(search, "helper_types", lambda spans: [])
        monkeypatch.setattr(search.Search, "_trials", self.trials)

        allocate = cache(
            lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype)
        )
        monkeypatch.setattr(torch_internals, "empty_strided", allocate)
        monkeypatch.setattr(torch_internals, "current_device", lambda: self.device)
        monkeypatch.setattr(torch_internals, "current_stream", lambda device: self.stream)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: self.device, raising=False)
        fixed = SimpleNamespace(addresses=lambda stream: (1 << 40, 1 << 41))
        monkeypatch.setattr(planning, "shared_scratch", lambda *sizes: fixed)

        def finish(call, real=planning.Call.finish):
            self.plans += 1
            return real(call)

        monkeypatch.setattr(planning.Call, "finish", finish)
        tensormap._encode.cache_clear()
        try:
            yield self
        finally:
            tensormap._encode.cache_clear()


def _encode_tiled(encoded, dtype, rank, address, sizes, strides, *_):
    """Writes the address, a word of ones, the sizes and the strides."""
    numbers = ctypes.string_at(sizes, 8 * rank) + ctypes.string_at(strides, 8 * (rank - 1))
    data = bytes(address) + b"\xff" * 8 + numbers
    ctypes.memmove(encoded, data, len(data))
    return 0

"""Writes the fast path of a launch, for one kernel and one set of Python argument types.

Looping over the arguments and calling helpers would cost nearly as much as the driver's own launch.
So the common case is written out as one function, as dataclasses writes an `__init__`. It hands
everything else, and every error, to the general code.
"""

import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from . import driver
from .arguments import Signature
from .converters import Converter, Pointer, Struct
from .frameworks import device_getter, is_torch_tensor, stream_getter, stream_handle

_LAUNCH = """
def launch(
    *args, grid, block=None, stream=None, smem=None, cluster=None, pdl=False, cooperative=False,
    device=None,
):
    try:
        [{names}] = args
        if {other_types}:
            raise TypeError
        {find_grid}
        {locate}
        if stream is None:
            queue = get_stream(gpu)
        else:
            queue = stream if type(stream) is int else stream_handle(stream)
        data, table, _ = thread.buffer
        if {refusals}:
            raise ValueError
        pack_into(data, 0, {values})
        shape = (context, gpu, queue, grid, block, smem, cluster, pdl, cooperative)
        config, handle = configs.get(shape) or configure(*shape)
    except Exception:
        status = None
    else:
        (status,) = driver_launch(config, handle, table, 0)
        if not status:
            return
    general(launch, status, args, device, stream, (grid, block, smem, cluster, pdl, cooperative))
"""

# A launch is keyed by its context only where nothing but that context says which device it is for.
_LOCATE_BY_TENSOR = """context, gpu = None, {0}.get_device()
        if gpu < 0 or (device is not None and device != gpu):
            raise ValueError"""
_LOCATE = "context, gpu = locate(args) if device is None else (None, device)"


class Preset(NamedTuple):
    """The shape that a function launches with, where its caller gives none."""

    find_grid: Callable[..., Any]  # of the launch's arguments
    keywords: Mapping[str, Any]


def write_launcher(
    signature: Signature, kinds: tuple[type, ...], preset: Preset | None, **scope: Any
) -> Callable[..., None]:
    """Return the launch function. `scope` gives `thread`, `configs`, `configure` and `general`."""
    scope.update(
        pack_into=signature.layout.pack_into,
        locate=device_getter(kinds),
        get_stream=stream_getter(kinds),
        stream_handle=stream_handle,
        driver_launch=driver.api().cuLaunchKernelEx,
    )
    names = [f"a{i}" for i in range(len(kinds))]
    first_tensor = next((n for n, k in zip(names, kinds, strict=True) if is_torch_tensor(k)), None)
    refusals: list[str] = []
    values = []
    for name, kind, converter in zip(names, kinds, signature.converters, strict=True):
        scope[f"type_{name}"] = kind
        if is_torch_tensor(kind) and name != first_tensor:
            refusals.append(f"{name}.get_device() != gpu")
        values.append(_write_value(name, kind, converter, refusals, scope))
    source = _LAUNCH.format(
        names=", ".join(names),
        find_grid=f"grid = find_grid({', '.join(names)}) if grid is None else grid" * bool(preset),
        other_types=" or ".join(f"type({name}) is not type_{name}" for name in names) or False,
        locate=_LOCATE_BY_TENSOR.format(first_tensor) if first_tensor else _LOCATE,
        refusals=" or ".join(refusals) or False,
        values=", ".join(values),
    )
    exec(_compile(source), scope)
    launch: Callable[..., None] = scope["launch"]
    if preset:
        scope["find_grid"] = preset.find_grid
        launch.__kwdefaults__ = {**(launch.__kwdefaults__ or {}), "grid": None, **preset.keywords}
    return launch


def _write_value(
    name: str, kind: type, converter: Converter, refusals: list[str], scope: dict[str, Any]
) -> str:
    """Return the expression that packs one argument, and add its checks and the names they use."""
    if isinstance(converter, Pointer) and is_torch_tensor(kind):
        if converter.dtype:
            scope[f"dtype_{name}"] = getattr(sys.modules["torch"], converter.dtype, None)
            refusals.append(f"{name}.dtype is not dtype_{name}")
        if converter.alignment > 1:
            refusals.append(f"{name}.data_ptr() % {converter.alignment}")
        return f"{name}.data_ptr()"
    if isinstance(converter, Struct) and kind is bytes:
        refusals.append(f"len({name}) != {converter.size}")
        return name
    if kind in converter.direct:
        return name
    scope[f"convert_{name}"] = converter.convert
    return f"convert_{name}({name}, gpu, queue)"


@lru_cache(maxsize=256)
def _compile(source: str) -> CodeType:
    return compile(source, "<jitcache launch>", "exec")

"""Call: what an operator's `plan` is given, and states its launches to."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ...arch import compatible_archs
from ...cubin import Cubin
from ...errors import UsageError
from ...runtime import driver, torch_internals
from ...runtime.arguments import Signature
from ...runtime.function import Function
from ...runtime.layout import Layout, Leaf
from ...runtime.module import MAX_GRID, LaunchShape, Module
from ...runtime.prepared import PreparedLaunch
from ...runtime.tensormap import TensorMap
from .autotuning import search_among
from .capture import Capture
from .codegen import Plan, Writer
from .declaration import Operator, Problem, Result
from .kinds import Dense, type_name
from .scratch import shared_scratch
from .shipped import DEFAULT_ARCH, Build
from .specs import Spec, dense_strides
from .structs import DIVISOR, SCALE, Filled, divisor_fields, scale_fields
from .symbols import Action, Memoized, as_tuple, expression, now, varies

_ANY_ADDRESS = 1024


class Loaded(NamedTuple):
    """A variant on the call's GPU."""

    function: Function
    module: Module

    @property
    def constants(self) -> dict[str, int]:
        return self.module.cubin.constants


class _Launch(NamedTuple):
    kernel: Loaded
    leaves: list[Leaf]
    grid: tuple[int, int]
    cluster: int | None


class Call:
    """Each of the table's parameters is an attribute, with a Spec for a tensor and None if absent.

    A plan checks first and calls `load` last, so that its checks can be tested with no GPU.
    """

    def __init__(self, operator: Operator, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._operator, self._given = operator, (args, options)
        self._tuned: tuple[Build, Cubin] | None = None  # a winner, or a candidate that is timed
        self._capture = Capture(operator, args, options)
        self._device = self._capture.device
        self._stream = Action(torch_internals.current_stream, self._device)
        self._sizes: dict[str, int] = {}
        self._results: dict[str, Spec] = {}
        self._launches: list[_Launch] = []
        self._zeroed: list[Spec] = []

    def __getattr__(self, name: str) -> Any:
        try:
            return self._capture.arguments[name]
        except KeyError:
            raise AttributeError(f"{self._operator.name}'s table has no {name}") from None

    def check_shapes(self, **sizes: int) -> None:
        """Name the sizes in the table's `Dense` tensors, and check those whose sizes are known."""
        self._sizes |= sizes
        for spec, kind in self._dense_tensors():
            shape: list[Any] = [self._sizes.get(str(size), size) for size in kind.shape]
            if not any(isinstance(size, str) for size in shape):
                spec.require_dense(kind.dtype, *shape)

    def choose(self, *, tune_for: Mapping[str, int] | None = None, **problem: Any) -> Build:
        """Return the best variant for these fields, and for the features that the call uses.

        With `tune_for`, the sizes that tell one problem from another, it is the autotuner's winner.
        """
        used: Problem = {
            feature.field or name: self._capture.arguments[name] not in (None, False)
            for name, feature in self._operator.features.items()
        }
        builds = self._operator.choices({**used, **problem}, self._arch())
        if tune_for is None or self._device < 0 or len(builds) == 1:
            return builds[0]
        self._tuned = self._tuned or self._winner(builds, tune_for)
        return self._tuned[0] if self._tuned else builds[0]

    def results(self) -> list[Spec]:
        """Return the results, which the caller gave or which are allocated for each call."""
        wanted = self._operator.results(self)
        for result, spec in zip(wanted, self._given_results(wanted), strict=True):
            if spec is None:
                spec = self.allocate(result)
            else:
                spec = replace(spec, name=result.name)
                spec.require_shape(result.dtype, *result.shape)
                spec.require_no_overlap()
            self._results[result.name] = spec
        return list(self._results.values())

    def allocate(self, like: Result) -> Spec:
        """Return an uninitialised tensor that lasts until the call's launches are enqueued."""
        name, shape, dtype, row_stride = like
        strides = dense_strides(shape if row_stride is None else (*shape[:-1], row_stride))
        extents = as_tuple(shape), as_tuple(strides)
        tensor = Action(torch_internals.empty_strided, *extents, getattr(torch, dtype))
        return Spec(name, shape, dtype, strides, expression("{0}.data_ptr()", tensor), tensor)

    def load(self, build: Build) -> Loaded:
        """Return the variant on the GPU that all of the call's tensors must be on."""
        self._capture.require_one_gpu()
        if self._tuned and self._tuned[0] == build:
            cubin = self._tuned[1]
            function = Function(lambda _: cubin, cubin.arch)
        else:
            with driver.context_on(self._device):
                function = build.kernel.specialize(**build.params)
        return Loaded(function, function.load_on(self._device))

    @property
    def sm_count(self) -> int:
        return driver.device_attribute(self._device, "MULTIPROCESSOR_COUNT")

    def scratch(self, size: int, counters: int) -> tuple[int, int]:
        """Return the addresses of some bytes, and of counters that are zero between kernels."""
        scratch = shared_scratch(self._device, int(size), int(counters))
        addresses = Action(scratch.addresses, self._stream)
        return expression("{0}[0]", addresses), expression("{0}[1]", addresses)

    def tensor_map(
        self,
        spec: Spec,
        rows: int | tuple[int, int],
        slab_bytes: int | None = None,
        l2_promotion: int = 128,
    ) -> Memoized | None:
        """Return a map of rank 4 whose box is `rows` rows of one slab of a SwizzledTile.

        Two numbers of rows span the two dimensions before the last. By default the tile spans
        the tensor's last dimension, and the slab follows from that.
        """
        if 0 in spec.shape:  # nothing will be copied
            return None
        spec.require_aligned_rows()
        if not slab_bytes:
            row_bytes = spec.shape[-1] * spec.itemsize
            slab_bytes = 128 if row_bytes > 64 else 64 if row_bytes > 32 else 32
        outer, inner = rows if isinstance(rows, tuple) else (1, rows)
        box = (1, int(outer), int(inner), slab_bytes // spec.itemsize)
        like = TensorMap(_ANY_ADDRESS, box, dtype=spec.dtype, shape=box, l2_promotion=l2_promotion)
        sizes, strides = (1, 1, *spec.shape)[:-5:-1], (0, 0, *spec.byte_strides)[-2:-5:-1]
        # The stride of a dimension of size 1 may be anything, and the driver wants a legal one.
        legal = (
            16 if (not varies(size) and size == 1) or stride % 16 else stride
            for size, stride in zip(sizes[1:], strides, strict=True)
        )
        return Memoized(like.encoder(self._device), spec.address, *sizes, *legal)

    def fill(self, layout: Layout, /, **values: Any) -> Filled:
        """A field that is not given takes the result or the argument of its name."""
        named = {**self._capture.arguments, **self._results}
        values = {name: named[name] for name in layout.fields if name in named} | values
        for name, value in values.items():
            if layout.fields.get(name) is SCALE and value is not None:
                values[name] = scale_fields(value)
            elif layout.fields.get(name) is DIVISOR:
                values[name] = divisor_fields(int(value))
        return Filled(layout, values)

    def launch(
        self,
        kernel: Loaded,
        *arguments: Filled,
        grid: int | tuple[int, int],
        cluster: int | None = None,
    ) -> bool:
        """Launch on the current stream unless the grid is empty, and say whether it was not."""
        x, y = grid if isinstance(grid, tuple) else (grid, 1)
        if not (x and y):
            return False
        if x > MAX_GRID[0] or y > MAX_GRID[1]:
            raise UsageError(f"{self._operator.name}'s tensors are too large: {x} x {y} blocks")
        leaves = _leaves(kernel.module.cubin, arguments)
        self._launches.append(_Launch(kernel, leaves, (x, y), cluster))
        return True

    def zero(self, result: Spec) -> None:
        """Have torch clear a result that no launch writes."""
        self._zeroed.append(result)

    def finish(self) -> Plan:
        """Return the plan. It packs all arguments first, so that an error precedes any launch."""
        named = (size for _, kind in self._dense_tensors() for size in kind.shape)
        if unnamed := {size for size in named if isinstance(size, str)} - self._sizes.keys():
            raise TypeError(f"the plan of {self._operator.name} never gave the sizes {unnamed}")
        writer = Writer()
        self._capture.write_guards(writer)
        prepared = [self._write_packing(writer, launch) for launch in self._launches]
        tensors = [spec.tensor for spec in self._results.values()]
        for launch, run in zip(self._launches, prepared, strict=True):
            grid = as_tuple(launch.grid)
            writer.line("{}({}, {})", run.run, self._stream, grid if varies(grid) else None)
        for spec in self._zeroed:
            writer.line("{}.zero_()", spec.tensor)
        if len(tensors) == 1:
            writer.line("return {}", *tensors)
        else:
            writer.line(
                "return {}({}, {})", tuple.__new__, self._operator.returns, as_tuple(tensors)
            )
        self._capture.release()
        return writer.finish(self._operator.name)

    def _winner(self, builds: list[Build], sizes: Mapping[str, int]) -> tuple[Build, Cubin] | None:
        def bind(number: int, cubin: Cubin) -> tuple[Callable[[], object], list[Any]]:
            trial = Call(self._operator, *self._given)
            trial._tuned = builds[number], cubin
            self._operator.plan(trial)
            return partial(trial.finish(), *self._given), []

        search = search_among(builds, sizes, self._device)
        winner = search.stored()
        if not winner and search.can_run():
            if _is_capturing(self._device):  # then this plan must serve captures alone
                self._capture.require_each_time(partial(_is_capturing, self._device))
                return None
            winner = search.run(bind, self._device, torch_internals.current_stream(self._device))
        return (builds[winner.tuning["winner"]], winner) if winner and winner.tuning else None

    def _arch(self) -> str:
        if self._device < 0:  # `load` refuses it, after the other checks
            return DEFAULT_ARCH
        return compatible_archs(*driver.capability(self._device))[0]

    def _dense_tensors(self) -> list[tuple[Spec, Dense]]:
        pairs = ((getattr(self, name), it.kind) for name, it in self._operator.table.items())
        return [(spec, kind) for spec, kind in pairs if isinstance(kind, Dense) and spec]

    def _given_results(self, wanted: list[Result]) -> list[Spec | None]:
        out, second = self.out, self._operator.second_result
        count = 1 if second else len(wanted)
        given = list(out) if isinstance(out, tuple) and count > 1 else [out]
        if out is None:
            given = [None] * count
        elif list(map(type, given)) != [Spec] * count:
            kind = self._operator.returns.__name__
            form = f"{count} tensors, such as a {kind}" if count > 1 else "a torch tensor"
            raise UsageError(f"out must be {form}, not {type_name(out)}")
        if len(wanted) > count:
            given.append(None if getattr(self, second) is True else getattr(self, second))
        return given

    def _write_packing(self, writer: Writer, launch: _Launch) -> PreparedLaunch:
        """Fill in the constant fields now, and write the one line that packs all the others."""
        buffer = Signature(launch.kernel.module.cubin).new_buffer()
        varying = [leaf for leaf in launch.leaves if varies(leaf.value)]
        for offset, form, value in launch.leaves:
            if not varies(value):
                struct.pack_into("<" + form, buffer.data, offset, now(value))
        form, values, end = "<", [], varying[0].offset
        for leaf in varying:
            if leaf.offset > end:
                form += f"{leaf.offset - end}s"
                values.append(bytes(buffer.data[end : leaf.offset]))
            form += leaf.format
            values.append(leaf.value)
            end = leaf.offset + struct.calcsize("<" + leaf.format)
        operands = (struct.Struct(form).pack_into, buffer.data, varying[0].offset, *values)
        writer.line("{}(" + ", ".join(["{}"] * len(operands[1:])) + ")", *operands)

        grid = list(map(now, launch.grid))
        pdl = bool(self._capture.arguments.get("pdl"))
        shape = LaunchShape(grid, cluster=launch.cluster, pdl=pdl)
        return PreparedLaunch(partial(launch.kernel.function.load_on, self._device), buffer, shape)


def _is_capturing(device: int) -> bool:
    stream = torch_internals.current_stream(device)
    return bool(stream) and driver.capture_id(stream) is not None


def _leaves(cubin: Cubin, arguments: tuple[Filled, ...]) -> list[Leaf]:
    """Return the values of a kernel's arguments, at their offsets in its buffer."""
    given = [(it.layout.name, it.layout.size) for it in arguments]
    if given != (taken := [(it.base, it.size) for it in cubin.signature]):
        raise TypeError(f"{cubin.name} takes {taken}, and its plan passes {given}")
    return [
        leaf._replace(value=leaf.value.address) if isinstance(leaf.value, Spec) else leaf
        for (layout, values), parameter in zip(arguments, cubin.signature, strict=True)
        for leaf in layout.leaves(values, parameter.offset)
    ]

"""Spec: a tensor as a plan sees it, and the checks that name what is wrong with one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...dtypes import find_dtype
from ...errors import UsageError
from .symbols import UNKNOWN, Size, now, varies, where


@dataclass(eq=False)
class Spec:
    """Its numbers may be Symbols. A shape function's Specs have only a name, shape and dtype.

    The checks ask first what usually holds, so that a size of 0 or 1 needs no plan of its own.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] = ()
    address: int = 0
    tensor: Any = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        dtype = find_dtype(self.dtype)
        if not dtype:
            raise UsageError(f"{self.name} has the dtype {self.dtype}, which no operator takes")
        return dtype.size

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.itemsize for stride in self.strides)

    def vary(self, *axes: int) -> None:
        """Make these sizes arguments of the launch, so that one plan serves all of their values."""
        for axis in axes:
            if axis < self.rank and isinstance(size := self.shape[axis], Size):
                size.vary()

    def select(self, *axes: int) -> "Spec":
        """Return the view of these dimensions, in this order."""
        shape, strides = (tuple(it[axis] for axis in axes) for it in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def split_last(self, parts: int) -> "Spec":
        """Return the view whose last dimension is cut into this many equal parts."""
        size, stride = self.shape[-1] // parts, self.strides[-1]
        self.require(size * parts == self.shape[-1], f"have {parts} equal parts in each row")
        shape, strides = (
            (*self.shape[:-1], parts, size),
            (*self.strides[:-1], size * stride, stride),
        )
        return replace(self, shape=shape, strides=strides)

    def advance(self, axis: int, steps: int) -> "Spec":
        """Return the view that starts this many steps along a dimension."""
        return replace(self, address=self.address + self.byte_strides[axis] * steps)

    def stride_across_first_two(self) -> int:
        """Return the stride of the first two dimensions taken as one."""
        (outer, inner), (outer_stride, inner_stride) = self.shape[:2], self.strides[:2]
        if inner == 1:
            return outer_stride
        even = outer_stride == inner * inner_stride or outer == 1
        self.require(even, "step evenly across its first two dimensions")
        return inner_stride

    @property
    def is_new(self) -> bool:
        """Whether the plan allocates it."""
        return now(self.address) is UNKNOWN

    def is_aligned(self, alignment: int) -> bool:
        return self.is_new or not self.address % alignment

    def is_apart_from(self, other: "Spec") -> bool:
        """Whether neither lies between the first and the last byte of the other."""
        if self.is_new or other.is_new:
            return True
        is_below = self.address + self.span_bytes <= other.address
        return bool(where(is_below, True, other.address + other.span_bytes <= self.address))

    @property
    def span_bytes(self) -> int:
        """From its first byte to past its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.itemsize

    def require(self, holds: object, rule: str) -> None:
        if not holds:
            strides = f" with strides {list(self.strides)}" if self.strides else ""
            raise UsageError(
                f"{self.name} must {rule}; it is {self.dtype} {list(self.shape)}{strides}"
            )

    def has_shape(self, shape: Sequence[int]) -> bool:
        """A size that must equal one that varies, varies too."""
        self.vary(*(axis for axis, size in enumerate(shape) if varies(size)))
        return self.shape == tuple(shape)

    def require_shape(self, dtype: str, *shape: int) -> None:
        self.require(self.dtype == dtype and self.has_shape(shape), f"be {dtype} {list(shape)}")

    def require_dense(self, dtype: str, *shape: int) -> None:
        self.require_shape(dtype, *shape)
        self.require_contiguous()

    def require_contiguous(self, alignment: int = 1) -> None:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        dense = all(found == wanted or size == 1 for size, found, wanted in axes)
        self.require(dense or 0 in self.shape, "be contiguous")
        if alignment > 1:
            self.require_aligned(alignment)

    def require_dense_rows(self) -> None:
        dense = self.strides[-1] == 1 or self.shape[-1] <= 1
        self.require(dense, "have a contiguous last dimension")

    def require_aligned(self, alignment: int = 16) -> None:
        if not self.is_aligned(alignment):
            raise UsageError(f"{self.name} must be aligned to {alignment} bytes")

    def require_aligned_rows(self, alignment: int = 16) -> None:
        """Every row is contiguous, and starts at a multiple of `alignment`."""
        self.require_dense_rows()
        outer = zip(self.shape[:-1], self.byte_strides, strict=False)
        aligned = all(not stride % alignment or size <= 1 for size, stride in outer)
        self.require(aligned, f"have strides that are multiples of {alignment} bytes")
        self.require_aligned(alignment)

    def require_no_overlap(self) -> None:
        """Each dimension must step past all that lie inside it. That holds in any order of them."""
        span = 1
        for axis in sorted(range(self.rank), key=lambda it: (now(self.strides[it]), -it)):
            size, stride = self.shape[axis], self.strides[axis]
            self.require(stride >= span or size == 1 or 0 in self.shape, "not overlap itself")
            span += stride * (size - 1)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(size * strides[-1])
    return tuple(strides[::-1][: len(shape)])

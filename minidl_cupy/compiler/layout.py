"""Where an array's elements lie in memory. Views are arithmetic on this, and move no data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from minidl.core.dtypes import DType
from minidl.core.primitives import Broadcast, Permute, Reshape, Slice, View
from minidl.core.spec import Shape, Spec
from minidl_cupy.device.kernel import Pointer

VECTOR_BYTES = 16

Order = tuple[int, ...]  # axes, from the outermost in memory to the innermost
Strides = tuple[int, ...]  # in elements


@dataclass(frozen=True, eq=False)
class Layout:
    """All that a kernel's choice depends on. `make_layout` shares equal ones, so caches can go by identity."""

    spec: Spec
    strides: Strides  # 0 on axes of size 1
    misalignment: int  # the first element's address, modulo VECTOR_BYTES

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The bytes that it touches, as a half-open range from the first element."""
        if not self.spec.size:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.spec.shape, self.strides, strict=True)]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return low * self.spec.dtype.itemsize, (high + 1) * self.spec.dtype.itemsize

    @cached_property
    def order(self) -> Order:
        return order_of(self.spec.shape, self.strides)

    def is_dense(self, order: Order) -> bool:
        return not self.spec.size or self.strides == dense_strides(self.spec.shape, order)


@lru_cache(maxsize=1 << 14)
def _shared_layout(spec: Spec, strides: Strides, misalignment: int) -> Layout:
    return Layout(spec, strides, misalignment)


def make_layout(spec: Spec, strides: Sequence[int], address: int = 0) -> Layout:
    strides = tuple([0 if size == 1 else stride for size, stride in zip(spec.shape, strides, strict=True)])
    return _shared_layout(spec, strides, address % VECTOR_BYTES)


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def default_order(rank: int) -> Order:
    """For an array that has no layout to inherit. With 4 or 5 axes it is most likely a filter or a batch of images."""
    return channels_last(rank) if rank in (4, 5) else row_major(rank)


def order_of(shape: Shape, strides: Strides) -> Order:
    """Axes with no stride keep their default places."""
    default = default_order(len(shape))
    strided = iter(sorted((axis for axis in default if strides[axis]), key=lambda axis: -abs(strides[axis])))
    return tuple([next(strided) if strides[axis] else axis for axis in default])


def dense_strides(shape: Shape, order: Order) -> Strides:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = 0 if shape[axis] == 1 else step
        step *= max(shape[axis], 1)
    return tuple(strides)


@lru_cache(maxsize=1 << 12)
def dense_layout(spec: Spec, order: Order) -> Layout:
    return make_layout(spec, dense_strides(spec.shape, order))


def _reshaped_strides(layout: Layout, shape: Shape) -> Strides | None:
    if not layout.spec.size:
        return dense_strides(shape, row_major(len(shape)))
    old = [(size, stride) for size, stride in zip(layout.spec.shape, layout.strides, strict=True) if size != 1]
    strides, left, step = [], 1, 0  # a run of `left` elements, `step` apart, is still to be handed out
    for size in reversed(shape):
        while left % size:
            old_size, old_stride = old.pop()
            if left == 1:
                step = old_stride
            elif old_stride != step * left:
                return None
            left *= old_size
        strides.append(step)
        left, step = left // size, step * size
    return tuple(reversed(strides))


@lru_cache(maxsize=1 << 12)
def view_layout(primitive: View, layout: Layout) -> tuple[Layout, int] | None:
    """The view's layout and its offset in bytes, or None for a reshape that strides cannot express."""
    (spec,) = primitive.infer(layout.spec)
    strides: Strides | None
    offset = 0
    if isinstance(primitive, Permute):
        strides = tuple(layout.strides[axis] for axis in primitive.order)
    elif isinstance(primitive, Broadcast):
        strides = (0,) * (len(spec.shape) - len(layout.strides)) + layout.strides
    elif isinstance(primitive, Slice):
        strides = tuple(stride * step for stride, step in zip(layout.strides, primitive.step, strict=True))
        if spec.size:
            offset = sum(map(math.prod, zip(layout.strides, primitive.start, strict=True))) * spec.dtype.itemsize
    else:
        assert isinstance(primitive, Reshape)
        strides = _reshaped_strides(layout, spec.shape)
    return None if strides is None else (make_layout(spec, strides, layout.misalignment + offset), offset)


class Array(NamedTuple):
    """An array of a planned program. Its pointer names a slot, which gets an address when the program runs."""

    pointer: Pointer
    layout: Layout
    is_packed: bool = False  # a mask of one bit an element, which only generated kernels read

    @property
    def shape(self) -> Shape:
        return self.layout.spec.shape

    @property
    def dtype(self) -> DType:
        return self.layout.spec.dtype

    def view(self, primitive: View) -> "Array":
        found = view_layout(primitive, self.layout)
        assert found is not None, f"{primitive} needs a copy"
        return Array(Pointer(self.pointer.buffer, self.pointer.offset + found[1]), found[0])

    def strides_in(self, axes: Sequence[int | None], rank: int) -> Strides:
        """Its strides along the `rank` axes of a domain, whose axis `axes[i]` indexes its own axis i."""
        strides = [0] * rank
        for axis, stride in zip(axes, self.layout.strides, strict=True):
            if axis is not None:
                strides[axis] = stride
        return tuple(strides)

"""The chain of views that leads from a storage to a tensor, and how to read and write through it.

Backends keep their real layout to themselves. The strides here are those that PyTorch would have. They decide when a
reshape is an alias, and find the region that a write lands in.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from minidl.core.dtypes import bool_
from minidl.core.primitives import Broadcast, Iota, Pad, Permute, Pointwise, Reshape, Scatter, Slice, View
from minidl.core.spec import Shape, Spec

Run = Callable[..., tuple[Any, ...]]  # a backend's `run` on buffers, or a tracer's on values


class Layout(NamedTuple):
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def is_contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_layout(self.shape).strides, strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in pairs)

    @property
    def overlaps(self) -> bool:
        pairs = zip(self.shape, self.strides, strict=True)
        return 0 not in self.shape and any(size > 1 and stride == 0 for size, stride in pairs)


@lru_cache(maxsize=1024)
def dense_layout(shape: Shape) -> Layout:
    return Layout(shape, tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))))


def _reshaped_strides(layout: Layout, shape: Shape) -> tuple[int, ...] | None:
    if layout.is_contiguous:
        return dense_layout(shape).strides
    runs: list[tuple[int, int]] = []  # (size, stride) of each stretch of axes that acts as one
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if size > 1:
            runs.append((runs.pop()[0] * size if runs and runs[-1][1] == size * stride else size, stride))
    strides, left, stride = [], 1, 1
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(strides))


@lru_cache(maxsize=4096)
def layout_after(layout: Layout, view: View) -> Layout | None:
    """None for a reshape that strides cannot express."""
    shape, strides, offset = layout
    match view:
        case Permute(order):
            return Layout(tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order), offset)
        case Slice(start, step, sliced):
            offset += sum(map(int.__mul__, strides, map(int, start)))
            return Layout(sliced, tuple(stride * by for stride, by in zip(strides, step, strict=True)), offset)
        case Broadcast(grown):
            added = len(grown) - len(shape)
            kept = (stride if old == new else 0 for old, new, stride in zip(shape, grown[added:], strides, strict=True))
            return Layout(grown, (*(0,) * added, *kept), offset)
    assert isinstance(view, Reshape)
    reshaped = _reshaped_strides(layout, view.shape)
    return None if reshaped is None else Layout(view.shape, reshaped, offset)


class ViewChain:
    """The last view of a chain. `source` is the shape that it is taken of."""

    __slots__ = ("broadcasts", "layout", "parent", "rearranges", "source", "view")

    def __init__(self, parent: "ViewChain | None", view: View, source: Shape, layout: Layout) -> None:
        self.parent, self.view, self.source, self.layout = parent, view, source, layout
        self.broadcasts: bool = type(view) is Broadcast or (parent is not None and parent.broadcasts)
        # Whether the chain shows each element of the storage exactly once.
        self.rearranges: bool = type(view) in (Reshape, Permute) and (parent is None or parent.rearranges)

    def steps(self, after: "ViewChain | None" = None) -> list[tuple[View, Shape]]:
        steps = []
        link: ViewChain | None = self
        while link is not after and link is not None:
            steps.append((link.view, link.source))
            link = link.parent
        return steps[::-1]

    def read(self, run: Run, base: Any) -> Any:
        for view, _ in self.steps():
            (base,) = run(view, base)
        return base


def _as_region(layout: Layout, shape: Shape) -> tuple[Slice, list[int]] | None:
    """The slice of a dense array that has the layout's elements, and the axis where each long axis of it lies."""
    dense = dense_layout(shape).strides
    start = [layout.offset // stride % size for size, stride in zip(shape, dense, strict=True)]
    step, count, axes = [1] * len(shape), [1] * len(shape), []
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if size > 1:
            axis = next((axis for axis, unit in enumerate(dense) if shape[axis] > 1 and stride % unit == 0), None)
            if axis is None or axis in axes:
                return None
            step[axis], count[axis] = stride // dense[axis], size
            if not 0 <= start[axis] + (size - 1) * step[axis] < shape[axis]:
                return None
            axes.append(axis)
    return Slice(tuple(start), tuple(step), tuple(count)), axes


def _inverse(order: tuple[int, ...]) -> Permute:
    return Permute(tuple(map(order.index, range(len(order)))))


def locate_write(run: Run, base: Any, spec: Spec, chain: ViewChain | None, value: Any) -> tuple[Any, Slice | None]:
    """Turns a write of `value` through `chain` into a write to a region of `base`, or to all of it."""
    while chain is not None and not isinstance(chain.view, Slice):
        undo = _inverse(chain.view.order) if isinstance(chain.view, Permute) else Reshape(chain.source)
        (value,), chain = run(undo, value), chain.parent
    if chain is None:
        return value, None
    if chain.parent is None:
        assert isinstance(chain.view, Slice)
        return value, chain.view
    found = _as_region(chain.layout, spec.shape)
    if found is not None:
        region, axes = found
        (value,) = run(Reshape(tuple(region.shape[axis] for axis in axes)), value)
        (value,) = run(Permute(tuple(map(axes.index, sorted(axes)))), value)
        return run(Reshape(region.shape), value)[0], region
    # No box holds just these elements, so send their positions through the chain and scatter.
    flat = Reshape((math.prod(chain.layout.shape),))
    positions = chain.read(run, *run(Reshape(spec.shape), *run(Iota(spec.size))))
    scattered = run(Scatter(0, "set"), *run(Reshape((spec.size,)), base), *run(flat, positions), *run(flat, value))
    return run(Reshape(spec.shape), *scattered)[0], None


def with_region(run: Run, base: Any, spec: Spec, region: Slice, value: Any) -> Any:
    """A new array: `base`, with `value` in `region`."""
    inside = run(Broadcast(region.shape), *run(Pointwise("cast", bool_), True))
    mask, padded = run(Pad(region, spec.shape, False), *inside), run(Pad(region, spec.shape), value)
    return run(Pointwise("where", spec.dtype), *mask, *padded, base)[0]

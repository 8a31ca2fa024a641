"""Where a view's elements lie, how each kind of view moves them, and the fewest steps that reach them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from minidl.core.dtypes import bool_
from minidl.core.primitives import Broadcast, Permute, Reshape, Slice, View
from minidl.core.primitives.base import with_size
from minidl.core.spec import Shape, Spec, check_shape
from minidl.tensor.steps import Step, Steps, Strided
from minidl.tensor.strides import Strides, is_dense, memory_order, of_broadcast, of_reshape, row_major

Views = Sequence[View | Strided]


class Origin(NamedTuple):
    """The array that `steps` make of a storage."""

    steps: Steps
    shape: Shape


class Layout(NamedTuple):
    """Strides and offset count the elements of `origin` in row-major order. Memory with gaps has no origin."""

    shape: Shape
    strides: Strides
    offset: int
    origin: Origin | None

    @property
    def overlaps(self) -> bool:
        pairs = zip(self.shape, self.strides, strict=True)
        return 0 not in self.shape and any(size > 1 and stride == 0 for size, stride in pairs)

    def moved(self, shape: Sequence[int], strides: Sequence[int], by: int = 0) -> "Layout":
        return Layout(tuple(shape), tuple(strides), self.offset + by, self.origin)


def new_layout(steps: Steps, shape: Shape, strides: Strides | None = None) -> Layout:
    """Of the array that `steps` make, taken as memory of its own."""
    if strides is None:
        return Layout(shape, row_major(shape), 0, Origin(steps, shape))
    if not is_dense(shape, strides):
        return Layout(shape, strides, 0, None)
    turn = Permute(memory_order(strides))
    return Layout(shape, strides, 0, Origin((*steps, (turn, shape)), shape_after(shape, turn)))


def shape_after(shape: Shape, view: View | Strided) -> Shape:
    if isinstance(view, Strided):
        return check_shape("unfold", view.result(shape))
    return view.infer(Spec(shape, bool_))[0].shape


def layout_after(layout: Layout, view: View | Strided) -> Layout | None:
    """None where the view has to be computed: for a gather, and for a reshape that strides cannot express."""
    shape, strides, _, _ = layout
    match view:
        case Permute(order):
            return layout.moved([shape[axis] for axis in order], [strides[axis] for axis in order])
        case Slice(start, step, sliced):
            offset = sum(map(int.__mul__, strides, map(int, start)))
            return layout.moved(sliced, [stride * by for stride, by in zip(strides, step, strict=True)], offset)
        case Broadcast(grown):
            return layout.moved(grown, of_broadcast(shape, strides, grown))
        case Reshape(new):
            reshaped = of_reshape(shape, strides, new)
            return None if reshaped is None else layout.moved(new, reshaped)
    return None


def as_region(layout: Layout, shape: Shape) -> tuple[Slice, list[int]] | None:
    """The slice of a dense array that has the layout's elements, and the axis where each long axis of it lies."""
    dense = row_major(shape)
    start = [layout.offset // stride % size for size, stride in zip(shape, dense, strict=True)]
    step, count, axes = [1] * len(shape), [1] * len(shape), []
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if size > 1:
            axis = next((axis for axis, unit in enumerate(dense) if shape[axis] > 1 and stride % unit == 0), None)
            if axis is None or axis in axes or not stride:
                return None
            step[axis], count[axis] = stride // dense[axis], size
            if not 0 <= start[axis] + (size - 1) * step[axis] < shape[axis]:
                return None
            axes.append(axis)
    return Slice(tuple(start), tuple(step), tuple(count)), axes


def _cut(shape: Shape, axis: int, start: int, count: int, step: int = 1) -> Slice:
    rank = len(shape)
    return Slice(with_size((0,) * rank, axis, start), with_size((1,) * rank, axis, step), with_size(shape, axis, count))


def _without_gather(shape: Shape, view: Strided) -> list[View] | None:
    """Where each axis fits within one stride of the next, slices and reshapes peel them off, the widest first."""
    axis, start, result = view.axis, view.start, view.result(shape)
    if 0 in result:
        return [_cut(shape, axis, 0, 0), Reshape(result)]
    sizes, strides = view.sizes, view.strides
    moving = [at for at in memory_order(strides) if sizes[at] > 1 and strides[at]]
    views: list[View] = [] if moving else [_cut(shape, axis, start, 1)]
    for done, at in enumerate(moving):
        size, stride, here = sizes[at], strides[at], axis + done
        if at == moving[-1]:
            views.append(_cut(shape, here, start, size, stride))
            break
        first = min(start, shape[here] - size * stride)
        reach = sum((sizes[inner] - 1) * strides[inner] for inner in moving[done + 1 :])
        if first < 0 or strides[moving[-1]] < 0 or start - first + reach >= stride:
            return None
        views.append(_cut(shape, here, first, size * stride))
        shape, start = (*shape[:here], size, stride, *shape[here + 1 :]), start - first
        views.append(Reshape(shape))
    if moving:
        order = [axis + moving.index(at) for at in sorted(moving)]
        views.append(Permute((*range(axis), *order, *range(axis + len(moving), len(shape)))))
    once = [size if at in moving else 1 for at, size in enumerate(sizes)]
    return [*views, Reshape((*result[:axis], *once, *result[axis + len(sizes) :])), Broadcast(result)]


def _changing(shape: Shape, views: Views) -> Steps:
    """The views as steps, less those that do nothing."""
    steps: list[Step] = []
    for view in views:
        result = shape_after(shape, view)
        reorders = isinstance(view, Strided) or (isinstance(view, Slice) and min(view.step, default=1) < 0)
        if result != shape or reorders or (isinstance(view, Permute) and list(view.order) != sorted(view.order)):
            steps.append((view, shape))
        shape = result
    return tuple(steps)


def steps_of(shape: Shape, view: View | Strided) -> Steps:
    if isinstance(view, Strided) and (views := _without_gather(shape, view)):
        return _changing(shape, views)
    return ((view, shape),)


def steps_to(layout: Layout) -> Steps:
    """Steps from the storage to the layout's elements, as many as its rank needs, however it came about."""
    assert layout.origin is not None
    steps, shape = layout.origin
    found = None if 0 in layout.shape else as_region(layout, shape)
    if found is None:
        flat = (math.prod(shape),)
        return steps + _changing(shape, [Reshape(flat)]) + steps_of(flat, Strided(0, layout.offset, *layout[:2]))
    region, axes = found
    long = Reshape(tuple(region.shape[axis] for axis in sorted(axes)))
    return steps + _changing(
        shape, [region, long, Permute(tuple(map(sorted(axes).index, axes))), Reshape(layout.shape)]
    )

"""The kinds of view. A rule gives the steps that make one, and its layout in PyTorch, or None if it has none.

Several kinds come down to the same steps, and differ only in the strides of axes of size 1. Those still count, since
PyTorch reads from them whether a tensor is channels-last.
"""

from minidl.core.primitives import Permute, Reshape, Slice, View
from minidl.core.spec import Shape
from minidl.tensor.layouts import Layout, Views, layout_after, shape_after
from minidl.tensor.steps import Strided

Plan = tuple[Views, Layout | None]


def primitive(layout: Layout, view: View) -> Plan:
    shape_after(layout.shape, view)  # refuses bad input
    return [view], layout_after(layout, view)


def reshaped(layout: Layout, shape: Shape) -> Plan:
    return primitive(layout, Reshape(shape))


def regrouped(layout: Layout, axes: tuple[int, ...]) -> Plan:
    """Drops and adds axes of size 1. Each of `axes` is one to keep, or `~axis` for a new one in front of that."""
    return selected(layout, (0,) * len(layout.shape), (1,) * len(layout.shape), layout.shape, axes)


def selected(layout: Layout, start: Shape, step: Shape, counts: Shape, axes: tuple[int, ...]) -> Plan:
    """A slice, and then `regrouped`."""
    sizes, strides = (*layout.shape, 1), (*layout.strides, 1)
    result = layout.moved(
        [counts[axis] if axis >= 0 else 1 for axis in axes],
        [strides[axis] * step[axis] if axis >= 0 else sizes[~axis] * strides[~axis] for axis in axes],
        sum(map(int.__mul__, layout.strides, start)),
    )
    if counts == layout.shape:
        return [Reshape(result.shape)], result
    region = Slice(start, tuple([by if count > 1 else 1 for by, count in zip(step, counts, strict=True)]), counts)
    return [region] if counts == result.shape else [region, Reshape(result.shape)], result


def windows(layout: Layout, axis: int, size: int, step: int) -> Plan:
    """Puts two axes in the place of one: the windows, and the elements of each."""
    view = Strided(axis, 0, ((layout.shape[axis] - size) // step + 1, size), (step, 1))
    before, stride, after = layout.strides[:axis], layout.strides[axis], layout.strides[axis + 1 :]
    return [view], layout.moved(view.result(layout.shape), (*before, stride * step, stride, *after))


def strided(layout: Layout, start: int, sizes: Shape, strides: tuple[int, ...]) -> Plan:
    """Of a flat tensor without gaps."""
    return [Strided(0, start, sizes, strides)], layout.moved(sizes, strides, start)


def diagonal(layout: Layout, offset: int) -> Plan:
    """Of the last two axes. In a flattened matrix, a diagonal is a slice in steps of one row and one column."""
    *batch, rows, columns = layout.shape
    *outer, down, across = layout.strides
    views: list[View] = []
    if down < across:  # so that flattening is likely to move no data
        views.append(Permute((*range(len(batch)), len(batch) + 1, len(batch))))
        rows, columns, down, across, offset = columns, rows, across, down, -offset
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    row, column = (max(-offset, 0), max(offset, 0)) if count else (0, 0)
    start, step = (*[0] * len(batch), row * columns + column), (*[1] * len(batch), columns + 1)
    views += [Reshape((*batch, rows * columns)), Slice(start, step, (*batch, count))]
    return views, layout.moved((*batch, count), (*outer, down + across), row * down + column * across)

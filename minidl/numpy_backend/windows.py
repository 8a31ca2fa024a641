"""Sliding windows over channels-last arrays, and the chunks that keep the work in cache."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minidl.core.geometry import Axis, Window
from minidl.core.spec import Shape
from minidl.numpy_backend.layout import empty_in_order

Chunk = tuple[slice, ...]


def chunks(shape: Shape, limit: int) -> Iterator[Chunk]:
    """Cuts the positions of `shape` into boxes of at most `limit`, each of them one run in row-major order."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= max(limit, 1))
    count = -(-shape[axis] // max(limit // math.prod(shape[axis + 1 :]), 1))
    whole = tuple(slice(0, size) for size in shape[axis + 1 :])
    for outer in product(*map(range, shape[:axis])):
        for part in range(count):
            cut = slice(part * shape[axis] // count, (part + 1) * shape[axis] // count)
            yield (*(slice(at, at + 1) for at in outer), cut, *whole)


def empty_image(shape: Shape, like: np.ndarray, planar: bool) -> np.ndarray:
    """[N, *spatial, C], contiguous, or with each channel in a plane of its own."""
    last = len(shape) - 1
    return empty_in_order(shape, like.dtype, (last, *range(last)) if planar else tuple(range(last + 1)))


def _padded(source: np.ndarray, window: Window, planar: bool) -> np.ndarray:
    """[N, *spatial, C] with the window's zeros around it. Negative padding crops."""
    kept = [slice(max(-axis.before, 0), max(axis.input + min(axis.after, 0), 0)) for axis in window.axes]
    source = source[(slice(None), *kept)]
    if not planar and all(axis.before <= 0 and axis.after <= 0 for axis in window.axes):
        return np.ascontiguousarray(source)
    sizes = [axis.before + axis.input + axis.after for axis in window.axes]
    result = empty_image((len(source), *sizes, source.shape[-1]), source, planar)
    inside = result
    for position, axis in enumerate(window.axes, 1):
        lead, start = (slice(None),) * position, max(axis.before, 0)
        stop = start + source.shape[position]
        inside[(*lead, slice(start))] = inside[(*lead, slice(stop, None))] = 0
        inside = inside[(*lead, slice(start, stop))]
    inside[...] = source
    return result


def patches(source: np.ndarray, window: Window, planar: bool = False) -> np.ndarray:
    """A view [N, *output, *kernel, C] of what each output reads from [N, *spatial, C]."""
    rank = window.rank
    spans = [axis.span for axis in window.axes]
    view = sliding_window_view(_padded(source, window, planar), spans, axis=tuple(range(1, rank + 1)))
    steps = [slice(None, None, step) for step in (1, *window.stride, 1, *window.dilation)]
    return np.moveaxis(view[tuple(steps)], rank + 1, -1)


def _reach(axis: Axis, tap: int, outputs: slice) -> tuple[slice, slice] | None:
    offset = tap * axis.dilation - axis.before
    first = max(outputs.start, -(offset // axis.stride))
    last = min(outputs.stop - 1, (axis.input - 1 - offset) // axis.stride)
    if first > last:
        return None
    inputs = slice(first * axis.stride + offset, last * axis.stride + offset + 1, axis.stride)
    return slice(first - outputs.start, last + 1 - outputs.start), inputs


def tap_regions(window: Window, chunk: Chunk) -> Iterator[tuple[int, Chunk, Chunk]]:
    """For each tap: its number, the part of the chunk for which it misses the padding, and the inputs it reads."""
    per_axis = [
        [_reach(axis, tap, outputs) for tap in range(axis.kernel)]
        for axis, outputs in zip(window.axes, chunk[1:], strict=True)
    ]
    for number, reaches in enumerate(product(*per_axis)):
        if all(reaches):
            outputs, inputs = zip(*reaches, strict=True)
            yield number, (slice(None), *outputs), (chunk[0], *inputs)

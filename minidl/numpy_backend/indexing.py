"""Gather, scatter and sort."""

import numpy as np

from minidl.core import dtypes
from minidl.core.errors import IndexRangeError
from minidl.core.primitives import Gather, Nonzero, Scatter, Sort
from minidl.numpy_backend.layout import inverse, memory_order, widened, without_repeats


def _check_range(name: str, index: np.ndarray, axis: int, size: int) -> None:
    if index.size:
        distinct = without_repeats(index)
        for extreme in (distinct.min(), distinct.max()):
            if not 0 <= extreme < size:
                raise IndexRangeError(f"{name}: index {extreme} is out of range for axis {axis} with size {size}")


def gather(primitive: Gather, source: np.ndarray, index: np.ndarray) -> np.ndarray:
    axis = primitive.axis
    _check_range("gather", index, axis, source.shape[axis])
    distinct = without_repeats(index)
    if not distinct.size or not distinct.size == distinct.shape[axis] == index.shape[axis]:
        return np.take_along_axis(source, index, axis)
    # One list of positions serves every line, so whole blocks are copied.
    order = memory_order(source)
    stored, rows = source.transpose(order), distinct.reshape(-1)
    if not stored.flags.c_contiguous:  # `take` would first copy all of it
        return source[(slice(None),) * axis + (rows,)]
    return stored.take(rows, order.index(axis)).transpose(inverse(order))


def scatter(primitive: Scatter, base: np.ndarray, index: np.ndarray, values: np.ndarray) -> np.ndarray:
    _check_range("scatter", index, primitive.axis, base.shape[primitive.axis])
    coordinates: list[np.ndarray] = list(np.indices(values.shape, sparse=True))
    coordinates[primitive.axis] = index
    # `ufunc.at` adds one value at a time, so floats get the headroom of float64.
    adds_floats = primitive.mode == "add" and dtypes.from_numpy(base.dtype).is_floating_point
    result = base.astype(np.float64 if adds_floats else base.dtype, order="C")
    steps = [stride // result.itemsize for stride in result.strides]
    cells = np.ravel(sum(coordinate * step for coordinate, step in zip(coordinates, steps, strict=True)))
    if primitive.mode == "add":
        np.add.at(result.reshape(-1), cells, values.astype(result.dtype, copy=False).ravel())
    else:
        np.put(result, cells, values)
    return result.astype(base.dtype, copy=False)


def sort(primitive: Sort, source: np.ndarray) -> np.ndarray:
    axis, keys = primitive.axis, widened(source)
    if not primitive.descending:
        return np.argsort(keys, axis, kind="stable")
    # Reversing before and after keeps ties in their first order, and puts NaN in front.
    return source.shape[axis] - 1 - np.flip(np.argsort(np.flip(keys, axis), axis, kind="stable"), axis)


def nonzero(primitive: Nonzero, mask: np.ndarray) -> np.ndarray:
    return np.flatnonzero(mask)

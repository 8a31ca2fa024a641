"""Reductions as trees. NumPy sums pairwise along the innermost axis only, and one by one along any other."""

import math
from collections.abc import Iterable
from itertools import groupby

import numpy as np

from minidl.core import dtypes
from minidl.core.primitives import Reduce
from minidl.numpy_backend.layout import inverse, memory_order, widened
from minidl.numpy_backend.pointwise import evaluate

FAN_IN = 16
COMBINE: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def reduce(primitive: Reduce, source: np.ndarray) -> np.ndarray | tuple[np.ndarray, ...]:
    if primitive.op in ("argmax", "argmin"):
        find = np.argmax if primitive.op == "argmax" else np.argmin
        return find(widened(source), axis=primitive.axes[0], keepdims=True).astype(np.int64, copy=False)
    values = source.astype(dtypes.compute_dtype(primitive.dtype).numpy, copy=False)
    if primitive.op == "moments":
        return tuple(result.astype(primitive.dtype.numpy, copy=False) for result in _moments(values, primitive.axes))
    return reduce_axes(COMBINE[primitive.op], values, primitive.axes).astype(primitive.dtype.numpy, copy=False)


def reduce_axes(combine: np.ufunc, values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    if not axes:
        return values.copy(order="K")
    if values.size <= FAN_IN:
        return combine.reduce(values, axis=axes, dtype=values.dtype, keepdims=True)
    order = memory_order(values)
    values = values.transpose(order)
    shape = list(values.shape)
    # Reduced axes that are neighbours in memory count as one.
    for reduced, run in groupby(range(len(order)), key=lambda position: order[position] in axes):
        if reduced:
            positions = list(run)
            start, stop = positions[0], positions[-1] + 1
            values = _fold(combine, values.reshape(math.prod(shape[:start]), -1, math.prod(shape[stop:])))
            shape[start:stop] = [1] * len(positions)
    return values.reshape(shape).transpose(inverse(order))


def _fold(combine: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Reduces the middle axis of three. Each level combines FAN_IN long slabs, which is both fast and accurate."""
    outer, length, inner = values.shape
    if inner == 1:
        return combine.reduce(np.ascontiguousarray(values).reshape(outer, length), axis=1, dtype=values.dtype)
    while length >= 2 * FAN_IN:
        length //= FAN_IN
        slabs, rest = values[:, : length * FAN_IN], values[:, length * FAN_IN :]
        values = combine.reduce(slabs.reshape(outer, FAN_IN, length, inner), axis=1, dtype=values.dtype)
        if rest.size:
            combine(values[:, 0], combine.reduce(rest, axis=1, dtype=values.dtype), out=values[:, 0])
    return combine.reduce(values, axis=1, dtype=values.dtype)


def _moments(values: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Two passes. The second also measures the rounding error of the first, and takes it out."""
    count = math.prod(values.shape[axis] for axis in axes)
    pivot = np.asarray(reduce_axes(np.add, values, axes) / count)
    deviations = evaluate(np.subtract, [values, pivot], values.shape, values.dtype)
    error = reduce_axes(np.add, deviations, axes) / count
    squares = reduce_axes(np.add, np.square(deviations, out=deviations), axes) / count
    return np.where(np.isfinite(error), pivot + error, pivot), np.asarray(np.maximum(squares - error * error, 0))


def pairwise_total(terms: Iterable[np.ndarray]) -> np.ndarray:
    """Adds a stream of arrays as a binary tree, holding one partial sum per level. It overwrites the terms."""
    partials: list[np.ndarray] = []
    for count, term in enumerate(terms, 1):
        while count % 2 == 0:
            term += partials.pop()
            count //= 2
        partials.append(term)
    total = partials.pop()
    while partials:
        total += partials.pop()
    return total

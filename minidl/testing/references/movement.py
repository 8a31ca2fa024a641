"""Moves by explicit positions, without NumPy's slicing rules."""

import math

import numpy as np

from minidl.core import dtypes
from minidl.core.primitives import (
    Broadcast,
    Concat,
    Gather,
    Nonzero,
    Pad,
    Permute,
    Resample,
    Reshape,
    Scatter,
    Slice,
    Sort,
)
from minidl.core.primitives.base import with_size
from minidl.testing.tolerances import Expected, sum_error


def positions(region: Slice) -> tuple[np.ndarray, ...]:
    """An index for the cells of `region`."""
    lines = zip(region.start, region.step, region.shape, strict=True)
    return np.ix_(*[start + step * np.arange(count) for start, step, count in lines])


def reshape(primitive: Reshape, source: np.ndarray) -> Expected:
    return Expected(source.flatten().reshape(primitive.shape))


def permute(primitive: Permute, source: np.ndarray) -> Expected:
    return Expected(np.moveaxis(source, primitive.order, range(source.ndim)))


def broadcast(primitive: Broadcast, source: np.ndarray) -> Expected:
    return Expected(np.full(primitive.shape, source))


def sliced(primitive: Slice, source: np.ndarray) -> Expected:
    return Expected(np.asarray(source[positions(primitive)]))


def pad(primitive: Pad, source: np.ndarray) -> Expected:
    result = np.full(primitive.shape, primitive.value).astype(source.dtype)
    result[positions(primitive.region)] = source
    return Expected(result)


def concat(primitive: Concat, *sources: np.ndarray) -> Expected:
    slices = [part for source in sources for part in np.moveaxis(source, primitive.axis, 0)]
    return Expected(np.stack(slices, primitive.axis) if slices else sources[0])


def _addresses(axis: int, index: np.ndarray, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """For each cell of `shape`, in row-major order, the cell that the index names."""
    index = np.broadcast_to(index, shape)
    return [with_size(cell, axis, int(index[cell])) for cell in np.ndindex(shape)]


def gather(primitive: Gather, source: np.ndarray, index: np.ndarray) -> Expected:
    shape = with_size(source.shape, primitive.axis, index.shape[primitive.axis])
    values = [source[address] for address in _addresses(primitive.axis, index, shape)]
    return Expected(np.array(values, source.dtype).reshape(shape))


def scatter(primitive: Scatter, base: np.ndarray, index: np.ndarray, values: np.ndarray) -> Expected:
    dtype = dtypes.from_numpy(base.dtype)
    wide = np.float64 if dtype.is_floating_point else base.dtype
    result, magnitude = base.astype(wide), np.abs(base.astype(np.float64))
    for address, value in zip(_addresses(primitive.axis, index, values.shape), values.astype(wide).flat, strict=True):
        result[address] = result[address] + value if primitive.mode == "add" else value
        magnitude[address] += abs(float(value))
    if primitive.mode == "set" or not dtype.is_floating_point:
        return Expected(result)
    return Expected(result, sum_error(dtype, values.shape[primitive.axis]) * magnitude)


def resample(primitive: Resample, source: np.ndarray, *tables: np.ndarray) -> Expected:
    def applied(values: np.ndarray, weights: list[np.ndarray]) -> np.ndarray:
        for axis, index, weight in zip(primitive.axes, tables[::2], weights, strict=True):
            cells = np.moveaxis(values, axis, 0)
            sums = np.zeros((index.shape[1], *cells.shape[1:]))
            for tap, output in np.argwhere(weight):
                sums[output] += weight[tap, output] * cells[index[tap, output]]
            values = np.moveaxis(sums, 0, axis)
        return values

    wide, weights = source.astype(np.float64), [weight.astype(np.float64) for weight in tables[1::2]]
    error = sum_error(dtypes.from_numpy(source.dtype), math.prod(map(len, weights)))
    return Expected(applied(wide, weights), error * applied(np.abs(wide), list(map(np.abs, weights))))


def sort(primitive: Sort, source: np.ndarray) -> Expected:
    keys = source.astype(dtypes.compute_dtype(dtypes.from_numpy(source.dtype)).numpy)
    lines = np.moveaxis(keys, primitive.axis, -1)
    result = np.empty(lines.shape, np.int64)
    for cell in np.ndindex(lines.shape[:-1]):
        ranks = [(1, 0) if value != value else (0, value) for value in lines[cell].tolist()]
        result[cell] = sorted(range(len(ranks)), key=ranks.__getitem__, reverse=primitive.descending)
    return Expected(np.moveaxis(result, -1, primitive.axis))


def nonzero(primitive: Nonzero, mask: np.ndarray) -> Expected:
    return Expected(np.array([at for at, chosen in enumerate(mask.tolist()) if chosen], np.int64))

"""Sparse linear maps along axes. A backend need not run them: they have a composition from the other primitives."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from minidl.core import dtypes
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.geometry import MAX_SPATIAL_RANK
from minidl.core.primitives.arithmetic import Pointwise, Reduce
from minidl.core.primitives.attention import Run
from minidl.core.primitives.base import Primitive, common_float_dtype, require_axis, with_fields, with_size
from minidl.core.primitives.indexing import Gather
from minidl.core.primitives.movement import Reshape, Slice
from minidl.core.spec import Shape, Spec

_UNROLLED_TAPS = 8  # up to here each tap is a gather of its own, and they fuse into one pointwise pass


def weighted_sum(run: Run, axis: int, shape: Shape, weights: Spec, source: Any, index: Any, weight: Any) -> Any:
    """One axis of `Resample`, for a source of any dtype. The result has the weights'."""
    (taps, outputs), dtype = weights

    def one(primitive: Primitive, *operands: Any) -> Any:
        return run(primitive, *operands)[0]

    def terms(first: int, count: int) -> Any:
        rows, along = Slice((first, 0), (1, 1), (count, outputs)), with_size((1,) * len(shape), axis, count * outputs)
        positions, shares = (one(Reshape(along), one(rows, table)) for table in (index, weight))
        products = one(Pointwise("mul", dtype), one(Gather(axis, in_range=True), source, positions), shares)
        return one(Pointwise("where", dtype), one(Pointwise("ne", dtype), shares, 0), products, 0)

    if taps <= _UNROLLED_TAPS:
        return reduce(lambda a, b: one(Pointwise("add", dtype), a, b), (terms(tap, 1) for tap in range(taps)))
    split = one(Reshape((*shape[:axis], taps, outputs, *shape[axis + 1 :])), terms(0, taps))
    return one(Reshape(with_size(shape, axis, outputs)), one(Reduce("sum", (axis,), dtype), split))


@with_fields
class Resample(Primitive):
    """(source, then an index and a weight for each of up to three `axes`): outputs are weighted sums of a few cells.

    Both tables are [taps, outputs]. Along an axis, output o is the sum over t of weight[t, o] * source[index[t, o]].
    Indices are int64, and the caller knows them to be in range. Weights and sums are in the compute type, and the
    result is rounded once. A tap of weight 0 adds nothing, not even a NaN.
    """

    axes: tuple[int, ...]

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        source, *tables = operands
        if not 1 <= len(self.axes) <= MAX_SPATIAL_RANK or list(self.axes) != sorted(set(self.axes)):
            raise ShapeError(f"resample: takes 1 to {MAX_SPATIAL_RANK} axes in rising order, got {self.axes}")
        if len(tables) != 2 * len(self.axes):
            raise TypeError(f"{self}: takes {2 * len(self.axes)} tables, got {len(tables)}")
        shape, wide = source.shape, dtypes.compute_dtype(common_float_dtype("resample", input=source))
        for axis, index, weight in zip(self.axes, tables[::2], tables[1::2], strict=True):
            require_axis("resample", axis, shape)
            if index.shape != weight.shape or len(index.shape) != 2 or not index.shape[0] or not shape[axis]:
                raise ShapeError(
                    f"resample: axis {axis} of {source.shape} needs a cell, and two tables of [taps, outputs] with a "
                    f"tap, got {index.shape} and {weight.shape}"
                )
            if (index.dtype, weight.dtype) != (dtypes.int64, wide):
                given = f"{index.dtype.name} and {weight.dtype.name}"
                raise DTypeError(f"resample: the index must be int64 and the weight {wide.name}, got {given}")
            shape = with_size(shape, axis, index.shape[1])
        return (Spec(shape, source.dtype),)

    def compose(self, run: Run, specs: Sequence[Spec], operands: Sequence[Any]) -> list[Any]:
        """The last axis first. This takes integers too, and any number of axes."""
        result, shape = operands[0], specs[0].shape
        for number, axis in reversed(list(enumerate(self.axes))):
            weights = specs[2 * number + 2]
            result = weighted_sum(run, axis, shape, weights, result, *operands[2 * number + 1 : 2 * number + 3])
            shape = with_size(shape, axis, weights.shape[1])
        dtype = specs[0].dtype
        return [result if dtype is specs[2].dtype else run(Pointwise("cast", dtype), result)[0]]


def tap_count(tables: Sequence[Shape]) -> int:
    """How many cells each output reads, given the shapes of all tables."""
    return math.prod(shape[0] for shape in tables[::2])

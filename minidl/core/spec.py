"""What the core knows of an array: its shape and dtype, never its strides."""

import math
from typing import NamedTuple

from minidl.core.dtypes import DType
from minidl.core.errors import ShapeError

Shape = tuple[int, ...]

MAX_RANK = 16
MAX_ELEMENTS = 1 << 59  # so that a count of bytes fits a signed 64-bit integer


class Spec(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def check_shape(name: str, shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise ShapeError(f"{name}: a tensor has at most {MAX_RANK} axes, got {len(shape)}")
    if any(size < 0 for size in shape):
        raise ShapeError(f"{name}: sizes must not be negative, got {shape}")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ShapeError(f"{name}: a tensor has at most 2^59 elements, got shape {shape}")
    return shape


def broadcast_shapes(name: str, *shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ShapeError(
                    f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast; "
                    f"sizes {result[axis]} and {size} on axis {axis} must be equal, or one of them 1"
                )
    return tuple(result)

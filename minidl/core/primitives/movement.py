"""Primitives that rearrange elements without changing them."""

import math

from minidl.core.dtypes import Number
from minidl.core.errors import ShapeError
from minidl.core.primitives.base import (
    Primitive,
    View,
    common_dtype,
    require_axis,
    require_shape,
    with_fields,
    with_size,
)
from minidl.core.spec import Shape, Spec, check_shape


@with_fields
class Reshape(View):
    """The same elements, in row-major order, under another shape."""

    shape: Shape

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        (source,) = operands
        if math.prod(check_shape("reshape", self.shape)) != source.size:
            raise ShapeError(f"reshape: shape {self.shape} cannot hold the {source.size} elements of {source.shape}")
        return (Spec(self.shape, source.dtype),)


@with_fields
class Permute(View):
    """Result axis i is the operand's axis `order[i]`."""

    order: tuple[int, ...]

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        (source,) = operands
        if sorted(self.order) != list(range(len(source.shape))):
            raise ShapeError(f"permute: order {self.order} must name each axis of {source.shape} once")
        return (Spec(tuple(source.shape[axis] for axis in self.order), source.dtype),)


@with_fields
class Broadcast(View):
    """Repeats axes of size 1, and may add leading axes."""

    shape: Shape

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        (source,) = operands
        pairs = zip(reversed(source.shape), reversed(check_shape("expand", self.shape)), strict=False)
        if len(source.shape) > len(self.shape) or any(old not in (1, new) for old, new in pairs):
            raise ShapeError(f"expand: only axes of size 1 can grow, so {source.shape} cannot become {self.shape}")
        return (Spec(self.shape, source.dtype),)


@with_fields
class Slice(View):
    """Result index i on an axis reads `start + i * step`. A step may be negative."""

    start: tuple[int, ...]
    step: tuple[int, ...]
    shape: Shape

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        (source,) = operands
        for start, step, count, size in zip(self.start, self.step, self.shape, source.shape, strict=True):
            if step == 0 or count < 0 or (count and not (0 <= start < size and 0 <= start + (count - 1) * step < size)):
                raise ShapeError(f"slice: {count} elements from {start} in steps of {step} leave an axis of {size}")
        return (Spec(self.shape, source.dtype),)


@with_fields
class Pad(Primitive):
    """The transpose of `Slice`: an array of `shape` full of `value`, with the operand placed in `region`."""

    region: Slice
    shape: Shape
    value: Number = 0

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        (source,) = operands
        result = Spec(check_shape("pad", self.shape), source.dtype)
        require_shape("pad", "the input", source, self.region.infer(result)[0].shape)
        return (result,)


@with_fields
class Concat(Primitive):
    axis: int
    opaque: bool = False  # a hint: a compiler is not to take the result for its parts, and share work between them

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        first = operands[0]
        require_axis("cat", self.axis, first.shape)
        for other in operands[1:]:
            common_dtype("cat", first=first, other=other)
            same_rank = len(other.shape) == len(first.shape)
            if not same_rank or with_size(other.shape, self.axis, 0) != with_size(first.shape, self.axis, 0):
                raise ShapeError(
                    f"cat: shapes may differ on axis {self.axis} only, got {first.shape} and {other.shape}"
                )
        total = sum(operand.shape[self.axis] for operand in operands)
        return (Spec(with_size(first.shape, self.axis, total), first.dtype),)

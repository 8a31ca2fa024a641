"""Optional primitives by which a mask passes from one program to another at one bit an element.

minidl's own operations never use them, so a backend need not have them.
"""

from minidl.core import dtypes
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.primitives.base import Primitive, with_fields
from minidl.core.spec import Spec


@with_fields
class PackBits(Primitive):
    """Each eight bools along the last axis as one uint8, with the first in the lowest bit."""

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        ((shape, dtype),) = operands
        if dtype is not dtypes.bool_:
            raise DTypeError(f"PackBits: takes bool, got {dtype.name}")
        if not shape or shape[-1] % 8:
            raise ShapeError(f"PackBits: the last axis must be a multiple of 8, got shape {shape}")
        return (Spec((*shape[:-1], shape[-1] // 8), dtypes.uint8),)


@with_fields
class UnpackBits(Primitive):
    """The inverse of `PackBits`."""

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        ((shape, dtype),) = operands
        if dtype is not dtypes.uint8:
            raise DTypeError(f"UnpackBits: takes uint8, got {dtype.name}")
        if not shape:
            raise ShapeError("UnpackBits: needs at least one axis, got shape ()")
        return (Spec((*shape[:-1], shape[-1] * 8), dtypes.bool_),)

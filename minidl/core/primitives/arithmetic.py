"""Primitives that compute element by element, reduce, or make values from nothing."""

from typing import NamedTuple

from minidl.core import dtypes
from minidl.core.dtypes import DType, Kind, Number
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.primitives.base import Primitive, require_axis, require_shape, with_fields
from minidl.core.spec import Shape, Spec, broadcast_shapes, check_shape


class Signature(NamedTuple):
    arity: int
    kinds: tuple[Kind, ...]


def _signatures(names: str, arity: int, *kinds: Kind) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), Signature(arity, kinds))


COMPARISONS = ("eq", "ne", "lt", "le")

# `round` goes half to even. `floor_div` and `mod` follow Python's signs, and give 0 for an integer divisor of 0.
# `maximum` and `minimum` pass NaN on. `shift_right` keeps the sign.
POINTWISE_OPS = {
    **_signatures("cast", 1, "bool", "integer", "float"),
    **_signatures("neg abs", 1, "integer", "float"),
    **_signatures("exp expm1 log log1p sqrt rsqrt sin cos tanh sigmoid erf floor ceil round trunc", 1, "float"),
    **_signatures("add sub mul floor_div mod pow maximum minimum", 2, "integer", "float"),
    **_signatures("div atan2", 2, "float"),
    **_signatures("and or xor", 2, "bool", "integer"),
    **_signatures("shift_left shift_right", 2, "integer"),
    **_signatures(" ".join(COMPARISONS), 2, "bool", "integer", "float"),
    **_signatures("where", 3, "bool", "integer", "float"),
}

REDUCE_OPS = ("sum", "prod", "max", "min", "argmax", "argmin", "moments")


@with_fields
class Pointwise(Primitive):
    """`op` on operands that broadcast, each an array or a Python number.

    Every operand, whatever its own dtype, is first converted to `compute_dtype(dtype)`; the condition of `where`
    stays bool. The result is rounded to `dtype`, or is bool for a comparison. `cast` always copies.
    """

    op: str
    dtype: DType

    @property
    def name(self) -> str:
        return self.op

    def infer(self, *operands: Spec | Number) -> tuple[Spec, ...]:
        arity, kinds = POINTWISE_OPS[self.op]
        if len(operands) != arity:
            raise TypeError(f"{self.op}: takes {arity} operands, got {len(operands)}")
        if self.dtype.kind not in kinds:
            raise DTypeError(f"{self.op}: takes {' or '.join(kinds)} types, got {self.dtype.name}")
        if self.op == "where" and isinstance(operands[0], Spec) and operands[0].dtype is not dtypes.bool_:
            raise DTypeError(f"where: the condition must be bool, got {operands[0].dtype.name}")
        shape = broadcast_shapes(self.op, *[operand.shape for operand in operands if isinstance(operand, Spec)])
        return (Spec(shape, dtypes.bool_ if self.op in COMPARISONS else self.dtype),)


@with_fields
class Reduce(Primitive):
    """Reduces `axes` (ascending), which stay with size 1. Works in `compute_dtype(dtype)` and rounds once.

    `max` and `min` pass NaN on. `argmax` and `argmin` take one axis and give the first winner, a NaN if there is one,
    as int64. `moments` gives two results, the mean and the biased variance, and stays accurate far from zero.
    """

    op: str
    axes: tuple[int, ...]
    dtype: DType

    @property
    def name(self) -> str:
        return self.op

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        (source,) = operands
        if self.op not in REDUCE_OPS:
            raise ValueError(f"Reduce: op must be one of {REDUCE_OPS}, got {self.op!r}")
        for axis in self.axes:
            require_axis(self.op, axis, source.shape)
            if source.shape[axis] == 0 and self.op not in ("sum", "prod", "moments"):
                raise ShapeError(f"{self.op}: needs at least one element, but axis {axis} of {source.shape} is empty")
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(source.shape))
        if self.op in ("argmax", "argmin"):
            if len(self.axes) != 1:
                raise ShapeError(f"{self.op}: takes one axis, got {self.axes}")
            return (Spec(shape, dtypes.int64),)
        if self.op == "moments" and not self.dtype.is_floating_point:
            raise DTypeError(f"moments: takes float types, got {self.dtype.name}")
        return (Spec(shape, self.dtype),) * (2 if self.op == "moments" else 1)


@with_fields
class Iota(Primitive):
    """0, 1, ..., size - 1 as int64."""

    size: int

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        return (Spec(check_shape("arange", (self.size,)), dtypes.int64),)


@with_fields
class RandomBits(Primitive):
    """64 random bits an element, as int64, from a state of two int64: (seed, counter).

    Element i, in row-major order, is SplitMix64's mixing function of seed + (counter + i + 1) * 0x9E3779B97F4A7C15,
    so every backend gives the same bits. The caller advances the counter.
    """

    shape: Shape

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        (state,) = operands
        require_shape(self.name, "the state", state, (2,))
        return (Spec(check_shape("rand", self.shape), dtypes.int64),)

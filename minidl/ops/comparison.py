"""Comparisons, logic, and choosing between values."""

import math
from typing import Any

import numpy as np

from minidl.core import dtypes
from minidl.core.dtypes import DType, Number
from minidl.core.errors import DTypeError, ShapeError
from minidl.ops.arguments import Operand, as_operand
from minidl.ops.calling import operation
from minidl.ops.elementary import cast, copied, filled, like_pointwise, pointwise, row_major, widened
from minidl.ops.promotion import finfo, promoted, stored, unify
from minidl.tensor.declaration import Tensor
from minidl.tracing.composites.composite import composite

__all__ = [
    "allclose", "clamp", "clamp_max", "clamp_min", "clip", "copysign", "eq", "equal", "fmax", "fmin", "ge", "greater",
    "greater_equal", "gt", "heaviside", "isclose", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "le", "less",
    "less_equal", "logical_and", "logical_not", "logical_or", "logical_xor", "lt", "masked_fill", "maximum", "minimum",
    "nan_to_num", "ne", "not_equal", "signbit", "where",
]  # fmt: skip


def _rounded(operand: Operand, dtype: DType) -> Operand:
    if isinstance(operand, Tensor):
        return cast(operand, dtype)
    with np.errstate(over="ignore"):
        return float(dtype.numpy.type(operand))


def _compare(op: str, first: Operand, second: Operand) -> Tensor:
    dtype, first, second = unify(op, first, second)
    if dtype is dtypes.bfloat16 or dtype is dtypes.float16:  # so that a tensor filled with 0.1 equals 0.1
        first, second = _rounded(first, dtype), _rounded(second, dtype)
    return pointwise(op, dtype, first, second)


def _mirrored(op: str, input: Tensor, other: Operand) -> Tensor:
    result = _compare(op, other, input)
    return like_pointwise(result, input, other) if isinstance(other, Tensor) else result


@operation
def eq(input: Tensor, other: Operand) -> Tensor:
    return _compare("eq", input, other)


@operation
def ne(input: Tensor, other: Operand) -> Tensor:
    return _compare("ne", input, other)


@operation
def lt(input: Tensor, other: Operand) -> Tensor:
    return _compare("lt", input, other)


@operation
def le(input: Tensor, other: Operand) -> Tensor:
    return _compare("le", input, other)


@operation
def gt(input: Tensor, other: Operand) -> Tensor:
    return _mirrored("lt", input, other)


@operation
def ge(input: Tensor, other: Operand) -> Tensor:
    return _mirrored("le", input, other)


@operation
def logical_not(input: Tensor) -> Tensor:
    return pointwise("eq", input.dtype, input, 0)


@operation
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    return pointwise("and", dtypes.bool_, cast(input, dtypes.bool_), cast(other, dtypes.bool_))


@operation
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    return pointwise("or", dtypes.bool_, cast(input, dtypes.bool_), cast(other, dtypes.bool_))


@operation
def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    return pointwise("xor", dtypes.bool_, cast(input, dtypes.bool_), cast(other, dtypes.bool_))


@operation
def isnan(input: Tensor) -> Tensor:
    return input != input


@operation
def isinf(input: Tensor) -> Tensor:
    return (input.detach().abs() if input.dtype.kind == "float" else input) == math.inf


@operation
def isfinite(input: Tensor) -> Tensor:
    return (input.detach().abs() if input.dtype.kind == "float" else input) < math.inf


@operation
def isposinf(input: Tensor) -> Tensor:
    return input == math.inf


@operation
def isneginf(input: Tensor) -> Tensor:
    return input == -math.inf


@operation
def signbit(input: Tensor) -> Tensor:
    return (input < 0) | ((input == 0) & (1 / input.detach() < 0))


@operation
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    if input.dtype is not other.dtype:
        raise DTypeError(f"isclose: the dtypes must match, got {input.dtype.name} and {other.dtype.name}")
    if rtol < 0 or atol < 0:
        raise RuntimeError(f"isclose: rtol and atol must not be negative, got {rtol} and {atol}")
    wide = dtypes.compute_dtype(input.dtype) if input.dtype.kind == "float" else dtypes.float64
    first, second = cast(input.detach(), wide), cast(other.detach(), wide)
    error = (first - second).abs()
    close = (input == other) | ((error <= atol + rtol * second.abs()) & (error < math.inf))
    return close | (isnan(input) & isnan(other)) if equal_nan else close


@operation
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@operation
def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


@operation
def maximum(input: Tensor, other: Tensor) -> Tensor:
    dtype, first, second = unify("maximum", input, other)
    return pointwise("or" if dtype is dtypes.bool_ else "maximum", dtype, first, second)


@operation
def minimum(input: Tensor, other: Tensor) -> Tensor:
    dtype, first, second = unify("minimum", input, other)
    return pointwise("and" if dtype is dtypes.bool_ else "minimum", dtype, first, second)


@operation
def fmax(input: Tensor, other: Tensor) -> Tensor:
    return like_pointwise(where((input >= other) | isnan(other), input, other), input, other)


@operation
def fmin(input: Tensor, other: Tensor) -> Tensor:
    return like_pointwise(where((input <= other) | isnan(other), input, other), input, other)


@operation
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    """Chooses element by element. With the condition alone, gives the indices where it holds."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    dtype, input, other = unify("where", input, other)
    if condition.dtype is dtypes.uint8:
        condition = cast(condition, dtypes.bool_)
    return pointwise("where", dtype, condition, input, other)


@operation
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    value = as_operand("masked_fill", value)
    if not isinstance(value, Tensor):
        value = stored("masked_fill", value, input.dtype)
    elif value.ndim:
        raise ShapeError(f"masked_fill: value must be a number or a 0-d tensor, got shape {tuple(value.shape)}")
    return row_major(pointwise("where", input.dtype, mask, value, input))


@composite
def _clamp(input: Tensor, least: Operand | None, most: Operand | None, dtype: DType) -> Tensor:
    # Not `maximum` and `minimum`: those halve the gradient of a value that lies on a bound.
    operands = input, least, most
    if least is not None:
        below = pointwise("lt", dtype, input, least)
        input = pointwise("where", dtype, below | (least != least) if _may_be_nan(least) else below, least, input)
    if most is not None:
        above = pointwise("lt", dtype, most, input)
        input = pointwise("where", dtype, above | (most != most) if _may_be_nan(most) else above, most, input)
    return like_pointwise(input, *operands)


def _may_be_nan(bound: Operand) -> bool:
    return bound.dtype.kind == "float" if isinstance(bound, Tensor) else math.isnan(bound)


@operation
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if min is None and max is None:
        raise RuntimeError("clamp: at least one of 'min' and 'max' must not be None")
    bounds = [bound if bound is None else as_operand("clamp", bound) for bound in (min, max)]
    dtype = promoted(input, *[bound for bound in bounds if bound is not None])
    if dtype.kind == "integer":
        bounds = [stored("clamp", bound, dtype) if isinstance(bound, int) else bound for bound in bounds]
    return _clamp(input, bounds[0], bounds[1], dtype)


@operation
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    return clamp(input, min=min)


@operation
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    return clamp(input, max=max)


@operation
def nan_to_num(
    input: Tensor, nan: Number | None = 0.0, posinf: Number | None = None, neginf: Number | None = None
) -> Tensor:
    if input.dtype.kind != "float":
        return copied(input)
    limits = finfo(input.dtype)
    result = where(isnan(input), nan or 0.0, input)
    result = where(isposinf(input), limits.max if posinf is None else posinf, result)
    return where(isneginf(input), limits.min if neginf is None else neginf, result)


@operation
def copysign(input: Tensor, other: Operand) -> Tensor:
    other = as_operand("copysign", other)
    dtype = promoted(input, other, 0.0)
    if not isinstance(other, Tensor):
        other = filled((), other, dtype, input._backend)
    magnitude = widened(cast(input, dtype)).abs()
    return like_pointwise(pointwise("where", dtype, signbit(other), -magnitude, magnitude), input, other)


@operation
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    return pointwise("where", input.dtype, input == 0, values, input > 0)


clip = clamp
greater = gt
greater_equal = ge
less = lt
less_equal = le
not_equal = ne

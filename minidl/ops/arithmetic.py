"""Arithmetic and bitwise operations, with broadcasting and type promotion."""

from typing import Any

from minidl.core import dtypes
from minidl.core.dtypes import DType, Number, compute_dtype
from minidl.core.errors import DTypeError
from minidl.ops.arguments import Operand, as_operand, require_float
from minidl.ops.calling import operation
from minidl.ops.checking import checked
from minidl.ops.elementary import autocast_widens, cast, copied, like_pointwise, pointwise, row_major
from minidl.ops.promotion import floating, promoted, unify, wrapped
from minidl.tensor.declaration import Tensor
from minidl.tracing.composites.composite import composite

__all__ = [
    "abs", "absolute", "add", "addcdiv", "addcmul", "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "div", "divide", "float_power", "floor_divide", "fmod", "lerp", "mul",
    "multiply", "neg", "negative", "positive", "pow", "reciprocal", "remainder", "rsub", "sgn", "sign", "square", "sub",
    "subtract", "true_divide",
]  # fmt: skip


def _scaled(name: str, operand: Operand, factor: Any, dtype: DType) -> Operand:
    """`operand * factor`, not yet rounded to `dtype`."""
    factor = as_operand(name, factor)
    if isinstance(factor, float) and dtype.kind != "float":
        raise DTypeError(f"{name}: the factor must be an integer for {dtype.name} tensors, got {factor}")
    if not isinstance(operand, Tensor) and not isinstance(factor, Tensor):
        return wrapped(operand * factor, dtype)
    return pointwise("and" if dtype is dtypes.bool_ else "mul", compute_dtype(dtype), operand, wrapped(factor, dtype))


@operation
def add(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    dtype, input, other = unify("add", input, other)
    if type(alpha) is not int or alpha != 1:
        other = _scaled("add", other, alpha, dtype)
    return pointwise("or" if dtype is dtypes.bool_ else "add", dtype, input, other)


@operation
def sub(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    dtype, input, other = unify("sub", input, other)
    for operand in (input, other):
        if isinstance(operand, Tensor) and operand.dtype is dtypes.bool_:
            raise DTypeError("sub: a bool tensor cannot be subtracted; use `~`, `^`, or cast it to a number type")
    if type(alpha) is not int or alpha != 1:
        other = _scaled("sub", other, alpha, dtype)
    return pointwise("sub", dtype, input, other)


@operation
def rsub(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    return sub(other, input, alpha=alpha)


@operation
def mul(input: Operand, other: Operand) -> Tensor:
    dtype, input, other = unify("mul", input, other)
    return pointwise("and" if dtype is dtypes.bool_ else "mul", dtype, input, other)


@operation
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        dtype = unify("div", input, other)[0]
        return pointwise("div", floating(dtype), as_operand("div", input), as_operand("div", other))
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode != "trunc":
        raise RuntimeError(f"div: rounding_mode must be None, 'trunc' or 'floor', got {rounding_mode!r}")
    dtype, input, other = _division("div", input, other)
    if dtype.kind == "float":
        return pointwise("trunc", dtype, pointwise("div", dtype, input, other))
    return pointwise("floor_div", dtype, input - _truncated_remainder(dtype, input, other), other)


def _division(name: str, dividend: Operand, divisor: Operand) -> tuple[DType, Operand, Operand]:
    dtype, dividend, divisor = unify(name, dividend, divisor)
    if dtype.kind == "integer":
        rule = f"{name}: ZeroDivisionError: other, the divisor, must not be 0 for integer tensors"
        if not isinstance(divisor, Tensor):
            if divisor == 0:
                raise RuntimeError(rule)
        elif not isinstance(dividend, Tensor) or dividend.numel():
            divisor = checked(divisor, pointwise("ne", dtype, divisor, 0), RuntimeError, rule)
    return dtype, dividend, divisor


@operation
def true_divide(input: Operand, other: Operand) -> Tensor:
    return div(input, other)


@operation
def floor_divide(input: Operand, other: Operand) -> Tensor:
    return pointwise("floor_div", *_division("floor_divide", input, other))


@operation
def remainder(input: Operand, other: Operand) -> Tensor:
    """Has the sign of `other`, like Python's `%`."""
    return pointwise("mod", *_division("remainder", input, other))


@operation
def fmod(input: Operand, other: Operand) -> Tensor:
    """Has the sign of `input`, like C's `%`."""
    return _truncated_remainder(*_division("fmod", input, other))


def _truncated_remainder(dtype: DType, input: Operand, other: Operand) -> Tensor:
    signs_differ = pointwise("ne", dtypes.bool_, input < 0, other < 0)
    if dtype is dtypes.uint8:
        return pointwise("mod", dtype, input, other)
    divisor = pointwise("where", compute_dtype(dtype), signs_differ, wrapped(-other, dtype), other)
    return pointwise("mod", dtype, input, divisor)


@operation
def pow(input: Operand, exponent: Operand) -> Tensor:
    dtype, input, exponent = unify("pow", input, exponent)
    if isinstance(input, Tensor):
        dtype = dtypes.float32 if autocast_widens(input) and dtype.itemsize == 2 else dtype
        if not isinstance(exponent, Tensor):
            if exponent < 0 and dtype.kind != "float":
                raise DTypeError(f"pow: integers to negative integer powers are not allowed, got {exponent}")
            if exponent == 2:
                return pointwise("mul", dtype, input, input)
            if exponent == 1:
                return copied(input, dtype)
            if exponent in (0.5, -0.5):
                return pointwise("sqrt" if exponent > 0 else "rsqrt", dtype, input)
    result = pointwise("pow", dtype, input, exponent)
    return result if isinstance(input, Tensor) else row_major(result)


@operation
def float_power(input: Operand, exponent: Operand) -> Tensor:
    return pointwise("pow", dtypes.float64, as_operand("float_power", input), as_operand("float_power", exponent))


@operation
def square(input: Tensor) -> Tensor:
    return pow(input, 2)


@operation
def reciprocal(input: Tensor) -> Tensor:
    return pointwise("div", dtypes.float32 if autocast_widens(input) else floating(input.dtype), 1, input)


@operation
def neg(input: Tensor) -> Tensor:
    return pointwise("neg", input.dtype, input)


@operation
def positive(input: Tensor) -> Tensor:
    if input.dtype is dtypes.bool_:
        raise DTypeError("positive: takes integer or float types, got bool")
    return input


@operation
def abs(input: Tensor) -> Tensor:
    return pointwise("abs", input.dtype, input)


@composite
def _sign(input: Tensor) -> Tensor:
    # Rounding changes none of these values, and gives the result a gradient of zero in place of none.
    zero = pointwise("where", input.dtype, input != input, 0, input).trunc()
    return pointwise("where", input.dtype, input > 0, 1, pointwise("where", input.dtype, input < 0, -1, zero))


@operation
def sign(input: Tensor) -> Tensor:
    return cast(input != 0, input.dtype) if input.dtype in (dtypes.bool_, dtypes.uint8) else _sign(input)


@operation
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    dtype = promoted(input, tensor1, tensor2)
    product = pointwise("mul", compute_dtype(dtype), _scaled("addcmul", tensor1, value, dtype), tensor2)
    return pointwise("add", dtype, input, product)


@operation
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    require_float("addcdiv", promoted(tensor1, tensor2))
    dtype = promoted(input, tensor1, tensor2)
    quotient = pointwise("div", compute_dtype(dtype), _scaled("addcdiv", tensor1, value, dtype), tensor2)
    return like_pointwise(pointwise("add", dtype, input, quotient), input, tensor1, tensor2)


@operation
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Measured from the nearer end, so that weights of 0 and 1 give `input` and `end` exactly."""
    dtype, weight = promoted(input, end), as_operand("lerp", weight)
    require_float("lerp", dtype)
    wide = compute_dtype(dtype)
    operands = input, end, weight
    if isinstance(weight, Tensor):
        near = weight.abs() < 0.5
        origin = pointwise("where", wide, near, input, end)
        weight = pointwise("where", wide, near, weight, pointwise("sub", wide, weight, 1))
    else:
        origin, weight = (input, weight) if -0.5 < weight < 0.5 else (end, weight - 1)
    step = pointwise("mul", wide, pointwise("sub", wide, end, input), weight)
    return like_pointwise(pointwise("add", dtype, origin, step), *operands)


@operation
def bitwise_and(input: Operand, other: Operand) -> Tensor:
    return pointwise("and", *unify("bitwise_and", input, other))


@operation
def bitwise_or(input: Operand, other: Operand) -> Tensor:
    return pointwise("or", *unify("bitwise_or", input, other))


@operation
def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    return pointwise("xor", *unify("bitwise_xor", input, other))


@operation
def bitwise_not(input: Tensor) -> Tensor:
    if input.dtype.kind == "float":
        raise DTypeError(f"bitwise_not: takes bool or integer types, got {input.dtype.name}")
    return pointwise("xor", input.dtype, input, True if input.dtype is dtypes.bool_ else wrapped(-1, input.dtype))


@operation
def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    return pointwise("shift_left", *unify("bitwise_left_shift", input, other))


@operation
def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    return pointwise("shift_right", *unify("bitwise_right_shift", input, other))


absolute = abs
divide = div
multiply = mul
negative = neg
sgn = sign
subtract = sub

"""Element-by-element arithmetic."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.core import dtypes
from minidl.core.dtypes import Number
from minidl.core.primitives import COMPARISONS, Pointwise
from minidl.core.spec import Shape
from minidl.numpy_backend.layout import common_order, inverse, without_repeats

SMALL = 4096  # up to this many elements, arranging the loops costs more than it saves
LONG_ROW = 512


def _cast(source: np.ndarray, out: np.ndarray) -> None:
    np.copyto(out, source, casting="unsafe")


def _rsqrt(source: np.ndarray, out: np.ndarray) -> None:
    np.divide(1, np.sqrt(source, out=out), out=out)


def _sigmoid(source: np.ndarray, out: np.ndarray) -> None:
    np.exp(np.negative(source, out=out), out=out)
    np.divide(1, np.add(out, 1, out=out), out=out)


def _erf(source: np.ndarray, out: np.ndarray) -> None:
    from scipy.special import erf  # slow to import

    erf(source, out=out)


def _pow(base: np.ndarray, exponent: np.ndarray, out: np.ndarray) -> None:
    if out.dtype.kind != "i":
        np.power(base, exponent, out=out)
        return
    # NumPy refuses negative integer powers. They truncate to 0, except those of 1 and -1.
    negative = exponent < 0
    np.power(base, np.where(negative, exponent & 1, exponent), out=out)
    np.copyto(out, 0, where=negative & (np.abs(base) != 1))


def select(condition: np.ndarray, chosen: np.ndarray, other: np.ndarray, out: np.ndarray) -> None:
    """`np.where` by integer arithmetic on the bits, which has no branch to mispredict and leaks no NaN."""
    if out.size <= SMALL:
        np.copyto(out, np.where(condition, chosen, other))
        return
    bits = np.dtype(f"u{out.itemsize}")
    chosen, other, out = chosen.view(bits), other.view(bits), out.view(bits)
    if other.size == 1 and not other.any():
        np.multiply(chosen, condition, out=out)
    elif chosen.size == 1 and not chosen.any():
        np.multiply(other, ~condition, out=out)
    else:
        np.bitwise_xor(chosen, other, out=out)
        out *= condition
        out ^= other


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cast": _cast,
    "neg": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "rsqrt": _rsqrt,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "erf": _erf,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "trunc": np.trunc,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floor_div": np.floor_divide,
    "mod": np.mod,
    "pow": _pow,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "div": np.divide,
    "atan2": np.arctan2,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "where": select,
}


def pointwise(primitive: Pointwise, *operands: np.ndarray | Number) -> np.ndarray:
    compute = dtypes.compute_dtype(primitive.dtype).numpy
    arrays = [np.asarray(operand) for operand in operands]
    shape = arrays[0].shape if len(arrays) == 1 else np.broadcast(*arrays).shape
    types = [dtypes.bool_.numpy, compute, compute] if primitive.op == "where" else [compute] * len(arrays)
    function = FUNCTIONS[primitive.op]
    if function is not _cast or primitive.dtype.numpy != compute:
        arrays = [without_repeats(array).astype(dtype, copy=False) for array, dtype in zip(arrays, types, strict=True)]
    if primitive.op in COMPARISONS:
        return evaluate(function, arrays, shape, dtypes.bool_.numpy)
    return evaluate(function, arrays, shape, compute).astype(primitive.dtype.numpy, copy=False)


def evaluate(function: Callable[..., Any], arrays: list[np.ndarray], shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
    """Calls `function(*arrays, out=...)`, with a result laid out like the operands and with long inner loops."""
    if math.prod(shape) <= SMALL:
        out = np.empty(shape, dtype)
        function(*arrays, out=out)
        return out
    order = common_order([array for array in arrays if array.shape == shape], len(shape))
    out = np.empty([shape[axis] for axis in order], dtype)
    aligned = [array.reshape((1,) * (len(shape) - array.ndim) + array.shape).transpose(order) for array in arrays]
    function(*[with_long_rows(array, out.shape) for array in aligned], out=out)
    return out.transpose(inverse(order))


def with_long_rows(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Repeats a per-channel operand along the next axes of `shape`, so that NumPy can merge them into one loop."""
    if array.size == 1 or array.shape[-1] != shape[-1]:
        return array
    outer = len(shape) - 1
    while outer and math.prod(shape[outer:]) < LONG_ROW:
        outer -= 1
    repeated = (*array.shape[:outer], *shape[outer:])
    if repeated == array.shape or 4 * math.prod(repeated) > math.prod(shape):
        return array
    return np.broadcast_to(array, repeated).copy()

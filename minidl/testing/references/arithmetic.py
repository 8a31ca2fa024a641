"""Arithmetic on Python's own numbers, one element at a time."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.core import dtypes
from minidl.core.dtypes import DType, Number
from minidl.core.primitives import COMPARISONS, Iota, Pointwise, RandomBits, Reduce
from minidl.testing.tolerances import Expected, epsilon, sum_error

FUNCTION_ULPS = 4  # CUDA's and libm's documented worst case for these functions
WORD = 2**64


def _real(function: Callable[[float], float], poles: dict[float, float] | None = None) -> Callable[[float], float]:
    """IEEE's answer where Python raises."""

    def total(x: float) -> float:
        try:
            return (poles or {})[x] if x in (poles or {}) else function(x)
        except OverflowError:
            return math.inf
        except ValueError:
            return math.nan

    return total


def _whole(function: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: function(x) if math.isfinite(x) else x


def _divide(x: float, y: float) -> float:
    return x / y if y else x * math.copysign(math.inf, y)


def _floor_divide(x: Any, y: Any) -> Any:
    if y == 0:
        return _divide(x, y) if isinstance(x, float) else 0
    return x // y


def _modulo(x: Any, y: Any) -> Any:
    if y == 0:
        return math.nan if isinstance(x, float) else 0
    return x % y


def _power(x: Any, y: Any) -> Any:
    if not isinstance(x, float):
        return pow(x, abs(y), WORD) if y >= 0 or abs(x) == 1 else 0
    try:
        return math.pow(x, y)
    except (ValueError, OverflowError):
        if x < 0 and y % 1:
            return math.nan
        return math.copysign(math.inf, x if y % 2 == 1 else 1)


def _extreme(pick: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: math.nan if any(value != value for value in values) else pick(values)


EXACT: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "neg": operator.neg,
    "abs": abs,
    "floor": _whole(math.floor),
    "ceil": _whole(math.ceil),
    "round": _whole(round),
    "trunc": _whole(math.trunc),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "maximum": _extreme(max),
    "minimum": _extreme(min),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "where": lambda condition, chosen, other: chosen if condition else other,
}
APPROXIMATE: dict[str, Callable[..., Any]] = {
    "exp": _real(math.exp),
    "expm1": _real(math.expm1),
    "log": _real(math.log, {0: -math.inf}),
    "log1p": _real(math.log1p, {-1: -math.inf}),
    "sqrt": _real(math.sqrt),
    "rsqrt": _real(lambda x: _divide(1, math.sqrt(x))),
    "sin": _real(math.sin),
    "cos": _real(math.cos),
    "tanh": math.tanh,
    "sigmoid": lambda x: 1 / (1 + _real(math.exp)(-x)),
    "erf": math.erf,
    "div": _divide,
    "floor_div": _floor_divide,
    "mod": _modulo,
    "pow": _power,
    "atan2": math.atan2,
}


def _array(values: list[Any], shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Floats stay float64. Integers wrap around, as they do in hardware."""
    if dtype.kind == "integer":
        return np.array([int(value) % WORD for value in values], np.uint64).astype(dtype.numpy).reshape(shape)
    return np.array(values, np.float64 if dtype.is_floating_point else np.bool_).reshape(shape)


def pointwise(primitive: Pointwise, *operands: np.ndarray | Number) -> Expected:
    op, compute = primitive.op, dtypes.compute_dtype(primitive.dtype)
    arrays = np.broadcast_arrays(*[np.asarray(operand).astype(compute.numpy) for operand in operands])
    function = EXACT.get(op) or APPROXIMATE[op]
    results = list(map(function, *[array.ravel().tolist() for array in arrays]))
    values = _array(results, arrays[0].shape, dtypes.bool_ if op in COMPARISONS else primitive.dtype)
    if op in EXACT or not compute.is_floating_point:
        return Expected(values)
    return Expected(values, FUNCTION_ULPS * epsilon(compute) * np.abs(values))


def _sum(line: list[Any]) -> Any:
    return math.fsum(line) if line and isinstance(line[0], float) and math.isfinite(sum(line)) else sum(line)


def _first_winner(pick: Callable[..., Any]) -> Callable[[list[Any]], int]:
    return lambda line: next((at for at, value in enumerate(line) if value != value), line.index(pick(line)))


def reduce(primitive: Reduce, source: np.ndarray) -> Expected | list[Expected]:
    op, axes, dtype = primitive.op, primitive.axes, primitive.dtype
    compute = dtypes.compute_dtype(dtypes.from_numpy(source.dtype) if op.startswith("arg") else dtype)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
    length = math.prod(source.shape[axis] for axis in axes)
    table = np.moveaxis(source.astype(compute.numpy), axes, range(-len(axes), 0)).reshape(math.prod(shape), length)

    def each_line(function: Callable[[list[Any]], Any], result: DType = dtype) -> np.ndarray:
        return _array([function(line) for line in table.tolist()], shape, result)

    if op.startswith("arg"):
        return Expected(each_line(_first_winner(max if op == "argmax" else min), dtypes.int64))
    if op in ("max", "min"):
        return Expected(each_line(lambda line: _extreme(max if op == "max" else min)(*line)))
    values = each_line(math.prod if op == "prod" else _sum)
    if not dtype.is_floating_point:
        return Expected(values)
    error = sum_error(dtype, length)
    magnitude = np.abs(table, dtype=np.float64).sum(axis=1).reshape(shape)
    if op != "moments":
        return Expected(values, error * (np.abs(values) if op == "prod" else magnitude))
    mean = values / np.float64(length)
    variance = (np.square(table - mean.reshape(-1, 1)).sum(axis=1) / np.float64(length)).reshape(shape)
    # A stable variance loses deviation * |x| * epsilon, where raw squares lose x * x * epsilon.
    drift = epsilon(compute) * magnitude / length
    return [
        Expected(mean, error * magnitude / length),
        Expected(variance, error * variance + 2 * drift * np.sqrt(variance) + np.square(4 * drift)),
    ]


def iota(primitive: Iota) -> Expected:
    return Expected(np.array(range(primitive.size), np.int64))


def _split_mix(state: int) -> int:
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % WORD
    state = (state ^ state >> 27) * 0x94D049BB133111EB % WORD
    return state ^ state >> 31


def random_bits(primitive: RandomBits, state: np.ndarray) -> Expected:
    seed, counter = state.tolist()
    counts = range(counter + 1, counter + 1 + math.prod(primitive.shape))
    bits = [_split_mix((seed + count * 0x9E3779B97F4A7C15) % WORD) for count in counts]
    return Expected(_array(bits, primitive.shape, dtypes.int64))

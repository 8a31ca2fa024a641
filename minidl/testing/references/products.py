"""Products and sliding windows, straight from their definitions."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minidl.core import dtypes
from minidl.core.geometry import Window
from minidl.core.primitives import Conv, ConvInputGrad, ConvPass, ConvWeightGrad, Matmul, MaxPool, MaxPoolGrad
from minidl.testing.tolerances import Expected, sum_error

Index = tuple[Any, ...]


def _taps(window: Window) -> Iterator[tuple[Index, Index, Index]]:
    """For each tap: its index, the outputs for which it lands inside the input, and the inputs it lands on."""
    for tap in np.ndindex(window.kernel):
        outputs, inputs = [], []
        for axis, r in zip(window.axes, tap, strict=True):
            reads = np.arange(axis.output) * axis.stride - axis.before + r * axis.dilation
            outputs.append(np.flatnonzero((reads >= 0) & (reads < axis.input)))
            inputs.append(reads[outputs[-1]])
        yield (..., *tap), (..., *np.ix_(*outputs)), (..., *np.ix_(*inputs))


def _bounded(
    primitive: Matmul | ConvPass, length: int, compute: Callable[..., np.ndarray], *operands: np.ndarray
) -> Expected:
    """Runs a sum of products on the operands for its value, and on their magnitudes for its error."""
    error = sum_error(dtypes.from_numpy(operands[0].dtype), length, primitive.precision)
    wide = [operand.astype(np.float64) for operand in operands]
    return Expected(compute(*wide), error * compute(*map(np.abs, wide)))


def matmul(primitive: Matmul, left: np.ndarray, right: np.ndarray) -> Expected:
    return _bounded(primitive, left.shape[-1], lambda a, b: np.einsum("...mk,...kn->...mn", a, b), left, right)


def _split(array: np.ndarray, axis: int, groups: int) -> np.ndarray:
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])


def _biased(shape: tuple[int, ...], bias: np.ndarray | None) -> np.ndarray:
    return np.full(shape, 0.0 if bias is None else bias.reshape(-1, *[1] * (len(shape) - 2)))


def conv(primitive: Conv, *operands: np.ndarray) -> Expected:
    geometry, groups = primitive.geometry, primitive.geometry.groups

    def compute(x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        x, w, y = _split(x, 1, groups), _split(w, 0, groups), _split(_biased(geometry.output_shape, bias), 1, groups)
        for tap, outputs, inputs in _taps(geometry.window):
            y[outputs] += np.einsum("ngc...,gkc->ngk...", x[inputs], w[tap])
        return y.reshape(geometry.output_shape)

    return _bounded(primitive, geometry.group_in_channels * geometry.window.taps, compute, *operands)


def conv_input_grad(primitive: ConvInputGrad, *operands: np.ndarray) -> Expected:
    geometry, groups = primitive.geometry, primitive.geometry.groups

    def compute(dy: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        dy, w, dx = _split(dy, 1, groups), _split(w, 0, groups), _split(_biased(geometry.input_shape, bias), 1, groups)
        for tap, outputs, inputs in _taps(geometry.window):
            dx[inputs] += np.einsum("ngk...,gkc->ngc...", dy[outputs], w[tap])
        return dx.reshape(geometry.input_shape)

    return _bounded(primitive, geometry.group_out_channels * geometry.window.taps, compute, *operands)


def conv_weight_grad(primitive: ConvWeightGrad, *operands: np.ndarray) -> Expected:
    geometry, groups = primitive.geometry, primitive.geometry.groups
    space = "pqr"[: geometry.window.rank]

    def compute(x: np.ndarray, dy: np.ndarray) -> np.ndarray:
        x, dy, dw = _split(x, 1, groups), _split(dy, 1, groups), _split(np.zeros(geometry.weight_shape), 0, groups)
        for tap, outputs, inputs in _taps(geometry.window):
            dw[tap] = np.einsum(f"ngk{space},ngc{space}->gkc", dy[outputs], x[inputs])
        return dw.reshape(geometry.weight_shape)

    return _bounded(primitive, geometry.batch * math.prod(geometry.window.output_size), compute, *operands)


def max_pool(primitive: MaxPool, source: np.ndarray) -> list[Expected]:
    shape = (*source.shape[:2], *primitive.window.output_size)
    best, winners = np.full(shape, -np.inf), np.full(shape, -1)
    for number, (_, outputs, inputs) in enumerate(_taps(primitive.window)):
        candidates = source[inputs].astype(np.float64)
        wins = (winners[outputs] < 0) | (candidates > best[outputs]) | np.isnan(candidates)
        best[outputs] = np.where(wins, candidates, best[outputs])
        winners[outputs] = np.where(wins, number, winners[outputs])
    return [Expected(best), Expected(np.maximum(winners, 0))]


def max_pool_grad(primitive: MaxPoolGrad, gradient: np.ndarray, winners: np.ndarray) -> Expected:
    window = primitive.window

    def compute(dy: np.ndarray) -> np.ndarray:
        dx = np.zeros((*dy.shape[:2], *window.input_size))
        for number, (_, outputs, inputs) in enumerate(_taps(window)):
            dx[inputs] += np.where(winners[outputs] == number, dy[outputs], 0)
        return dx

    wide, error = gradient.astype(np.float64), sum_error(dtypes.from_numpy(gradient.dtype), window.taps)
    return Expected(compute(wide), error * compute(np.abs(wide)))

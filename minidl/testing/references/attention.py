"""Attention and its gradient, straight from their definitions."""

import ml_dtypes
import numpy as np

from minidl.core import dtypes
from minidl.core.primitives import Attention, AttentionGrad
from minidl.testing.tolerances import Expected, epsilon, sum_error


def _kept(primitive: Attention, seeds: np.ndarray, queries: int, keys: int) -> np.ndarray:
    low, high = ((seeds >> shift).astype(np.uint32)[..., None, None] for shift in (0, 32))
    bits = np.arange(queries * keys, dtype=np.uint32).reshape(queries, keys) * np.uint32(0x9E3779B9) + low
    bits = (bits ^ bits >> 16 ^ high) * np.uint32(0x7FEB352D)
    return (bits ^ bits >> 15) * np.uint32(0x846CA68B) >= primitive.dropped_below


class _Softmax:
    """The weights before dropout, and `error`, the share by which each may be off before it is rounded."""

    def __init__(self, primitive: Attention, operands: tuple[np.ndarray, ...]) -> None:
        self.dtype, self.precision = dtypes.from_numpy(operands[0].dtype), primitive.precision
        self.query, self.group = operands[0].astype(np.float64), operands[0].shape[1] // operands[1].shape[1]
        self.key, self.value = (np.repeat(x.astype(np.float64), self.group, 1) for x in operands[1:3])
        mask = operands[3].astype(np.float64) if primitive.masked else 0.0
        scores = primitive.scale * self.query @ self.key.mT + mask
        queries, keys = scores.shape[2:]
        if primitive.causal:
            scores = np.where(np.tri(queries, keys, dtype=bool), scores, -np.inf)
        peak = scores.max(3, keepdims=True)
        peak[peak == -np.inf] = 0
        rest = np.logaddexp.reduce(scores - peak, 3, keepdims=True)
        rest[rest == -np.inf] = 0
        self.weights = np.exp(scores - peak - rest)
        self.logsumexp = np.concatenate([peak, rest], 3) if primitive.masked else peak + rest
        sizes = abs(primitive.scale) * np.abs(self.query) @ np.abs(self.key).mT + np.abs(mask)
        largest = np.where(self.weights > 0, sizes, 0).max(3, keepdims=True)
        self.error = 2 * self.sum_error(self.query.shape[3]) * largest + 2 * self.sum_error(keys)
        self.factors: np.ndarray | float = 1.0
        if primitive.dropout:
            self.factors = _kept(primitive, operands[-1], queries, keys) * primitive.kept_scale

    def sum_error(self, length: int) -> float:
        return sum_error(self.dtype, length, self.precision)

    def product(self, left: np.ndarray, slack: np.ndarray, right: np.ndarray) -> Expected:
        """`left` is off by `slack`, and is then rounded to the operands' type."""
        share = epsilon(self.dtype) / 2 + self.sum_error(left.shape[3])
        underflow = float(ml_dtypes.finfo(self.dtype.numpy).smallest_subnormal)
        return Expected(left @ right, (slack + share * np.abs(left) + underflow) @ np.abs(right))


def attention(primitive: Attention, *operands: np.ndarray) -> list[Expected]:
    softmax = _Softmax(primitive, operands)
    weights = softmax.weights * softmax.factors
    return [
        softmax.product(weights, weights * softmax.error, softmax.value),
        Expected(softmax.logsumexp, softmax.error),
    ]


def attention_grad(primitive: AttentionGrad, *operands: np.ndarray) -> list[Expected]:
    softmax, grad, scale = (
        _Softmax(primitive.forward, operands[3:]),
        operands[0].astype(np.float64),
        primitive.forward.scale,
    )
    weights = softmax.weights * softmax.factors
    output, weight_grads = weights @ softmax.value, grad @ softmax.value.mT * softmax.factors
    score_grads = softmax.weights * (weight_grads - (grad * output).sum(3, keepdims=True))
    # A backend may take each row's sum from the output that it is given, or from the weights.
    sizes = np.abs(grad) @ np.abs(softmax.value).mT * softmax.factors
    share = softmax.sum_error(grad.shape[3])
    row_slack = (np.abs(grad) * np.abs(operands[1].astype(np.float64) - output)).sum(3, keepdims=True)
    row_slack += (share + softmax.error) * (softmax.weights * sizes).sum(3, keepdims=True)
    slack = softmax.error * np.abs(score_grads) + softmax.weights * (share * sizes + row_slack)

    def grouped(expected: Expected) -> Expected:
        shape = (*operands[4].shape[:2], softmax.group, *expected.values.shape[2:])
        return Expected(expected.values.reshape(shape).sum(2), np.reshape(np.asarray(expected.slack), shape).sum(2))

    results = [
        softmax.product(score_grads, slack, scale * softmax.key),
        grouped(softmax.product(score_grads.mT, slack.mT, scale * softmax.query)),
        grouped(softmax.product(weights.mT, (weights * softmax.error).mT, grad)),
    ]
    if primitive.mask_grad is not None:
        axes = tuple(axis for axis in range(4) if primitive.mask_grad[axis] == 1)
        slack = slack + softmax.sum_error(score_grads.size // max(np.prod(primitive.mask_grad), 1)) * np.abs(
            score_grads
        )
        results.append(Expected(score_grads.sum(axes, keepdims=True), slack.sum(axes, keepdims=True)))
    return results

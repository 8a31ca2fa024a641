"""Attention and its gradient. A backend need not run them: each has a composition from the other primitives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from minidl.core import dtypes
from minidl.core.dtypes import DType, Number
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.primitives.arithmetic import Iota, Pointwise, Reduce
from minidl.core.primitives.base import Primitive, common_float_dtype, require_shape, with_fields
from minidl.core.primitives.movement import Concat, Permute, Reshape
from minidl.core.primitives.products import Matmul, Precision
from minidl.core.spec import Shape, Spec

# Runs a primitive on operands of the caller's kind: buffers, tensors or a program's values.
Run = Callable[..., Sequence[Any]]

_NAME = "scaled_dot_product_attention"
_WORD = 0xFFFFFFFF


def _require_broadcast(label: str, shape: Shape, scores: Shape) -> None:
    if len(shape) != 4 or any(size not in (1, whole) for size, whole in zip(shape, scores, strict=True)):
        raise ShapeError(f"{_NAME}: {label} {shape} must broadcast to the scores' shape {scores}")


@with_fields
class Attention(Primitive):
    """(query, key, value, mask if `masked`, seeds if `dropout`) -> (output, logsumexp).

    With query [B, H, L, E], key [B, G, S, E] and value [B, G, S, V], the output is softmax(scale Q K' + mask) V, of
    [B, H, L, V]. Each H / G adjacent heads share a key head. The mask has four axes and broadcasts. If `causal`, query
    i sees the keys up to i. A row of scores that are all -inf gives zeros, and a logsumexp of 0. That result is
    [B, H, L, 1] in the compute type; it serves `AttentionGrad`, and has no gradient itself. With a mask it has two
    columns to be added, the largest score and the rest, since a score such as -1e9 would swallow the rest.

    Scores and sums are in the compute type, but the weights may be rounded to the operands' type. The seeds are int64
    of [B, H], and `_Parts.kept` says which weights they drop.
    """

    scale: float
    causal: bool = False
    masked: bool = False
    dropout: float = 0.0
    precision: Precision = "highest"

    @property
    def dropped_below(self) -> int:
        return min(int(self.dropout * 2**32), _WORD)

    @property
    def kept_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        if len(operands) != 3 + self.masked + bool(self.dropout):
            raise TypeError(f"{self}: takes {3 + self.masked + bool(self.dropout)} operands, got {len(operands)}")
        query, key, value = operands[:3]
        dtype = common_float_dtype(_NAME, query=query, key=key, value=value)
        if {len(query.shape), len(key.shape), len(value.shape)} != {4} or 0 in key.shape[1:3]:
            raise ShapeError(f"{_NAME}: needs 4 axes and a key, got {query.shape}, {key.shape} and {value.shape}")
        (batch, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
        require_shape(_NAME, "key", key, (batch, math.gcd(heads, key_heads), keys, width))
        require_shape(_NAME, "value", value, (*key.shape[:3], value.shape[3]))
        if self.masked:
            _require_broadcast("attn_mask", operands[3].shape, (batch, heads, queries, keys))
            common_float_dtype(_NAME, attn_mask=operands[3])
        if self.dropout and operands[-1] != Spec((batch, heads), dtypes.int64):
            raise DTypeError(f"{_NAME}: the seeds must be int64 of shape {(batch, heads)}, got {operands[-1]}")
        rows = (batch, heads, queries)
        return Spec((*rows, value.shape[3]), dtype), Spec((*rows, 1 + self.masked), dtypes.compute_dtype(dtype))

    def compose(self, run: Run, specs: Sequence[Spec], operands: Sequence[Any]) -> list[Any]:
        parts = _Parts(self, run, specs, operands)
        weights, logsumexp = parts.softmax()
        output = parts.product(parts.dropped(weights), parts.value)
        return [parts.narrowed(output, (*specs[0].shape[:3], specs[2].shape[3])), logsumexp]


@with_fields
class AttentionGrad(Primitive):
    """(output gradient, the two results, the operands) of `forward` -> the gradients of query, key and value.

    With `mask_grad` there is a fourth result: the gradient of the scores, summed to that shape, in the mask's type.
    """

    forward: Attention
    mask_grad: Shape | None = None

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        output, logsumexp = self.forward.infer(*operands[3:])
        if operands[:3] != (output, output, logsumexp):
            raise ShapeError(f"{self.name}: must start with {(output, output, logsumexp)}, got {operands[:3]}")
        if self.mask_grad is None:
            return operands[3:6]
        _require_broadcast("the mask's gradient", self.mask_grad, (*output.shape[:3], operands[4].shape[2]))
        return (*operands[3:6], Spec(self.mask_grad, operands[6].dtype))

    def compose(self, run: Run, specs: Sequence[Spec], operands: Sequence[Any]) -> list[Any]:
        """It works the weights out again from the operands alone, so it can be differentiated."""
        parts = _Parts(self.forward, run, specs[3:], operands[3:])
        op, product, transposed = parts.op, parts.product, parts.transposed
        weights, grad = parts.softmax()[0], parts.by_key_head(parts.widened(operands[0]), specs[0].shape[3])
        weight_grads = parts.dropped(parts.by_query_head(product(grad, transposed(parts.value))), regroup=False)
        delta = parts.one(Reduce("sum", (3,), parts.wide), op("mul", weights, weight_grads))
        score_grads = op("mul", weights, op("sub", weight_grads, delta))
        scaled = parts.by_key_head(op("mul", score_grads, self.forward.scale), parts.scores[3])
        grads = [product(scaled, parts.key), product(transposed(scaled), parts.query)]
        grads.append(product(transposed(parts.dropped(weights)), grad))
        results = [parts.narrowed(each, spec.shape) for each, spec in zip(grads, specs[3:], strict=False)]
        if self.mask_grad is not None:
            axes = tuple(axis for axis in range(4) if self.mask_grad[axis] != parts.scores[axis])
            summed = parts.one(Reduce("sum", axes, parts.wide), score_grads) if axes else score_grads
            results.append(op("cast", summed, dtype=specs[6].dtype))
        return results


class _Parts:
    """What both compositions are made of. Products have the rows of all the heads that share a key head together."""

    def __init__(self, attention: Attention, run: Run, specs: Sequence[Spec], operands: Sequence[Any]) -> None:
        self.attention, self.run, self.operands = attention, run, operands
        self.dtype, self.wide = specs[0].dtype, dtypes.compute_dtype(specs[0].dtype)
        self.scores, self.key_heads = (*specs[0].shape[:3], specs[1].shape[2]), specs[1].shape[1]
        query, self.key, self.value = map(self.widened, operands[:3])
        self.query = self.by_key_head(query, specs[0].shape[3])
        self.keeps = self.kept(operands[-1]) if attention.dropout else None

    def one(self, primitive: Primitive, *operands: Any) -> Any:
        return self.run(primitive, *operands)[0]

    def op(self, name: str, *operands: Any | Number, dtype: DType | None = None) -> Any:
        return self.one(Pointwise(name, dtype or self.wide), *operands)

    def widened(self, array: Any) -> Any:
        return array if self.dtype is self.wide else self.op("cast", array)

    def narrowed(self, array: Any, shape: Shape) -> Any:
        return self.one(Reshape(shape), array if self.dtype is self.wide else self.op("cast", array, dtype=self.dtype))

    def by_key_head(self, array: Any, width: int) -> Any:
        batch, heads, queries, _ = self.scores
        return self.one(Reshape((batch, self.key_heads, heads // self.key_heads * queries, width)), array)

    def by_query_head(self, scores: Any) -> Any:
        return self.one(Reshape(self.scores), scores)

    def transposed(self, array: Any) -> Any:
        return self.one(Permute((0, 1, 3, 2)), array)

    def product(self, left: Any, right: Any) -> Any:
        """TF32 holds every 16-bit number."""
        return self.one(Matmul(self.attention.precision if self.dtype is self.wide else "high"), left, right)

    def positions(self) -> tuple[Any, Any]:
        queries, keys = self.scores[2:]
        return self.one(Reshape((queries, 1)), self.one(Iota(queries))), self.one(Iota(keys))

    def softmax(self) -> tuple[Any, Any]:
        op, attention = self.op, self.attention
        scores = op("mul", self.by_query_head(self.product(self.query, self.transposed(self.key))), attention.scale)
        if attention.masked:
            scores = op("add", scores, self.operands[3])
        if attention.causal:
            scores = op("where", op("lt", *self.positions(), dtype=dtypes.int64), -math.inf, scores)
        peak = self.one(Reduce("max", (3,), self.wide), scores)
        shift = op("where", op("eq", peak, -math.inf), 0, peak)
        powers = op("exp", op("sub", scores, shift))
        total = self.one(Reduce("sum", (3,), self.wide), powers)
        divisor = op("where", op("eq", total, 0), 1, total)
        rest = op("log", divisor)
        return op("div", powers, divisor), self.one(Concat(3), shift, rest) if attention.masked else op(
            "add", shift, rest
        )

    def kept(self, seeds: Any) -> Any:
        """A 32-bit hash of each weight's place in its head, which any thread can work out for any weight."""

        def op(name: str, *operands: Any) -> Any:
            return self.op(name, *operands, dtype=dtypes.int64)

        seeds, (query, key) = self.one(Reshape((*self.scores[:2], 1, 1)), seeds), self.positions()
        place = op("add", op("mul", query, self.scores[3]), key)
        bits = op("and", op("add", op("mul", place, 0x9E3779B9), seeds), _WORD)
        bits = op("xor", op("xor", bits, op("shift_right", bits, 16)), op("shift_right", seeds, 32))
        bits = op("and", op("mul", bits, 0x7FEB352D), _WORD)
        bits = op("and", op("mul", op("xor", bits, op("shift_right", bits, 15)), 0x846CA68B), _WORD)
        return op("le", self.attention.dropped_below, bits)

    def dropped(self, weights: Any, regroup: bool = True) -> Any:
        if self.keeps is not None:
            weights = self.op("where", self.keeps, self.op("mul", weights, self.attention.kept_scale), 0)
        return self.by_key_head(weights, self.scores[3]) if regroup else weights

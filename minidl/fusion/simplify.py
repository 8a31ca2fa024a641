"""Rewrites that shorten kernels. They change no value, bar the sign of a zero and the rounding within GELU.

They matter most in a product's epilogue, where comparing, selecting and rounding run at half the rate of a product.
"""

import math
from collections.abc import Iterable, Mapping

import ml_dtypes

from minidl.core.dtypes import DType, Number, compute_dtype, float32
from minidl.core.primitives import Pointwise
from minidl.core.program import Value
from minidl.fusion.ir import NORMAL_CDF, Access, Computed, Step

SELECTIONS = ("where", "maximum", "minimum")
_NARROWING_DEPTH = 4
_NORMAL_CDF_STEPS = (("add", 0.5), ("mul", 0.5), ("erf",), ("mul", math.sqrt(0.5)))  # the last first


def holds_exactly(dtype: DType, number: Number) -> bool:
    """Whether a float type has this number. Only a plain number is known: a subclass stands for one to come."""
    if type(number) not in (int, float) or not abs(number) <= float(ml_dtypes.finfo(dtype.numpy).max):
        return False
    return float(dtype.numpy.type(float(number))) == number


def _op(node: Computed | None) -> str | None:
    return node.primitive.op if node and isinstance(node.primitive, Pointwise) else None


def _dtype(node: Computed) -> DType:
    assert isinstance(node.primitive, Pointwise)
    return node.primitive.dtype


class _Simplifier:
    def __init__(self) -> None:
        self.nodes: dict[Value, Computed] = {}
        self.steps: list[Computed | Step] = []

    def maker(self, operand: Access | Number) -> Computed | None:
        node = self.nodes.get(operand.value) if isinstance(operand, Access) else None
        return node.through(operand.axes) if node and isinstance(operand, Access) else None

    def unwidened(self, operand: Access | Number) -> Access | Number:
        """Operands are widened anyway, so a cast that only does that can be skipped."""
        node = self.maker(operand)
        if node and _op(node) == "cast" and node.accesses:
            source = node.accesses[0].value.spec.dtype
            if _dtype(node) is compute_dtype(source) is not source:
                return node.accesses[0]
        return operand

    def as_clamp(self, node: Computed) -> Computed:
        """where(x < bound, bound, x) is maximum(x, bound), and likewise from above."""
        condition, bound, x = node.operands
        test = self.maker(condition)
        if not test or _op(test) != "lt" or _dtype(test) is not _dtype(node) or not isinstance(x, Access):
            return node
        if isinstance(bound, Access) or math.isnan(bound) or test.operands not in ((x, bound), (bound, x)):
            return node
        op = "maximum" if test.operands[0] == x else "minimum"
        return Computed(Pointwise(op, _dtype(node)), node.result, (x, bound))

    def as_normal_cdf(self, node: Computed) -> Computed:
        """erf(x * sqrt(0.5)) * 0.5 + 0.5, as GELU spells it, is one operation."""
        step: Computed | None = node
        for op, *numbers in _NORMAL_CDF_STEPS:
            if not step or (_op(step), *step.operands[1:]) != (op, *numbers) or _dtype(step) is not float32:
                return node
            x = step.operands[0]
            step = self.maker(x)
        return Computed(Pointwise(NORMAL_CDF, float32), node.result, (x,))

    def narrowed(self, operand: Access | Number, dtype: DType, depth: int = _NARROWING_DEPTH) -> Access | Number | None:
        """The operand as a 16-bit value, if it only selects among such values."""
        if not isinstance(operand, Access):
            return operand if holds_exactly(dtype, operand) else None
        if operand.value.spec.dtype is dtype:
            return operand
        node = self.nodes.get(operand.value)
        if not depth or not node or _op(node) not in SELECTIONS or _dtype(node) is not compute_dtype(dtype):
            return None
        conditions = node.operands[: _op(node) == "where"]
        choices = [self.narrowed(item, dtype, depth - 1) for item in node.operands[len(conditions) :]]
        known = [choice for choice in choices if choice is not None]
        if len(known) < len(choices):
            return None
        result = Value(operand.value.spec._replace(dtype=dtype))
        self.add(Computed(Pointwise(node.primitive.name, dtype), Access.of(result), (*conditions, *known)))
        return Access(result, operand.axes)

    def add(self, node: Computed) -> None:
        self.nodes[node.result.value] = node
        self.steps.append(node)

    def visit(self, node: Computed) -> None:
        node = node._replace(operands=tuple(map(self.unwidened, node.operands)))
        dtype = _dtype(node)
        if _op(node) == "where" and dtype.kind != "bool":
            node = self.as_clamp(node)
        elif _op(node) == "add":
            node = self.as_normal_cdf(node)
        elif _op(node) == "cast" and node.accesses and compute_dtype(dtype) is not dtype:
            node = node._replace(operands=(self.narrowed(node.operands[0], dtype) or node.operands[0],))
        self.add(node)


def simplify(steps: Iterable[Computed | Step]) -> tuple[Computed | Step, ...]:
    """Keeps every value, even one that loses its last use."""
    simplifier = _Simplifier()
    for step in steps:
        if isinstance(step, Computed) and isinstance(step.primitive, Pointwise):
            simplifier.visit(step)
        else:
            simplifier.steps.append(step)
    return tuple(simplifier.steps)


def without_clamps(node: Computed, makers: Mapping[Access, Computed]) -> Computed:
    """Tests x in place of clamp(x) against a bound, where the answer is the same and the kernel has x anyway."""
    if _op(node) != "le" or len(node.accesses) != 1:
        return node
    at = node.operands.index(x := node.accesses[0])
    bound, dtype = node.operands[1 - at], x.value.spec.dtype
    if (
        isinstance(bound, Access)
        or not dtype.is_floating_point
        or compute_dtype(dtype) is not compute_dtype(_dtype(node))
    ):
        return node
    while (maker := makers.get(x)) and _op(maker) in ("maximum", "minimum", "cast") and holds_exactly(dtype, bound):
        source, *limits = maker.operands
        if not isinstance(source, Access) or source.value.spec.dtype is not dtype:
            break
        for limit in limits:
            if isinstance(limit, Access) or not holds_exactly(dtype, limit):
                return node
            limit_passes = limit <= bound if at == 0 else bound <= limit
            # The clamp moves values to its limit, so the limit must answer as all the values beyond it do.
            if limit_passes != ((_op(maker) == "maximum") == (at == 0)):
                return node
        x = source
        node = node._replace(operands=(x, bound) if at == 0 else (bound, x))
    return node

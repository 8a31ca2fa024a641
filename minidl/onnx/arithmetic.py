"""Pointwise operations and reductions in ONNX's operators."""

import math
from collections.abc import Callable
from typing import Any

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.primitives import COMPARISONS, Pointwise, Reduce
from minidl.onnx.graph import Array, Graph, Inexpressible

_SAME_NAME = "neg abs exp log sqrt sin cos tanh sigmoid erf floor ceil round add sub mul div pow where"
_OPERATORS = {op: op.title() for op in _SAME_NAME.split()} | dict(maximum="Max", minimum="Min", eq="Equal", lt="Less")
_LOGIC = ("and", "or", "xor")

Add = Callable[..., str]


def working_dtype(dtype: DType) -> DType:
    """Runtimes have few operators for bool and the narrow integers."""
    return dtypes.compute_dtype(dtype) if dtype.is_floating_point or dtype is dtypes.int64 else dtypes.int32


def _converted(graph: Graph, operand: Any, dtype: DType, working: DType) -> str:
    dtype = dtypes.compute_dtype(dtype)
    if isinstance(operand, Array):
        return graph.cast(graph.cast(operand.name, operand.dtype, dtype), dtype, working)
    return graph.cast(graph.number(operand, dtype), dtype, working)


def _remainder(add: Add, zero: str, is_float: bool, a: str, b: str) -> str:
    if not is_float:
        return add("Mod", a, b)
    rest = add("Mod", a, b, fmod=1)  # which has the sign of a, not of b
    return add("Where", add("Less", add("Mul", add("Sign", rest), b), zero), add("Add", rest, b), rest)


def _composed(graph: Graph, op: str, dtype: DType, a: str, b: str = "") -> str:
    add, is_float = graph.add, dtype.is_floating_point
    zero, one = graph.constant(0, dtype), graph.constant(1, dtype)
    match op:
        case "rsqrt":
            return add("Reciprocal", add("Sqrt", a))
        case "expm1":  # in a form that doesn't cancel near 0
            return add("Mul", add("Tanh", add("Mul", a, graph.constant(0.5, dtype))), add("Add", add("Exp", a), one))
        case "log1p":  # the second term is what rounding 1 + a lost
            total = add("Add", a, one)
            lost = add("Div", add("Sub", a, add("Sub", total, one)), total)
            near = add("Less", add("Abs", a), graph.constant(0.5, dtype))
            return add("Add", add("Log", total), add("Where", near, lost, zero))
        case "trunc":
            return add("Where", add("Less", a, zero), add("Ceil", a), add("Floor", a))
        case "ne":
            return add("Not", add("Equal", a, b))
        case "le":
            return add("LessOrEqual", a, b) if graph.opset >= 12 else add("Or", add("Less", a, b), add("Equal", a, b))
        case "mod":
            return _remainder(add, zero, is_float, a, b)
        case "floor_div":
            quotient = add("Div", add("Sub", a, _remainder(add, zero, is_float, a, b)), b)
            return add("Round", quotient) if is_float else quotient
        case "atan2":
            turn = add("Where", add("Less", a, zero), graph.constant(-math.pi, dtype), graph.constant(math.pi, dtype))
            angle = add("Where", add("Equal", a, zero), zero, add("Atan", add("Div", a, b)))
            return add("Where", add("Less", b, zero), add("Add", angle, turn), angle)
    raise Inexpressible(f"{op} on signed integers")


def _as_clip(graph: Graph, condition: str, bound: str, values: str) -> str | None:
    """minidl clamps by `where`, for the sake of its gradient. A runtime fuses `Clip` into a convolution."""
    limit, compared = graph.initializers.get(bound), tuple(graph.inputs_of(condition, "Less"))
    if limit is None or limit.ndim or not math.isfinite(limit):
        return None
    if compared == (values, bound):
        return graph.add("Clip", values, bound, graph.constant(math.inf, dtypes.from_numpy(limit.dtype)))
    inner = graph.inputs_of(values, "Clip")
    if inner and graph.initializers[inner[2]] == math.inf and compared == (bound, values):
        return graph.add("Clip", inner[0], inner[1], bound)
    return None


def pointwise(graph: Graph, primitive: Pointwise, *operands: Any) -> str:
    op, dtype = primitive.op, primitive.dtype
    if op == "cast":
        return _converted(graph, operands[0], dtype, dtype)
    working = dtype if op in _LOGIC and dtype is dtypes.bool_ else working_dtype(dtype)
    condition = [_converted(graph, operands[0], dtypes.bool_, dtypes.bool_)] if op == "where" else []
    names = condition + [_converted(graph, operand, dtype, working) for operand in operands[len(condition) :]]
    if op in _LOGIC:
        result = graph.add(op.title() if dtype is dtypes.bool_ else f"Bitwise{op.title()}", *names)
    elif op == "where" and dtype.is_floating_point and (clipped := _as_clip(graph, *names)):
        result = clipped
    elif op == "maximum" and dtype.is_floating_point and operands[1] == 0:
        result = graph.add("Relu", names[0])
    else:
        result = graph.add(_OPERATORS[op], *names) if op in _OPERATORS else _composed(graph, op, working, *names)
    return result if op in COMPARISONS else graph.cast(result, working, dtype)


def reduce(graph: Graph, primitive: Reduce, source: Array) -> str | list[str]:
    op, axes, dtype = primitive.op, primitive.axes, primitive.dtype
    working = working_dtype(dtype)
    values = _converted(graph, source, dtype, working)
    if op in ("argmax", "argmin"):
        return graph.add(f"Arg{op[3:].title()}", values, axis=axes[0])
    if op != "moments":
        return graph.cast(graph.reduce(f"Reduce{op.title()}", values, axes), working, dtype)
    mean = graph.reduce("ReduceMean", values, axes)
    deviations = graph.add("Sub", values, mean)
    variance = graph.reduce("ReduceMean", graph.add("Mul", deviations, deviations), axes)
    return [graph.cast(moment, working, dtype) for moment in (mean, variance)]

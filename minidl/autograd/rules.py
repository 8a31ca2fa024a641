"""The gradient of every primitive, in tensor operations, so that each can be differentiated again.

A rule has one formula for each operand. A formula's parameters name what it needs, and only that is saved:
`grad` (`grads` for all results), the operands `a`, `b` and `c`, the results `out` and `second`, the `primitive`,
the operands' `specs`, and the `position` of the operand in question.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from minidl.autograd.modes import modes
from minidl.core import dtypes
from minidl.core.dtypes import DType, Number
from minidl.core.geometry import Window
from minidl.core.primitives import (
    Attention,
    AttentionGrad,
    Broadcast,
    Conv,
    ConvInputGrad,
    ConvPass,
    ConvWeightGrad,
    Gather,
    Iota,
    Matmul,
    MaxPoolGrad,
    Pad,
    Permute,
    Pointwise,
    Primitive,
    Reduce,
    Reshape,
    Scatter,
    Slice,
    View,
)
from minidl.core.primitives.base import with_size
from minidl.core.spec import Shape, Spec
from minidl.tensor import dispatch  # still loading: it records the nodes that use these rules
from minidl.tensor.declaration import Tensor

Formula = Callable[..., Any]


def run(primitive: Primitive, first: Tensor, *others: Tensor | Number) -> Tensor:
    return dispatch.apply(primitive, first, *others)[0]


def pointwise(op: str, first: Tensor) -> Tensor:
    return run(Pointwise(op, first.dtype), first)


def where(condition: Tensor, chosen: Any, otherwise: Any) -> Tensor:
    dtype = chosen.dtype if isinstance(chosen, Tensor) else otherwise.dtype
    return run(Pointwise("where", dtype), condition, chosen, otherwise)


def filled(like: Tensor, shape: Shape, value: Number, dtype: DType | None = None) -> Tensor:
    (scalar,) = dispatch.apply(Pointwise("cast", dtype or like.dtype), value, backend=like._backend)
    return expand(scalar, shape)


def expand(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor if tensor._spec.shape == shape else run(Broadcast(shape), tensor)


def reshape(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor if tensor._spec.shape == shape else run(Reshape(shape), tensor)


def sum_to(grad: Tensor, spec: Spec) -> Tensor:
    """Undoes broadcasting and type conversion."""
    shape, dtype = grad._spec
    if shape != spec.shape:
        padded = (1,) * (len(shape) - len(spec.shape)) + spec.shape
        axes = tuple(axis for axis, size in enumerate(shape) if size != padded[axis])
        if axes:
            wide_enough = dtypes.compute_dtype(spec.dtype).itemsize >= dtype.itemsize
            grad = run(Reduce("sum", axes, spec.dtype if wide_enough else dtype), grad)
        grad = reshape(grad, spec.shape)
    return grad._cast(spec.dtype)


def transpose_view(view: View, source: Shape, grad: Tensor) -> Tensor:
    """The gradient of a view of an array of shape `source`."""
    match view:
        case Permute(order):
            return run(Permute(tuple(map(order.index, range(len(order))))), grad)
        case Slice():
            return run(Pad(view, source), grad)
        case Broadcast():
            return sum_to(grad, Spec(source, grad.dtype))
    return reshape(grad, source)


def _zero(grad: Tensor) -> Tensor:
    return filled(grad, grad.shape, 0)


def _share_of_winner(grad: Tensor, loses: Tensor, ties: Tensor) -> Tensor:
    return where(loses, 0, where(ties, grad * 0.5, grad))


def _power_base(grad: Tensor, a: Tensor, b: Any) -> Tensor:
    if isinstance(b, Tensor):
        return where(b == 0, 0, grad * (b * a ** (b - 1)))
    return _zero(grad) if b == 0 else grad * (b * (a if b == 2 else a ** (b - 1)))


def _power_exponent(grad: Tensor, a: Any, b: Tensor, out: Tensor) -> Tensor:
    base = a._cast(out.dtype) if isinstance(a, Tensor) else filled(out, (), a)
    return grad * where((base == 0) & (b >= 0), 0, out * pointwise("log", base))


def _over_radius(numerator: Any, a: Any, b: Any) -> Tensor:
    squared = a * a + b * b
    return numerator / where(squared == 0, 1, squared)


def _extremum(grad: Tensor, a: Tensor, out: Tensor, primitive: Reduce) -> Tensor:
    winners = (a == out) | (a != a)
    return where(winners, grad / run(Reduce("sum", primitive.axes, grad.dtype), winners), 0)


def _product(grad: Tensor, a: Tensor, primitive: Reduce) -> Tensor:
    """The product of the other elements. Zeros are kept out of the division, and stay factors for second order."""
    is_zero, axes = a == 0, primitive.axes
    nonzero = where(is_zero, 1, a)
    zero_count = run(Reduce("sum", axes, dtypes.int64), is_zero) - is_zero._cast(dtypes.int64)
    zeros = where(is_zero, a, 0)
    other_zero = run(Reduce("sum", axes, a.dtype), zeros) - zeros
    zero_factor = where(zero_count == 0, 1, where(zero_count == 1, other_zero, 0))
    return grad * (run(Reduce("prod", axes, a.dtype), nonzero) / nonzero * zero_factor)


def _moments(grads: Sequence[Any], a: Tensor, out: Tensor, primitive: Reduce) -> Tensor:
    count = max(math.prod(a.shape[axis] for axis in primitive.axes), 1)
    of_mean, of_variance = grads
    if of_variance is None:
        return expand(of_mean / count, a.shape)
    spread = (a - out) * (of_variance * (2 / count))
    return spread if of_mean is None else spread + of_mean / count


def _concat(grad: Tensor, primitive: Any, specs: Sequence[Spec], position: int) -> Tensor:
    axis, rank = primitive.axis, grad.ndim
    start = with_size((0,) * rank, axis, sum(spec.shape[axis] for spec in specs[:position]))
    return run(Slice(start, (1,) * rank, specs[position].shape), grad)


def _gather_source(grad: Tensor, b: Tensor, primitive: Gather, specs: Sequence[Spec]) -> Tensor:
    return run(Scatter(primitive.axis, "add", primitive.in_range), filled(grad, specs[0].shape, 0), b, grad)


def _scatter_values(grad: Tensor, b: Tensor, primitive: Scatter) -> Tensor:
    return run(Gather(primitive.axis, primitive.in_range), grad, b)


def _scatter_base(grad: Tensor, b: Tensor, primitive: Scatter, specs: Sequence[Spec]) -> Tensor:
    return grad if primitive.mode == "add" else run(primitive, grad, b, filled(grad, specs[2].shape, 0))


def _swap_last(matrix: Tensor) -> Tensor:
    rank = matrix.ndim
    return run(Permute((*range(rank - 2), rank - 1, rank - 2)), matrix)


def _conv(kind: type[ConvPass], like: ConvPass, first: Tensor, second: Tensor) -> Tensor:
    return run(kind(like.geometry, like.precision), first, second)


def _bias(grad: Tensor) -> Tensor:
    return reshape(run(Reduce("sum", (0, *range(2, grad.ndim)), grad.dtype), grad), (grad.shape[1],))


def _at_taps(grad: Tensor, taps: Tensor, window: Window) -> Tensor:
    """Reads, for each window, the input cell that its tap names."""
    remaining, cell = taps._cast(dtypes.int64), filled(grad, (), 0, dtypes.int64)
    for number, axis in reversed(list(enumerate(window.axes))):
        (outputs,) = dispatch.apply(Iota(axis.output), backend=grad._backend)
        starts = reshape(outputs, (axis.output,) + (1,) * (window.rank - 1 - number)) * axis.stride - axis.before
        cell = cell + (starts + remaining % axis.kernel * axis.dilation) * math.prod(window.input_size[number + 1 :])
        remaining = remaining // axis.kernel
    planes = grad.shape[:2]
    cells = reshape(cell, (*planes, math.prod(window.output_size)))
    source = reshape(grad, (*planes, math.prod(window.input_size)))
    return reshape(run(Gather(2, in_range=True), source, cells), taps.shape)


def _attention(
    primitive: Attention, grad: Tensor, operands: Sequence[Tensor], results: Sequence[Tensor], needed: Sequence[bool]
) -> Sequence[Tensor]:
    backward = AttentionGrad(primitive, operands[3]._spec.shape if primitive.masked and needed[3] else None)
    given = [grad, *results, *operands]
    if not modes.grad_enabled:
        return dispatch.apply(backward, *given)
    return backward.compose(partial(dispatch.apply, backend=grad._backend), [each._spec for each in given], given)


# These need all operands and results, and give all gradients at once.
JOINT_RULES: dict[str, Formula] = {"Attention": _attention}

# These round at most once, so 16-bit operands can stay as they are.
EXACT_RULES: dict[str, tuple[Formula | None, ...]] = {
    "cast": (lambda grad: grad,),
    "neg": (lambda grad: -grad,),
    "abs": (lambda grad, a: where(a > 0, grad, where(a < 0, -grad, 0)),),
    "exp": (lambda grad, out: grad * out,),
    "log": (lambda grad, a: grad / a,),
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), (_zero,)),
    "floor_div": (_zero, _zero),
    "add": (lambda grad: grad, lambda grad: grad),
    "sub": (lambda grad: grad, lambda grad: -grad),
    "mul": (lambda grad, b: grad * b, lambda grad, a: grad * a),
    "maximum": (
        lambda grad, a, b: _share_of_winner(grad, a < b, a == b),
        lambda grad, a, b: _share_of_winner(grad, b < a, a == b),
    ),
    "minimum": (
        lambda grad, a, b: _share_of_winner(grad, a > b, a == b),
        lambda grad, a, b: _share_of_winner(grad, b > a, a == b),
    ),
    "where": (None, lambda grad, a: where(a, grad, 0), lambda grad, a: where(a, 0, grad)),
    "sum": (lambda grad, specs: expand(grad._cast(specs[0].dtype), specs[0].shape),),
    "Pad": (lambda grad, primitive: run(primitive.region, grad),),
    "Concat": (_concat,),
    "Check": (lambda grad: grad, None),
    "Gather": (_gather_source,),
    "Scatter": (_scatter_base, None, _scatter_values),
    "Matmul": (
        lambda grad, b, primitive: run(Matmul(primitive.precision), grad, _swap_last(b)),
        lambda grad, a, primitive: run(Matmul(primitive.precision), _swap_last(a), grad),
    ),
    "Conv": (
        lambda grad, b, primitive: _conv(ConvInputGrad, primitive, grad, b),
        lambda grad, a, primitive: _conv(ConvWeightGrad, primitive, a, grad),
        _bias,
    ),
    "ConvInputGrad": (
        lambda grad, b, primitive: _conv(Conv, primitive, grad, b),
        lambda grad, a, primitive: _conv(ConvWeightGrad, primitive, grad, a),
        _bias,
    ),
    "ConvWeightGrad": (
        lambda grad, b, primitive: _conv(ConvInputGrad, primitive, b, grad),
        lambda grad, a, primitive: _conv(Conv, primitive, a, grad),
    ),
    "MaxPool": (lambda grad, second, primitive: run(MaxPoolGrad(primitive.window), grad, second),),
    "MaxPoolGrad": (lambda grad, b, primitive: _at_taps(grad, b, primitive.window),),
}

# These take several steps, so they get their operands in the compute type and the result is rounded once.
WIDENED_RULES: dict[str, tuple[Formula | None, ...]] = {
    "expm1": (lambda grad, out: grad * (out + 1),),
    "log1p": (lambda grad, a: grad / (a + 1),),
    "sqrt": (lambda grad, out: grad / (out * 2),),
    "rsqrt": (lambda grad, out: grad * (out * out * out * -0.5),),
    "sin": (lambda grad, a: grad * pointwise("cos", a),),
    "cos": (lambda grad, a: -grad * pointwise("sin", a),),
    "tanh": (lambda grad, out: grad * (1 - out * out),),
    "sigmoid": (lambda grad, out: grad * ((1 - out) * out),),
    "erf": (lambda grad, a: grad * pointwise("exp", -(a * a)) * (2 / math.sqrt(math.pi)),),
    "div": (lambda grad, b: grad / b, lambda grad, a, b: -grad * (a / b / b)),
    "mod": (lambda grad: grad, lambda grad, a, b: -grad * (a // b)),
    "pow": (_power_base, _power_exponent),
    "atan2": (lambda grad, a, b: grad * _over_radius(b, a, b), lambda grad, a, b: grad * _over_radius(-a, a, b)),
    "max": (_extremum,),
    "min": (_extremum,),
    "prod": (_product,),
    "moments": (_moments,),
}

"""Batch, group and layer normalization. The saved statistics take the shapes and dtypes that PyTorch promises."""

import math
from collections.abc import Sequence
from typing import Any

from minidl.core.spec import Shape
from minidl.nn.functional import normalization as norm
from minidl.ops.elementary import along, cast, filled, reshaped, widened
from minidl.tensor import Tensor
from minidl_torch.aten import library
from minidl_torch.aten.table import Call, Unsupported, translates

Optional = Tensor | None
Needed = Sequence[bool]


def _shaped(shape: Sequence[int], *operands: Optional) -> list[Any]:
    return [None if operand is None else reshaped(operand, shape) for operand in operands]


def _per_channel(input: Tensor) -> Shape:
    return 1, input.shape[1], *(1,) * (input.ndim - 2)


def _off_channels(input: Tensor) -> tuple[int, ...]:
    return 0, *range(2, input.ndim)


def _as_promised(call: Call, *results: Optional) -> list[Optional]:
    return [None if result is None else cast(result, call.dtype(at)) for at, result in enumerate(results)]


def _forward(
    input: Tensor, weight: Optional, bias: Optional, axes: norm.Axes, eps: float, groups: int = 0
) -> tuple[Tensor, ...]:
    """The output, the mean, the inverse deviation and the variance."""
    if not input.numel():
        raise Unsupported("its input is empty")
    mean, variance = norm.moments(input, axes, groups)
    inverse = (variance + eps).rsqrt()
    return norm.normalized(input, weight, bias, mean, inverse, axes, input.dtype, groups), mean, inverse, variance


def _backward(
    call: Call,
    operands: Sequence[Any],
    axes: norm.Axes,
    parameter_shape: Shape,
    shapes: tuple[Sequence[int], Sequence[int]],
    needed: Needed,
    groups: int = 0,
) -> list[Optional]:
    """`operands` are the gradient, input, weight, mean and inverse deviation, in the shapes that `norm` takes.

    `shapes` are those in which PyTorch has the input and the parameters.
    """
    gradient, input, weight, mean, inverse = operands
    mean, inverse = widened(mean), widened(inverse)
    shared = tuple(axis for axis in axes if groups or parameter_shape[axis] == 1)
    sums = norm.gradient_sums(gradient, input, mean, inverse, shared, groups)
    results: list[Optional] = [None] * 3
    if needed[0]:
        input = cast(input, call.dtype())  # `saving` passes what autocast had widened
        results[0] = reshaped(
            norm.input_gradient(gradient, input, weight, mean, inverse, axes, sums, groups), shapes[0]
        )
    for at in (1, 2):
        if needed[at]:
            results[at] = reshaped(norm.sum_like(sums[at - 1], parameter_shape, call.dtype(at)), shapes[1])
    return results


@translates("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    call: Call, input: Tensor, weight: Optional, bias: Optional, mean: Tensor, var: Tensor, momentum: float, eps: float
) -> list[Optional]:
    weight, bias, mean, var = _shaped(_per_channel(input), weight, bias, mean, var)
    mean, inverse = widened(mean), (widened(var) + eps).rsqrt()
    output = norm.scale_and_shift(input, mean, inverse, weight, bias, input.dtype)
    if isinstance(size := call.promised[1].shape[0], int) and not size:  # as on the CPU
        mean = inverse = filled((0,), 0, mean.dtype, call.backend)
    return _as_promised(call, output, mean.flatten(), inverse.flatten())


@translates("_native_batch_norm_legit_functional")
def _batch_norm(
    call: Call,
    input: Tensor,
    weight: Optional,
    bias: Optional,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Optional]:
    if not training:
        frozen = _frozen_batch_norm(call, input, weight, bias, running_mean, running_var, momentum, eps)
        return [*frozen, running_mean, running_var]
    axes, parameters = _off_channels(input), _shaped(_per_channel(input), weight, bias)
    output, mean, inverse, variance = _forward(input, parameters[0], parameters[1], axes, eps)
    results = [output, mean.flatten(), inverse.flatten()]
    if running_mean is not None:
        count = input.numel() // input.shape[1]
        results.append(norm.blended(running_mean, mean, momentum))
        results.append(norm.blended(running_var, variance, momentum, count / (count - 1) if count > 1 else math.inf))
    return _as_promised(call, *results)


@translates("_native_batch_norm_legit.no_stats")
def _untracked_batch_norm(
    call: Call, input: Tensor, weight: Optional, bias: Optional, training: bool, momentum: float, eps: float
) -> list[Optional]:
    if not training:
        raise Unsupported("it has neither running statistics nor the batch's")
    return _batch_norm(call, input, weight, bias, None, None, training, momentum, eps)


@translates(library.batch_norm_output)
def _batch_norm_output(call: Call, input: Tensor, *vectors: Optional) -> Tensor:
    weight, bias, mean, inverse = _shaped(_per_channel(input), *vectors)
    return norm.normalized(input, weight, bias, mean, inverse, _off_channels(input), input.dtype)


@translates("native_batch_norm_backward")
def _batch_norm_backward(
    call: Call,
    gradient: Tensor,
    input: Tensor,
    weight: Optional,
    running_mean: Optional,
    running_var: Optional,
    mean: Optional,
    inverse: Optional,
    training: bool,
    eps: float,
    needed: Needed,
) -> list[Optional]:
    shape, axes, shapes = _per_channel(input), _off_channels(input), (input.shape, input.shape[1:2])
    if training:
        return _backward(call, (gradient, input, *_shaped(shape, weight, mean, inverse)), axes, shape, shapes, needed)
    assert running_var is not None
    inverse = along((widened(running_var) + eps).rsqrt(), 1, input.ndim)
    weight, mean = _shaped(shape, weight, running_mean)
    results = _backward(call, (gradient, input, weight, mean, inverse), axes, shape, shapes, (False, *needed[1:]))
    return [cast(gradient * norm.times(inverse, weight), input.dtype) if needed[0] else None, *results[1:]]


def _last_axes(input: Tensor, shape: Shape) -> tuple[norm.Axes, Shape]:
    """The normalized axes, and the parameters' shape at the input's rank."""
    leading = input.ndim - len(shape)
    return tuple(range(leading, input.ndim)), (1,) * leading + shape


@translates("native_layer_norm")
def _layer_norm(
    call: Call, input: Tensor, shape: Shape, weight: Optional, bias: Optional, eps: float
) -> list[Optional]:
    axes, full = _last_axes(input, shape)
    weight, bias = _shaped(full, weight, bias)
    return _as_promised(call, *_forward(input, weight, bias, axes, eps)[:3])


@translates("native_layer_norm_backward")
def _layer_norm_backward(
    call: Call,
    gradient: Tensor,
    input: Tensor,
    shape: Shape,
    mean: Tensor,
    inverse: Tensor,
    weight: Optional,
    bias: Optional,
    needed: Needed,
) -> list[Optional]:
    axes, full = _last_axes(input, shape)
    needed = needed[0], needed[1] and weight is not None, needed[2] and bias is not None
    operands = gradient, input, *_shaped(full, weight), mean, inverse
    return _backward(call, operands, axes, full, (input.shape, shape), needed)


@translates("native_group_norm")
def _group_norm(call: Call, input: Tensor, weight: Optional, bias: Optional, *settings: Any) -> list[Optional]:
    *_, count, eps = settings
    shape, axes, groups, split = norm.grouping(input.shape, count)
    weight, bias = _shaped(split, weight, bias)
    output, mean, inverse, _ = _forward(reshaped(input, shape), weight, bias, axes, eps, groups)
    return _as_promised(call, reshaped(output, input.shape), *_shaped((shape[0], count), mean, inverse))


@translates(library.group_norm_output)
def _group_norm_output(call: Call, input: Tensor, *vectors: Any) -> Tensor:
    batch, count = vectors[-1].shape
    shape, axes, groups, split = norm.grouping(input.shape, count)
    weight, bias, mean, inverse = *_shaped(split, *vectors[:2]), *_shaped((batch, count, 1), *vectors[2:])
    output = norm.normalized(reshaped(input, shape), weight, bias, mean, inverse, axes, call.dtype(), groups)
    return reshaped(output, input.shape)


@translates("native_group_norm_backward")
def _group_norm_backward(
    call: Call, gradient: Tensor, input: Tensor, mean: Tensor, inverse: Tensor, weight: Optional, *settings: Any
) -> list[Optional]:
    *_, count, needed = settings
    shape, axes, groups, split = norm.grouping(input.shape, count)
    operands = *_shaped(shape, gradient, input), *_shaped(split, weight), *_shaped((shape[0], count, 1), mean, inverse)
    return _backward(call, operands, axes, split, (input.shape, input.shape[1:2]), needed, groups)

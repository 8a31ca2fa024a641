"""Batch, instance, group and layer normalization: one formula, over different axes.

Where a function takes `groups`, and that is not 0, the statistics are also over each group's channels. They are then
[N, G, 1] and the parameters [1, G, C / G], while the input keeps its shape: splitting its channels would cut it off
from the work around it.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from minidl.autograd import Function, no_grad
from minidl.core.dtypes import DType, compute_dtype, float32
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.primitives import Reduce
from minidl.core.spec import Shape
from minidl.nn.functional.arguments import require_float
from minidl.nn.functional.padding import pad
from minidl.ops import finfo
from minidl.ops.calling import checks_tensors
from minidl.ops.elementary import along, autocast_widens, in_format_of, row_major, widened
from minidl.tensor import Tensor, apply
from minidl.tracing import composite

Axes = tuple[int, ...]


def wide_sum(values: Tensor, axes: Axes) -> Tensor:
    return apply(Reduce("sum", axes, compute_dtype(values.dtype)), values)[0] if axes else values


def sum_like(values: Tensor, shape: Sequence[int], dtype: DType) -> Tensor:
    """A parameter's gradient, from `values` of the same rank."""
    return wide_sum(values, tuple(axis for axis, size in enumerate(shape) if size != values.shape[axis])).to(dtype)


def times(values: Tensor, factor: Tensor | None) -> Tensor:
    return values if factor is None else values * factor


def _by_group(values: Tensor, groups: int) -> Tensor:
    """[N, C, 1, ...] as [N, G, C / G]."""
    return values.reshape(values.shape[0], groups, values.shape[1] // groups) if groups else values


def _by_channel(values: Tensor, input: Tensor, groups: int) -> Tensor:
    """The inverse, which repeats what a group's channels share."""
    if not groups:
        return values
    batch, channels, *spatial = input.shape
    return values.expand(batch, groups, channels // groups).reshape(batch, channels, *(1,) * len(spatial))


def grouping(shape: Sequence[int], groups: int) -> tuple[Shape, Axes, int, Shape]:
    """A group norm's shape for its input, its `axes` and `groups`, and its shape for the parameters."""
    batch, channels, *spatial = shape
    split = groups, channels // groups
    if math.prod(spatial) == 1:  # a value for each sample and channel would be as large as the input
        return (batch, *split), (2,), 0, (1, *split)
    return tuple(shape), tuple(range(2, len(shape))), groups, (1, *split)


def scale_and_shift(
    input: Tensor,
    mean: Tensor,
    inverse: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: DType,
    groups: int = 0,
) -> Tensor:
    """(input - mean) * inverse * weight + bias, with all that it can of the work done on the small operands."""
    scale = times(inverse, weight)
    shift = -(mean * scale) if bias is None else bias - mean * scale
    return (input * _by_channel(scale, input, groups) + _by_channel(shift, input, groups)).to(dtype)


def _shared_axes(axes: Axes, weight: Tensor | None, bias: Tensor | None) -> Axes:
    """The normalized axes along which the weight and the bias are constant too."""
    return tuple(axis for axis in axes if all(given is None or given.shape[axis] == 1 for given in (weight, bias)))


def moments(input: Tensor, axes: Axes, groups: int = 0) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance."""
    mean, variance = (_by_group(x, groups) for x in apply(Reduce("moments", axes, compute_dtype(input.dtype)), input))
    if not groups or groups == input.shape[1]:
        return mean, variance
    mean, between_channels = moments(mean, (2,))
    return mean, variance.mean(2, keepdim=True) + between_channels


def normalized(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse: Tensor,
    axes: Axes,
    dtype: DType,
    groups: int = 0,
) -> Tensor:
    """`mean` and the `inverse` deviation are over `axes`. With no groups, all operands have the input's rank."""
    if groups or _shared_axes(axes, weight, bias):
        return scale_and_shift(input, mean, inverse, weight, bias, dtype, groups)
    output = times((input - mean) * inverse, weight)
    return (output if bias is None else output + bias).to(dtype)


def gradient_sums(
    gradient: Tensor, input: Tensor, mean: Tensor, inverse: Tensor, axes: Axes, groups: int = 0
) -> tuple[Tensor, Tensor]:
    """The sums over `axes` of the gradient times the normalized input, and of the gradient."""
    total = _by_group(widened(wide_sum(gradient, axes)), groups)
    return _by_group(wide_sum(gradient * (input - _by_channel(mean, input, groups)), axes), groups) * inverse, total


def input_gradient(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    inverse: Tensor,
    axes: Axes,
    sums: tuple[Tensor, Tensor],
    groups: int = 0,
) -> Tensor:
    """The whole of it, through the statistics too. `sums` are `gradient_sums` over some of `axes`."""
    projection, total = sums
    rest = tuple(axis for axis in ((2,) if groups else axes) if total.shape[axis] != 1)
    count = math.prod(input.shape[axis] for axis in axes) * (total.shape[2] if groups else 1)
    share = inverse * (-1 / max(1, count))
    slope = wide_sum(times(projection, weight), rest) * inverse * share
    offset = wide_sum(times(total, weight), rest) * share - mean * slope
    scale, slope, offset = (_by_channel(factor, input, groups) for factor in (times(inverse, weight), slope, offset))
    return (gradient * scale + (input * slope + offset)).to(input.dtype)


def blended(running: Tensor, seen: Tensor, momentum: Any, factor: float = 1) -> Tensor:
    """A running statistic after one more batch, not yet rounded."""
    return widened(running) * (1 - momentum) + seen.reshape(running.shape) * (momentum * factor)


class _Normalize(Function):
    """Normalizes by the input's own `mean` and `inverse` deviation over `axes`.

    Backward gives the input its whole gradient, and those two none. They are arguments all the same, so that a second
    derivative finds its way through them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Any,
        bias: Any,
        mean: Tensor,
        inverse: Tensor,
        axes: Axes,
        dtype: DType,
        groups: int,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, bias, mean, inverse)
        ctx.axes, ctx.groups = axes, groups
        return normalized(input, weight, bias, mean, inverse, axes, dtype, groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, bias, mean, inverse = ctx.saved_tensors
        shared = ctx.axes if ctx.groups else _shared_axes(ctx.axes, weight, bias)
        sums = gradient_sums(gradient, input, mean, inverse, shared, ctx.groups)
        needed = ctx.needs_input_grad
        return (
            input_gradient(gradient, input, weight, mean, inverse, ctx.axes, sums, ctx.groups) if needed[0] else None,
            sum_like(sums[0], weight.shape, weight.dtype) if needed[1] else None,
            sum_like(sums[1], bias.shape, bias.dtype) if needed[2] else None,
            *(None,) * 5,
        )


def _normalize(
    input: Tensor, axes: Axes, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: DType, groups: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalized input, its mean and its biased variance."""
    mean, variance = moments(input, axes, groups)
    return _Normalize.apply(input, weight, bias, mean, (variance + eps).rsqrt(), axes, dtype, groups), mean, variance


def _output_dtype(input: Tensor) -> DType:
    return float32 if autocast_widens(input) else input.dtype


def _check_operands(name: str, input: Tensor, shape: tuple[int, ...], **operands: Tensor | None) -> None:
    require_float(name, input)
    for label, operand in operands.items():
        if operand is None:
            continue
        if operand.shape != shape:
            raise ShapeError(
                f"{name}: input {tuple(input.shape)} needs a {label} of shape {shape}, got {tuple(operand.shape)}"
            )
        if compute_dtype(operand.dtype) is not compute_dtype(input.dtype):
            raise DTypeError(f"{name}: {label} is {operand.dtype.name}, but the input is {input.dtype.name}")


def channel_parameters(name: str, input: Tensor, **operands: Tensor | None) -> list[Any]:
    if input.ndim < 2:
        raise ShapeError(f"{name}: input must be [N, C, ...], got shape {tuple(input.shape)}")
    _check_operands(name, input, (input.shape[1],), **operands)
    return [None if operand is None else along(operand, 1, input.ndim) for operand in operands.values()]


def _laid_out(name: str, input: Tensor, output: Tensor) -> Tensor:
    return in_format_of(output, input) if name == "batch_norm" and not input.is_contiguous() else row_major(output)


@composite
def _channel_norm(
    name: str,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: Any,
    eps: float,
) -> Tensor:
    weight, bias, old_mean, old_variance = channel_parameters(
        name, input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    if (old_mean is None) != (old_variance is None) or (old_mean is None and not training):
        raise ShapeError(f"{name}: give both running_mean and running_var; only training can do with neither")
    if not training:
        inverse = (widened(old_variance.detach()) + eps).rsqrt()
        output = scale_and_shift(input, widened(old_mean.detach()), inverse, weight, bias, input.dtype)
        return _laid_out(name, input, output)

    spatial = tuple(range(2, input.ndim))
    axes = (0, *spatial) if name == "batch_norm" else spatial
    count = math.prod(input.shape[axis] for axis in axes)
    if count == 1:
        raise ShapeError(f"{name}: Expected more than 1 value per channel when training, got {tuple(input.shape)}")
    if batches is not None:
        batches.add_(1)
    if not input.numel():
        return scale_and_shift(input, input.new_zeros(()), input.new_ones(()), weight, bias, input.dtype)
    output, mean, variance = _normalize(input, axes, weight, bias, eps, input.dtype)
    if running_mean is not None and running_var is not None:
        with no_grad():
            if momentum is None:
                momentum = 0.0 if batches is None else 1 / batches.to(mean.dtype)
            for running, seen, factor in ((running_mean, mean, 1), (running_var, variance, count / (count - 1))):
                running.copy_(blended(running, seen if 0 in axes else seen.mean(0), momentum, factor))
    return _laid_out(name, input, output)


# `batch_norm` with a count of batches after `running_var`, which it advances in the same fused program.
counted_batch_norm = partial(_channel_norm, "batch_norm")


@checks_tensors
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each channel: by the batch's statistics in training, which updates the running ones, else by those."""
    return counted_batch_norm(input, running_mean, running_var, None, weight, bias, training, momentum, eps)


@checks_tensors
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each channel of each sample."""
    statistics = running_mean, running_var, None
    return _channel_norm("instance_norm", input, *statistics, weight, bias, use_input_stats, momentum, eps)


@composite
def _group_norm(input: Tensor, groups: int, weight: Any, bias: Any, eps: float, dtype: DType) -> Tensor:
    parameters = channel_parameters("group_norm", input, weight=weight, bias=bias)
    if groups < 1 or input.shape[1] % groups:
        raise ShapeError(f"group_norm: num_groups={groups} must divide the channels of input {tuple(input.shape)}")
    shape, axes, groups, split = grouping(input.shape, groups)
    weight, bias = (None if given is None else given.reshape(split) for given in parameters)
    output, _, _ = _normalize(input.reshape(shape), axes, weight, bias, eps, dtype, groups)
    return in_format_of(output.reshape(input.shape), input)


@checks_tensors
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalizes each sample over groups of channels and the spatial axes."""
    return _group_norm(input, num_groups, weight, bias, eps, _output_dtype(input))


@composite
def _layer_norm(input: Tensor, shape: Axes, weight: Any, bias: Any, eps: float, dtype: DType) -> Tensor:
    leading = input.ndim - len(shape)
    if not shape or leading < 0 or input.shape[leading:] != shape:
        raise ShapeError(f"layer_norm: input must end in normalized_shape {shape}, got {tuple(input.shape)}")
    _check_operands("layer_norm", input, shape, weight=weight, bias=bias)
    weight, bias = (None if given is None else given.reshape((1,) * leading + shape) for given in (weight, bias))
    return row_major(_normalize(input, tuple(range(leading, input.ndim)), weight, bias, eps, dtype)[0])


@checks_tensors
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes over the last axes."""
    return _layer_norm(input, tuple(normalized_shape), weight, bias, eps, _output_dtype(input))


@composite
def _rms_norm(input: Tensor, shape: Axes, weight: Any, eps: float | None, dtype: DType) -> Tensor:
    leading = input.ndim - len(shape)
    if not shape or leading < 0 or input.shape[leading:] != shape:
        raise ShapeError(f"rms_norm: input must end in normalized_shape {shape}, got {tuple(input.shape)}")
    _check_operands("rms_norm", input, shape, weight=weight)
    wide = widened(input)
    square = (wide * wide).mean(tuple(range(leading, input.ndim)), keepdim=True)
    return times(wide * (square + (finfo(wide.dtype).eps if eps is None else eps)).rsqrt(), weight).to(dtype)


@checks_tensors
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """input / sqrt(mean(input ** 2) + eps) * weight, over the last axes. `eps` defaults to the compute type's."""
    return _rms_norm(input, tuple(normalized_shape), weight, eps, _output_dtype(input))


@checks_tensors
@composite
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """input / (k + alpha * mean of the squares of `size` neighbouring channels) ** beta."""
    if input.ndim < 3:
        raise ShapeError(f"local_response_norm: input must be [N, C, L, ...], got shape {tuple(input.shape)}")
    wide = widened(input)
    squares = pad(wide * wide, (0, 0) * (input.ndim - 2) + (size // 2, (size - 1) // 2))
    first, *others = (squares.narrow(1, start, input.shape[1]) for start in range(size))
    return (wide * (sum(others, first) * (alpha / size) + k) ** -beta).to(input.dtype)

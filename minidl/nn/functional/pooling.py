"""Max and average pooling over a sliding window."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from operator import contains
from typing import Any

import numpy as np

from minidl import ops
from minidl.core import dtypes
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.geometry import ConvGeometry, Window, per_axis
from minidl.core.primitives import Conv, MaxPool, Scatter
from minidl.core.spec import Shape
from minidl.nn.functional.arguments import Sizes, family, frozen, table, with_batch
from minidl.nn.functional.integer_windows import window_sums
from minidl.ops.elementary import in_format_of, reduced, reshaped, widened
from minidl.tensor import Tensor, apply
from minidl.tracing import composite


def _sizes(name: str, rank: int, kernel_size: Any, stride: Any, padding: Any) -> tuple[Shape, Shape, Shape]:
    kernel = per_axis(name, "kernel_size", kernel_size, rank)
    strides = kernel if stride in (None, (), []) else per_axis(name, "stride", stride, rank)
    return kernel, strides, per_axis(name, "padding", padding, rank)


@lru_cache(maxsize=1024, typed=True)
def pool_window(
    name: str, size: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Window:
    kernel, stride, padding = _sizes(name, len(size), kernel, stride, padding)
    dilation = per_axis(name, "dilation", dilation, len(size))
    if any(side > taps // 2 for side, taps in zip(padding, kernel, strict=True)):
        raise ShapeError(f"{name}: padding must be at most half of kernel_size {kernel}, got {padding}")
    if 0 in size:
        raise ShapeError(f"{name}: spatial sizes must be 1 or more, got {tuple(size)}")
    pairs = []
    for length, taps, step, side, gap in zip(size, kernel, stride, padding, dilation, strict=True):
        spare = length + 2 * side - (taps - 1) * gap - 1
        more = -spare % step if ceil_mode and step > 0 else 0
        # Rounding up adds a window only if it starts before the padding does.
        pairs.append((side, side + more if spare + more < length + side else side))
    window = Window(tuple(size), kernel, stride, tuple(pairs), dilation)
    window.check(name)
    return window


def winner_positions(window: Window, taps: Tensor) -> list[Tensor]:
    """For each axis, the input position that each window's winning tap read."""
    positions, taps = [], taps.long()
    for trailing, axis in enumerate(reversed(window.axes)):
        starts = ops.arange(axis.output, device=taps.device).reshape(-1, *(1,) * trailing) * axis.stride - axis.before
        positions.append(starts + taps % axis.kernel * axis.dilation)
        taps = taps // axis.kernel
    return positions[::-1]


def flat_position(positions: Sequence[Tensor], size: Shape) -> Tensor:
    flat = positions[0]
    for position, length in zip(positions[1:], size[1:], strict=True):
        flat = flat * length + position
    return flat


def pooled_from(input: Tensor, output: Tensor, unbatched: bool) -> Tensor:
    """The result of an average or an adaptive pool, with the axes and strides that it has in PyTorch."""
    if unbatched:
        return in_format_of(output).squeeze(0)
    shape = output._spec.shape
    return in_format_of(output, input) if len(shape) == 4 or max(shape[2:]) == 1 else in_format_of(output)


def _max_pool(rank: int) -> Callable[..., Any]:
    name = f"max_pool{rank}d"

    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """Each window's maximum and, if asked, its row-major position among the input's spatial cells."""
        input, unbatched = with_batch(name, input, rank)
        window = pool_window(name, input.shape[2:], *map(frozen, (kernel_size, stride, padding, dilation)), ceil_mode)
        output, taps = apply(MaxPool(window), input)
        if not return_indices:
            return output.squeeze(0) if unbatched else output
        indices = flat_position(winner_positions(window, taps), window.input_size)
        return (output.squeeze(0), indices.squeeze(0)) if unbatched else (output, indices)

    return max_pool


def _max_unpool(rank: int) -> Callable[..., Tensor]:
    name = f"max_unpool{rank}d"

    def max_unpool(
        input: Tensor,
        indices: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        """Puts each value back where max pooling found it, among zeros."""
        with_batch(name, input, rank)
        if indices.shape != input.shape:
            raise ShapeError(f"{name}: indices must have shape {tuple(input.shape)}, got {tuple(indices.shape)}")
        lead, pooled = input.shape[:-rank], input.shape[-rank:]
        kernel, strides, sides = _sizes(name, rank, kernel_size, stride, padding)
        axes = zip(pooled, kernel, strides, sides, strict=True)
        size = [(count - 1) * step + taps - 2 * side for count, taps, step, side in axes]
        if output_size is not None:
            ranges = [range(usual - step + 1, usual + step) for usual, step in zip(size, strides, strict=True)]
            size = list(map(int, output_size[-rank:]))
            if len(output_size) not in (rank, input.ndim) or not all(map(contains, ranges, size)):
                raise ShapeError(f"{name}: output_size must end in {rank} sizes within {ranges}, got {output_size}")
        zeros = input.new_zeros((*lead, math.prod(size)))
        (output,) = apply(Scatter(len(lead), "set"), zeros, indices.flatten(-rank), input.flatten(-rank))
        output = output.reshape(*lead, *size)
        return in_format_of(output, input) if rank == len(lead) == 2 else output

    return max_unpool


@composite
def tile_means(input: Tensor, kernel: Shape, divisor: float) -> Tensor:
    """Averages windows that lie side by side. The gradient is a broadcast."""
    counts = [size // taps for size, taps in zip(input.shape[2:], kernel, strict=True)]
    split, summed = list(input.shape[:2]), []
    for axis, (count, taps) in enumerate(zip(counts, kernel, strict=True), 2):
        if count * taps < input.shape[axis]:
            input = input.narrow(axis, 0, count * taps)
        split += [count, taps] if count > 1 else [taps]
        summed.append(len(split) - 1)
    sums = reduced("sum", reshaped(input, split), tuple(summed), dtypes.compute_dtype(input.dtype))
    return (reshaped(sums, (*input.shape[:2], *counts)) / divisor).to(input.dtype)


def _cell_counts(window: Window, count_include_pad: bool) -> np.ndarray:
    """What each window's sum is divided by. The extra padding of `ceil_mode` never counts."""
    counts = []
    for axis in window.axes:
        starts = np.arange(axis.output) * axis.stride - axis.before
        margin = axis.before if count_include_pad else 0
        counts.append(np.minimum(starts + axis.kernel, axis.input + margin) - np.maximum(starts, -margin))
    return reduce(np.multiply.outer, counts)


@composite
def _window_means(input: Tensor, window: Window, divisor: Tensor | float) -> Tensor:
    """Averages any windows. For floats that is a depthwise convolution."""
    dtype, (batch, channels) = input.dtype, input.shape[:2]
    if dtype is dtypes.int64:
        return ops.div(window_sums(input, window), divisor, rounding_mode="trunc")
    if input.is_cpu:  # which sums in float32 anyway. On a GPU, wide sums would double the memory traffic
        input = widened(input)
    tap = 2.0 ** -math.ceil(math.log2(window.taps))  # exact in every dtype, and the sum cannot overflow float16
    weight = input.new_full((channels, 1, *window.kernel), tap)
    (sums,) = apply(Conv(ConvGeometry(batch, channels, channels, channels, window), "highest"), input, weight)
    return (widened(sums) / (divisor * tap)).to(dtype)


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    name = f"avg_pool{rank}d"

    def avg_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """Each window's mean. That of int64 values is rounded towards zero."""
        input, unbatched = with_batch(name, input, rank)
        is_float = input.dtype.is_floating_point
        if not is_float and input.dtype is not dtypes.int64:
            raise DTypeError(f"{name}: takes a float or int64 tensor, got {input.dtype.name}")
        if divisor_override == 0:
            raise ShapeError(f"{name}: divisor_override must not be 0")
        window = pool_window(name, input.shape[2:], *map(frozen, (kernel_size, stride, padding)), 1, ceil_mode)
        divisor: Any = divisor_override or window.taps
        padded = any(after for _, after in window.padding)
        if is_float and not padded and window.kernel == window.stride:
            output = tile_means(input, window.kernel, divisor)
        else:
            if padded and divisor_override is None and (ceil_mode or not count_include_pad):
                wide = dtypes.compute_dtype(input.dtype)
                divisor = table(input._backend, wide, _cell_counts, window, count_include_pad)
            output = _window_means(input, window, divisor)
        return pooled_from(input, output, unbatched)

    return avg_pool


max_pool1d, max_pool2d, max_pool3d = family("max_pool", _max_pool)
max_unpool1d, max_unpool2d, max_unpool3d = family("max_unpool", _max_unpool)
avg_pool1d, avg_pool2d, avg_pool3d = family("avg_pool", _avg_pool)

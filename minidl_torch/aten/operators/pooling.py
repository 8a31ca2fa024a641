"""Max and average pooling, over a window or to a size."""

import math
from collections.abc import Sequence
from typing import Any

from minidl import ops
from minidl.core.geometry import Window
from minidl.core.primitives import MaxPool, MaxPoolGrad, Scatter
from minidl.core.primitives.pooling import tap_dtype
from minidl.nn import functional as F
from minidl.nn.functional.pooling import pool_window
from minidl.ops.elementary import cast, filled, reshaped
from minidl.tensor import Tensor, apply
from minidl_torch.aten import library
from minidl_torch.aten.gradients import transposed
from minidl_torch.aten.table import Call, same_as, translates

Sizes = Sequence[int]


def _sizes(given: Any) -> Any:
    """ATen lets one size stand for all axes."""
    return given[0] if isinstance(given, tuple) and len(given) == 1 else given


def _window(size: Sizes, *settings: Any) -> Window:
    return pool_window(f"max_pool{len(size)}d", tuple(size), *map(_sizes, settings))


def _batched(input: Tensor, rank: int) -> Tensor:
    return input if input.ndim == rank + 2 else input.unsqueeze(0)


@translates(library.max_pool)
def _max_pool(call: Call, input: Tensor, rank: int, *settings: Any) -> list[Tensor]:
    window = _window(input.shape[-rank:], *settings)
    results = apply(MaxPool(window), _batched(input, rank))
    return [reshaped(result, (*input.shape[:-rank], *window.output_size)) for result in results]


@translates(library.max_pool_backward)
def _max_pool_backward(call: Call, gradient: Tensor, taps: Tensor, size: Sizes, rank: int, *settings: Any) -> Tensor:
    (result,) = apply(MaxPoolGrad(_window(size, *settings)), _batched(gradient, rank), _batched(taps, rank))
    return reshaped(result, (*gradient.shape[:-rank], *size))


def _taps_at(window: Window, positions: Tensor) -> Tensor:
    """The tap by which each window reads the cell at its row-major position."""
    taps, weight = positions * 0, 1
    for trailing, axis in enumerate(reversed(window.axes)):
        starts = ops.arange(axis.output, device=taps.device).reshape(-1, *(1,) * trailing) * axis.stride - axis.before
        taps = taps + (positions % axis.input - starts) // axis.dilation * weight
        positions, weight = positions // axis.input, weight * axis.kernel
    return cast(taps, tap_dtype(window))


def _enter(rank: int) -> None:
    max_pool, avg_pool = getattr(F, f"max_pool{rank}d"), getattr(F, f"avg_pool{rank}d")
    adaptive_max, adaptive_avg = getattr(F, f"adaptive_max_pool{rank}d"), getattr(F, f"adaptive_avg_pool{rank}d")

    @translates(f"max_pool{rank}d_with_indices_backward")
    def max_backward(call: Call, gradient: Tensor, input: Tensor, *arguments: Any) -> Tensor:
        size, (*settings, positions) = input.shape[-rank:], arguments
        return _max_pool_backward(call, gradient, _taps_at(_window(size, *settings), positions), size, rank, *settings)

    @translates(f"adaptive_max_pool{rank}d_backward")
    def adaptive_max_backward(call: Call, gradient: Tensor, input: Tensor, positions: Tensor) -> Tensor:
        planes, cells = input.shape[:-rank], math.prod(input.shape[-rank:])
        zeros = filled((*planes, cells), 0, gradient.dtype, call.backend)
        scatter = Scatter(len(planes), "add", in_range=True)
        return reshaped(apply(scatter, zeros, positions.flatten(-rank), gradient.flatten(-rank))[0], input.shape)

    def average(input: Tensor, *settings: Any) -> Tensor:
        return avg_pool(input, *map(_sizes, settings))

    def average_backward(gradient: Tensor, input: Tensor, *settings: Any) -> Tensor:
        return transposed(lambda input: average(input, *settings), gradient, input.shape)

    def adaptive_average_backward(gradient: Tensor, input: Tensor) -> Tensor:
        return transposed(lambda input: adaptive_avg(input, gradient.shape[-rank:]), gradient, input.shape)

    same_as(
        lambda input, *rest: max_pool(input, *map(_sizes, rest), return_indices=True), f"max_pool{rank}d_with_indices"
    )
    same_as(lambda input, size: adaptive_max(input, size, return_indices=True), f"adaptive_max_pool{rank}d")
    same_as(average, f"avg_pool{rank}d")
    same_as(average_backward, f"avg_pool{rank}d_backward")
    same_as(adaptive_avg, f"_adaptive_avg_pool{rank}d")
    same_as(adaptive_average_backward, f"_adaptive_avg_pool{rank}d_backward")


_enter(2)
_enter(3)

"""Pooling to a given size. Output i of n covers the inputs from floor(i m / n) up to ceil((i + 1) m / n), of m."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.core.errors import ShapeError
from minidl.core.geometry import Window, per_axis
from minidl.core.primitives import MaxPool
from minidl.core.spec import Shape
from minidl.nn.functional.arguments import OutputSize, family, require_float, with_batch
from minidl.nn.functional.pooling import flat_position, pooled_from, tile_means, winner_positions
from minidl.nn.functional.resampling import AxisMap, Taps, resample, source_index
from minidl.tensor import Tensor, apply


def _window_taps(inputs: int, outputs: int) -> Taps:
    """A window that is shorter than the longest repeats its last cell, with weight 0."""
    cell = np.arange(outputs)
    start, end = cell * inputs // outputs, -(-(cell + 1) * inputs // outputs)
    index = start + np.arange((end - start).max())[:, None]
    return np.minimum(index, end - 1), (index < end) / (end - start)


def _windows_side_by_side(inputs: int, _: int, windows: int) -> Taps:
    index = _window_taps(inputs, windows)[0].T.reshape(1, -1)
    return index, np.ones(index.shape)


def _output_size(name: str, input: Tensor, output_size: OutputSize) -> Shape:
    old = input.shape[2:]
    wanted = output_size if isinstance(output_size, Sequence) else (output_size,) * len(old)
    if len(wanted) == len(old):
        sizes = per_axis(
            name, "output_size", [o if w is None else w for o, w in zip(old, wanted, strict=True)], len(old)
        )
        if min(*sizes, *old) > 0:
            return sizes
    raise ShapeError(f"{name}: cannot pool {tuple(old)} to {output_size}; each axis needs a size of 1 or more")


def area_means(input: Tensor, sizes: Shape) -> Tensor:
    pairs = list(zip(input.shape[2:], sizes, strict=True))
    if any(old % new for old, new in pairs):
        return resample(input, {axis: AxisMap(_window_taps, *pair) for axis, pair in enumerate(pairs, 2)})
    kernel = tuple(old // new for old, new in pairs)
    return tile_means(input, kernel, math.prod(kernel))


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    name = f"adaptive_avg_pool{rank}d"

    def adaptive_avg_pool(input: Tensor, output_size: OutputSize) -> Tensor:
        """The means of windows that cover the input in `output_size` steps. None keeps an axis's size."""
        input, unbatched = with_batch(name, input, rank)
        require_float(name, input)
        output = area_means(input, _output_size(name, input, output_size))
        return pooled_from(input, output, unbatched)

    return adaptive_avg_pool


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    name = f"adaptive_max_pool{rank}d"

    def adaptive_max_pool(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
        """The maxima of windows that cover the input in `output_size` steps. None keeps an axis's size."""
        input, unbatched = with_batch(name, input, rank)
        old_size, sizes = tuple(input.shape[2:]), _output_size(name, input, output_size)
        # Uneven windows are first copied side by side, each grown to the same length.
        maps = {
            at: AxisMap(_windows_side_by_side, old, 0, (new,))
            for at, (old, new) in enumerate(zip(old_size, sizes, strict=True))
            if old % new
        }
        tiles = resample(input, {at + 2: mapping for at, mapping in maps.items()}) if maps else input
        kernel = tuple(length // new for length, new in zip(tiles.shape[2:], sizes, strict=True))
        window = Window(tuple(tiles.shape[2:]), kernel, kernel, ((0, 0),) * rank, (1,) * rank)
        output, taps = apply(MaxPool(window), tiles)
        output = pooled_from(input, output, unbatched)
        if not return_indices:
            return output
        positions = winner_positions(window, taps)
        for at, mapping in maps.items():
            positions[at] = source_index(mapping, input)[0][positions[at]]
        return output, pooled_from(input, flat_position(positions, old_size), unbatched)

    return adaptive_max_pool


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = family("adaptive_avg_pool", _adaptive_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = family("adaptive_max_pool", _adaptive_max_pool)

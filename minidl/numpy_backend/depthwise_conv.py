"""Convolution with one input channel per group. There is no matrix product in it, so it goes tap by tap.

Activations are [N, *spatial, C] and filters are [K, *kernel, 1], where K is C times the multiplier.
"""

import numpy as np

from minidl.core.geometry import Window
from minidl.numpy_backend.reductions import pairwise_total, reduce_axes
from minidl.numpy_backend.windows import chunks, patches, tap_regions

CACHED_ELEMENTS = 1 << 16
MAX_ROWS = 4096


def _chunk_rows(channels: int) -> int:
    return min(CACHED_ELEMENTS // channels, MAX_ROWS)


def _tap_views(source: np.ndarray, window: Window, out_channels: int) -> list[np.ndarray]:
    """What each tap reads, as [N, *output, K]."""
    if out_channels != source.shape[-1]:
        source = np.repeat(source, out_channels // source.shape[-1], axis=-1)
    view = patches(source, window)
    return [view[(..., *tap, slice(None))] for tap in np.ndindex(window.kernel)]


def _filter_rows(weight: np.ndarray, window: Window) -> np.ndarray:
    """[taps, positions, K]: each tap repeated along a chunk's last axis, which NumPy then runs as one loop."""
    width = min(window.output_size[-1], max(_chunk_rows(len(weight)), 1))
    return np.repeat(weight.reshape(len(weight), 1, window.taps).T, width, axis=1)


def forward(source: np.ndarray, weight: np.ndarray, window: Window, groups: int) -> np.ndarray:
    result = np.empty((len(source), *window.output_size, len(weight)), source.dtype)
    views, rows = _tap_views(source, window, len(weight)), _filter_rows(weight, window)
    for chunk in chunks(result.shape[:-1], _chunk_rows(len(weight))):
        total = result[chunk]
        term, factors = np.empty_like(total), rows[:, : total.shape[-2]]
        np.multiply(views[0][chunk], factors[0], out=total)
        for view, factor in zip(views[1:], factors[1:], strict=True):
            total += np.multiply(view[chunk], factor, out=term)
    return result


def weight_grad(source: np.ndarray, gradient: np.ndarray, window: Window, groups: int) -> np.ndarray:
    gradient, channels = np.ascontiguousarray(gradient), gradient.shape[-1]
    views = _tap_views(source, window, channels)
    axes = list(range(gradient.ndim))

    def chunk_total(chunk: tuple[slice, ...]) -> np.ndarray:
        columns = [np.einsum(view[chunk], axes, gradient[chunk], axes, axes[-2:]) for view in views]
        return reduce_axes(np.add, np.stack(columns), (1,))

    total = pairwise_total(map(chunk_total, chunks(gradient.shape[:-1], _chunk_rows(channels))))
    return np.ascontiguousarray(total.T).reshape(channels, *window.kernel, 1)


def input_grad(gradient: np.ndarray, weight: np.ndarray, window: Window, groups: int) -> np.ndarray:
    gradient, rows = np.ascontiguousarray(gradient), _filter_rows(weight, window)
    result = np.zeros((len(gradient), *window.input_size, len(weight)), gradient.dtype)
    for chunk in chunks(gradient.shape[:-1], _chunk_rows(len(weight))):
        for tap, outputs, inputs in tap_regions(window, chunk):
            block = gradient[chunk][outputs]
            result[inputs] += block * rows[tap, : block.shape[-2]]
    if len(weight) == groups:
        return result
    return result.reshape(*result.shape[:-1], groups, -1).sum(axis=-1)

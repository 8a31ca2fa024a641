"""Convolution as matrix products, a chunk of output positions at a time.

Activations are [N, *spatial, C] and filters are [K, *kernel, C / groups]. For each group, a chunk's patches are
copied into a matrix [positions, taps * C / groups] that is small enough to stay in cache while BLAS reads it.
"""

import math
from collections.abc import Iterator

import numpy as np

from minidl.core.geometry import Window
from minidl.numpy_backend.reductions import pairwise_total
from minidl.numpy_backend.windows import Chunk, chunks, empty_image, patches, tap_regions

CACHED_ELEMENTS = 1 << 17
MAX_ELEMENTS = 1 << 23
# BLAS repacks the filter for each chunk, which too few rows don't repay. Too many make one long sequential sum.
MIN_ROWS, MAX_ROWS = 768, 4096
SHORT_RUN = 8


def _chunk_rows(row_length: int) -> int:
    return max(1, min(max(CACHED_ELEMENTS // row_length, MIN_ROWS), MAX_ROWS, MAX_ELEMENTS // row_length))


def _is_planar(run: int, window: Window) -> bool:
    """Whether to copy along the image's rows, because only `run` elements lie together along the channels."""
    return run <= SHORT_RUN and run < window.output_size[-1]


def _by_group(block: np.ndarray, groups: int) -> np.ndarray:
    """[*positions, C] as [groups, positions, C / groups]."""
    return block.reshape(-1, groups, block.shape[-1] // groups).swapaxes(0, 1)


def _patch_matrices(source: np.ndarray, window: Window, groups: int) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Each chunk of outputs with its matrices [groups, positions, taps * C / groups], valid until the next one."""
    lead, row_length = window.rank + 1, window.taps * source.shape[-1]
    run = source.shape[-1] * window.kernel[-1] if groups == 1 else source.shape[-1] // groups
    planar = window.taps > 1 and _is_planar(run, window)
    view = patches(source, window, planar)
    if window.taps == 1:
        for chunk in chunks(view.shape[:lead], _chunk_rows(row_length)):
            yield chunk, _by_group(view[chunk], groups)
        return
    view = view.reshape(*view.shape[:-1], groups, -1)
    positions, within = range(1, lead + 1), range(lead + 1, view.ndim)
    scratch = np.empty(min(_chunk_rows(row_length) * row_length, view.size), source.dtype)
    for chunk in chunks(view.shape[:lead], _chunk_rows(row_length)):
        block = np.moveaxis(view[chunk], -2, 0)
        if planar:
            block = block.transpose(0, *within, *positions)
        filled = scratch[: block.size].reshape(block.shape)
        filled[...] = block
        if planar:
            yield chunk, filled.reshape(groups, row_length // groups, -1).mT
        else:
            yield chunk, filled.reshape(groups, -1, row_length // groups)


def _filter_matrices(weight: np.ndarray, groups: int) -> np.ndarray:
    return np.ascontiguousarray(weight).reshape(groups, len(weight) // groups, -1)


def forward(source: np.ndarray, weight: np.ndarray, window: Window, groups: int) -> np.ndarray:
    result = np.empty((len(source), *window.output_size, len(weight)), source.dtype)
    filters = _filter_matrices(weight, groups).mT
    for chunk, matrices in _patch_matrices(source, window, groups):
        np.matmul(matrices, filters, out=_by_group(result[chunk], groups))
    return result


def weight_grad(source: np.ndarray, gradient: np.ndarray, window: Window, groups: int) -> np.ndarray:
    gradient = np.ascontiguousarray(gradient)
    total = pairwise_total(
        _by_group(gradient[chunk], groups).mT @ matrices for chunk, matrices in _patch_matrices(source, window, groups)
    )
    return total.reshape(gradient.shape[-1], *window.kernel, -1)


def input_grad(gradient: np.ndarray, weight: np.ndarray, window: Window, groups: int) -> np.ndarray:
    """Multiplies first, then adds each tap's share where that tap read, so a stride costs no products with zero."""
    gradient, filters = np.ascontiguousarray(gradient), _filter_matrices(weight, groups)
    planar = _is_planar(weight.shape[-1], window)
    image = empty_image((len(gradient), *window.input_size, groups * weight.shape[-1]), gradient, planar)
    image[...] = 0
    result = image.reshape(*image.shape[:-1], groups, -1)
    for chunk in chunks(gradient.shape[:-1], _chunk_rows(groups * math.prod(weight.shape[1:]))):
        block = gradient[chunk]
        rows = _by_group(block, groups)
        products = (filters.mT @ rows.mT).mT if planar else rows @ filters
        shares = np.moveaxis(products.reshape(groups, *block.shape[:-1], window.taps, -1), (-2, 0), (0, -2))
        for tap, outputs, inputs in tap_regions(window, chunk):
            result[inputs] += shares[tap][outputs]
    return np.ascontiguousarray(image)

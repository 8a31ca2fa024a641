"""Max pooling, tap by tap on channels-last chunks. Padding is never read."""

from collections.abc import Iterator

import numpy as np

from minidl.core.primitives import MaxPool, MaxPoolGrad
from minidl.core.primitives.pooling import tap_dtype
from minidl.numpy_backend.layout import channels_first, channels_last
from minidl.numpy_backend.pointwise import select
from minidl.numpy_backend.windows import Chunk, chunks, tap_regions

CACHED_ELEMENTS = 1 << 16


def _chunks(pooled: np.ndarray) -> Iterator[Chunk]:
    return chunks(pooled.shape[:-1], CACHED_ELEMENTS // pooled.shape[-1]) if pooled.size else iter(())


def _lowest(values: np.ndarray) -> float:
    if values.dtype.kind == "b":
        return False
    return -np.inf if values.dtype.kind == "f" else np.iinfo(values.dtype).min


def max_pool(primitive: MaxPool, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    window, values = primitive.window, channels_last(source)
    shape = (len(values), *window.output_size, values.shape[-1])
    maxima, taps = np.empty(shape, values.dtype), np.zeros(shape, tap_dtype(window).numpy)
    for chunk in _chunks(maxima):
        best, winners, regions = maxima[chunk], taps[chunk], list(tap_regions(window, chunk))
        best[...] = lowest = _lowest(values)
        for tap, outputs, inputs in regions:
            candidates = np.ascontiguousarray(values[inputs])
            # Taps come in rising order, so the latest one to improve on the best is also the largest.
            improved = (candidates > best[outputs]).view(np.uint8) * taps.dtype.type(tap)
            np.maximum(winners[outputs], improved, out=winners[outputs])
            np.maximum(best[outputs], candidates, out=best[outputs])
        if not (best > lowest).all():  # rare: a NaN, or a window in which nothing improved on the start
            for tap, outputs, inputs in reversed(regions):
                winners[outputs][values[inputs] == best[outputs]] = tap
            for tap, outputs, inputs in regions:
                winners[outputs][np.isnan(values[inputs])] = tap
    return channels_first(maxima, source.dtype), channels_first(taps, taps.dtype)


def max_pool_grad(primitive: MaxPoolGrad, gradient: np.ndarray, taps: np.ndarray) -> np.ndarray:
    window = primitive.window
    values, winners = np.ascontiguousarray(channels_last(gradient)), channels_last(taps)
    result = np.zeros((len(values), *window.input_size, values.shape[-1]), values.dtype)
    zero = np.zeros((), values.dtype)
    overlapping = any(axis.span > axis.stride for axis in window.axes)
    for chunk in _chunks(values):
        for tap, outputs, inputs in tap_regions(window, chunk):
            block = values[chunk][outputs]
            share = np.empty(block.shape, block.dtype)
            select(winners[chunk][outputs] == tap, block, zero, share)
            if overlapping:
                result[inputs] += share
            else:
                result[inputs] = share
    return channels_first(result, gradient.dtype)

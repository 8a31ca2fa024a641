"""Where elements lie in memory. NumPy is fast only when its innermost loop is long and contiguous."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.core import dtypes
from minidl.core.spec import Shape

Order = tuple[int, ...]  # axes, from the outermost in memory to the innermost


def memory_order(array: np.ndarray) -> Order:
    if array.flags.c_contiguous or is_repeated(array):
        return tuple(range(array.ndim))
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


def inverse(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def common_order(arrays: Sequence[np.ndarray], rank: int) -> Order:
    """The order for a result made from `arrays`. One that isn't row-major wins, so that channels-last spreads."""
    for array in arrays:
        if not array.flags.c_contiguous and not is_repeated(array):
            return memory_order(array)
    return tuple(range(rank))


def empty_in_order(shape: Shape, dtype: np.dtype[Any], order: Order) -> np.ndarray:
    return np.empty([shape[axis] for axis in order], dtype).transpose(inverse(order))


def is_repeated(array: np.ndarray) -> bool:
    return any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape, strict=True))


def without_repeats(array: np.ndarray) -> np.ndarray:
    """Undoes a broadcast: each axis that repeats one element gets size 1."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def widened(array: np.ndarray) -> np.ndarray:
    """The array in the type that arithmetic on it is done in."""
    return array.astype(dtypes.compute_dtype(dtypes.from_numpy(array.dtype)).numpy, copy=False)


def channels_last(array: np.ndarray) -> np.ndarray:
    """[N, C, *spatial] as [N, *spatial, C], ready for arithmetic."""
    return widened(array).transpose(0, *range(2, array.ndim), 1)


def channels_first(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """[N, *spatial, C] as [N, C, *spatial], rounded to `dtype`. The memory stays channels-last."""
    return array.astype(dtype, copy=False).transpose(0, -1, *range(1, array.ndim - 1))

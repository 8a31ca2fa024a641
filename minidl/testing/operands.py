"""Test data, and ways to lay it out on a backend using nothing but the backend's own views."""

from collections.abc import Callable

import numpy as np

from minidl.core import dtypes
from minidl.core.backend import Backend, Buffer
from minidl.core.dtypes import DType
from minidl.core.primitives import Broadcast, Conv, ConvInputGrad, ConvPass, Permute, Reshape, Slice
from minidl.core.spec import Shape

LAYOUTS = ("contiguous", "channels_last", "transposed", "sliced", "reversed", "offset", "broadcast")


def random_array(shape: Shape, dtype: DType, seed: int = 0) -> np.ndarray:
    """Normal floats, integers within 100 of zero, or fair bools."""
    generator = np.random.default_rng(seed)
    if dtype.is_floating_point:
        return generator.standard_normal(shape).astype(dtype.numpy)
    low, high = (0, 1) if dtype is dtypes.bool_ else (0 if dtype is dtypes.uint8 else -100, 100)
    return generator.integers(low, high, shape, endpoint=True).astype(dtype.numpy)


def small_integers(shape: Shape, dtype: DType, seed: int = 0) -> np.ndarray:
    """Whole numbers from -2 to 2. They tie often, and their sums are exact in any order."""
    return np.random.default_rng(seed).integers(-2, 2, shape, endpoint=True).astype(dtype.numpy)


def conv_operands(
    primitive: ConvPass, dtype: DType, *, bias: bool = False, fill: Callable[..., np.ndarray] = random_array
) -> list[np.ndarray]:
    """Operands for one convolution pass. The weight gradient takes no bias."""
    geometry = primitive.geometry
    shapes = [geometry.input_shape, geometry.output_shape]
    if isinstance(primitive, Conv):
        shapes = [geometry.input_shape, geometry.weight_shape] + [(geometry.out_channels,)] * bias
    elif isinstance(primitive, ConvInputGrad):
        shapes = [geometry.output_shape, geometry.weight_shape] + [(geometry.in_channels,)] * bias
    return [fill(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def _poisoned(shape: Shape, like: np.ndarray) -> np.ndarray:
    return np.full(shape, np.nan if dtypes.from_numpy(like.dtype).is_floating_point else 111).astype(like.dtype)


def place(backend: Backend, array: np.ndarray, layout: str = "contiguous") -> tuple[Buffer, np.ndarray]:
    """A buffer in one of LAYOUTS, and its values. Those are `array`'s, but "broadcast" repeats the first slice.

    Memory between and around the elements holds NaN, so that a stray read shows.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"place: layout must be one of {LAYOUTS}, got {layout!r}")
    shape, rank = array.shape, array.ndim
    if layout == "contiguous" or rank == 0 or array.size == 0:
        return backend.from_host(array.copy()), array
    if layout == "broadcast":
        return backend.run(Broadcast(shape), backend.from_host(array[:1].copy()))[0], np.broadcast_to(array[:1], shape)
    if layout == "reversed":
        backwards = Slice(tuple(size - 1 for size in shape), (-1,) * rank, shape)
        return backend.run(backwards, backend.from_host(np.flip(array).copy()))[0], array
    if layout == "sliced":
        stored = _poisoned(tuple(2 * size + 1 for size in shape), array)
        stored[(slice(1, None, 2),) * rank] = array
        return backend.run(Slice((1,) * rank, (2,) * rank, shape), backend.from_host(stored))[0], array
    order = tuple(reversed(range(rank))) if layout == "transposed" or rank == 1 else (0, *range(2, rank), 1)
    stored = array.transpose(order).copy()
    if layout == "offset":  # channels-last, and one element past an aligned address
        guard = _poisoned((1,), array)
        line = backend.from_host(np.concatenate([guard, stored.ravel(), guard]))
        (buffer,) = backend.run(Reshape(stored.shape), *backend.run(Slice((1,), (1,), (array.size,)), line))
    else:
        buffer = backend.from_host(stored)
    return backend.run(Permute(tuple(map(order.index, range(rank)))), buffer)[0], array

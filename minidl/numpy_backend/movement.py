"""Views and copies."""

import numpy as np

from minidl.core.primitives import Broadcast, Concat, PackBits, Pad, Permute, Reshape, Slice, UnpackBits
from minidl.numpy_backend.layout import common_order, empty_in_order, memory_order


def reshape(primitive: Reshape, source: np.ndarray) -> np.ndarray:
    return source.reshape(primitive.shape)


def permute(primitive: Permute, source: np.ndarray) -> np.ndarray:
    return source.transpose(primitive.order)


def broadcast(primitive: Broadcast, source: np.ndarray) -> np.ndarray:
    return np.broadcast_to(source, primitive.shape)


def _python_slice(start: int, step: int, count: int) -> slice:
    if count == 0:
        return slice(0)
    stop = start + count * step
    return slice(start, stop if stop >= 0 else None, step)


def sliced(primitive: Slice, source: np.ndarray) -> np.ndarray:
    index = tuple(map(_python_slice, primitive.start, primitive.step, primitive.shape))
    return source[index] if index else source


def pad(primitive: Pad, source: np.ndarray) -> np.ndarray:
    result = empty_in_order(primitive.shape, source.dtype, memory_order(source))
    result[...] = np.asarray(primitive.value).astype(source.dtype)
    sliced(primitive.region, result)[...] = source
    return result


def concat(primitive: Concat, *sources: np.ndarray) -> np.ndarray:
    shape = list(sources[0].shape)
    shape[primitive.axis] = sum(source.shape[primitive.axis] for source in sources)
    result = empty_in_order(tuple(shape), sources[0].dtype, common_order(sources, len(shape)))
    return np.concatenate(sources, axis=primitive.axis, out=result)


def pack_bits(primitive: PackBits, mask: np.ndarray) -> np.ndarray:
    return np.packbits(mask, axis=-1, bitorder="little")


def unpack_bits(primitive: UnpackBits, packed: np.ndarray) -> np.ndarray:
    return np.unpackbits(packed, axis=-1, bitorder="little").view(np.bool_)

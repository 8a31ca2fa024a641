"""Users' arrays, brought to what plans assume: dense, aligned to 16 bytes, and on the current card."""

from typing import Any

import cupy
import numpy as np

from minidl.core.capsules import WritableOnly
from minidl_cupy.device.captured import current_capture

_CUDA_DEVICE_TYPES = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged


def as_cupy(name: str, label: str, value: Any, written: bool = False) -> cupy.ndarray:
    """Shares the memory of a CuPy array, or of anything on the card that speaks DLPack."""
    if not isinstance(value, cupy.ndarray):
        if not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] not in _CUDA_DEVICE_TYPES:
            kind = f"{type(value).__module__}.{type(value).__name__}"
            raise TypeError(
                f"{name}: {label} must be a CuPy array, or a GPU array with DLPack, got a {kind} off the GPU"
            )
        refusal = f"{name}: {label} is marked read-only; it must be writable"
        value = cupy.from_dlpack(WritableOnly(value, refusal) if written else value)
    current = cupy.cuda.runtime.getDevice()
    if value.size and value.data.device_id != current:
        raise ValueError(f"{name}: {label} is on card {value.data.device_id}, but the current card is {current}")
    return value


def is_plain(array: cupy.ndarray) -> bool:
    return array.flags.c_contiguous and array.data.ptr % 16 == 0


def _byte_span(array: cupy.ndarray) -> range:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    first = array.data.ptr + sum(reach for reach in reaches if reach < 0)
    return range(first, first + sum(map(abs, reaches)) + array.itemsize)


def overlap(first: cupy.ndarray, second: cupy.ndarray) -> bool:
    """Whether the arrays' spans of memory meet."""
    if not first.size or not second.size:
        return False
    one, other = _byte_span(first), _byte_span(second)
    return one.start < other.stop and other.start < one.stop


def copy_into(target: cupy.ndarray, source: cupy.ndarray) -> None:
    """Copies bits, in the widest unit that every address allows: an array may start at an odd byte."""
    unit = int(np.gcd.reduce([source.itemsize, target.data.ptr, source.data.ptr, *target.strides, *source.strides]))

    def units(array: cupy.ndarray) -> cupy.ndarray:
        return cupy.ndarray((*array.shape, array.itemsize // unit), f"u{unit}", array.data, (*array.strides, unit))

    if source.size:
        cupy.copyto(units(target), units(source))


def scratch_like(array: cupy.ndarray) -> cupy.ndarray:
    capture = current_capture()
    return cupy.ndarray(array.shape, array.dtype, capture.allocate(array.nbytes) if capture else None)


def plain(array: cupy.ndarray) -> cupy.ndarray:
    if is_plain(array):
        return array
    copy = scratch_like(array)
    copy_into(copy, array)
    return copy


def workspace(nbytes: int) -> cupy.ndarray:
    capture = current_capture()
    return cupy.ndarray((nbytes,), np.uint8, capture.workspace(nbytes) if capture else None)

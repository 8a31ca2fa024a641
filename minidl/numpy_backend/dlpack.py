"""DLPack through NumPy. NumPy's own has no bfloat16, so that crosses as uint16, with the capsule relabelled."""

from typing import Any

import numpy as np

from minidl.core.capsules import is_read_only, tensor_head
from minidl.core.dtypes import bfloat16

HOST = (1, 0)
UINT, BFLOAT = 1, 4  # DLDataTypeCode


def _relabel(capsule: Any, old: int, new: int) -> bool:
    """Changes the type code of 16-bit elements, if it is `old`."""
    head = tensor_head(capsule)
    if head is None or (head.type_code, head.bits) != (old, 16):
        return False
    head.type_code = new
    return True


def export(array: np.ndarray, **options: Any) -> Any:
    if array.dtype != bfloat16.numpy:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _relabel(capsule, UINT, BFLOAT)
    return capsule


class _Producer:
    """Stands between NumPy and another library's array."""

    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat16, self.is_read_only = source, False, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        self.is_bfloat16, self.is_read_only = _relabel(capsule, BFLOAT, UINT), is_read_only(capsule)
        return capsule


class _Writable:
    """NumPy takes an unversioned capsule to be read-only, where its producers mean it to be written."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def adopt(source: Any) -> np.ndarray:
    producer = _Producer(source)
    array = np.from_dlpack(producer)
    if not (array.flags.writeable or producer.is_read_only):
        array = np.asarray(_Writable(array))
    return array.view(bfloat16.numpy) if producer.is_bfloat16 else array

"""DLPack through NumPy. NumPy's own has no bfloat16, so that crosses as uint16, with the capsule relabelled."""

import ctypes
from typing import Any

import numpy as np

from minidl.core.dtypes import bfloat16

HOST = (1, 0)
UINT, BFLOAT = 1, 4  # DLDataTypeCode
# From a capsule's pointer to DLTensor.dtype.code: past data, device and ndim, and the versioned header if any.
TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabel(capsule: Any, old: int, new: int) -> bool:
    """Changes the type code of 16-bit elements, if it is `old`."""
    name = _capsule_name(capsule)
    if name not in TYPE_CODE_OFFSETS:
        return False
    code_and_bits = (ctypes.c_uint8 * 2).from_address(_capsule_pointer(capsule, name) + TYPE_CODE_OFFSETS[name])
    if tuple(code_and_bits) != (old, 16):
        return False
    code_and_bits[0] = new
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
        self.source, self.is_bfloat16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        self.is_bfloat16 = _relabel(capsule, BFLOAT, UINT)
        return capsule


def adopt(source: Any) -> np.ndarray:
    producer = _Producer(source)
    array = np.from_dlpack(producer)
    return array.view(bfloat16.numpy) if producer.is_bfloat16 else array

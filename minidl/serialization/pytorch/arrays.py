"""NumPy's arrays and numbers, which checkpoints often hold by accident, from the parts of their pickles."""

import math
import re
from typing import Any

import numpy as np

from minidl.core.spec import MAX_RANK
from minidl.serialization.pytorch.storages import are_counts
from minidl.serialization.structure import CheckpointError


def dtype_of(code: str, byte_order: str) -> np.dtype[Any]:
    if byte_order not in ("<", ">", "|") or not re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16|U[0-9]{1,6}", code):
        raise CheckpointError(f"it holds NumPy values of type {code[:20]!r}; only numbers and text are read")
    return np.dtype(byte_order + code)


def array_of(data: str | bytes | bytearray, dtype: np.dtype[Any], shape: tuple[Any, ...], order: Any) -> np.ndarray:
    try:
        data = data.encode(errors="surrogateescape") if isinstance(data, str) else data  # from Python 2
        if len(shape) > MAX_RANK or not are_counts(*shape) or math.prod(shape) * dtype.itemsize != len(data):
            raise ValueError(f"it has more than {MAX_RANK} axes, or its shape doesn't fit its {len(data):,} bytes")
        if dtype.kind == "U":
            data.decode("utf-32-be" if dtype.str[0] == ">" else "utf-32-le")
        return np.ndarray(shape, dtype, bytearray(data), order=order)
    except ValueError as error:
        raise CheckpointError(f"it holds a malformed NumPy array: {str(error)[:200]}") from None

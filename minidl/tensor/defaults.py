"""The default dtype."""

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.errors import DTypeError

_default_dtype = dtypes.float32


def get_default_dtype() -> DType:
    """The dtype of new floating-point tensors."""
    return _default_dtype


def set_default_dtype(d: DType) -> None:
    global _default_dtype
    if d not in dtypes.FLOATS:
        raise DTypeError(f"set_default_dtype: takes one of {dtypes.FLOATS}, got {d!r}")
    _default_dtype = d

"""The default dtype, and Tensor's shorthands for changing dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.errors import DTypeError

if TYPE_CHECKING:
    from minidl.tensor.base import Tensor

_default_dtype = dtypes.float32


def get_default_dtype() -> DType:
    """The dtype of new floating-point tensors."""
    return _default_dtype


def set_default_dtype(d: DType) -> None:
    global _default_dtype
    if d not in dtypes.FLOATS:
        raise DTypeError(f"set_default_dtype: takes one of {dtypes.FLOATS}, got {d!r}")
    _default_dtype = d


def _cast_to(dtype: DType) -> Callable[..., Tensor]:
    def cast(self: Tensor, memory_format: object = None) -> Tensor:
        return self._cast(dtype)

    cast.__doc__ = f"This tensor as {dtype.name}."
    return cast


class Casts:
    double, float = _cast_to(dtypes.float64), _cast_to(dtypes.float32)
    half, bfloat16 = _cast_to(dtypes.float16), _cast_to(dtypes.bfloat16)
    long, int, short = _cast_to(dtypes.int64), _cast_to(dtypes.int32), _cast_to(dtypes.int16)
    char, byte, bool = _cast_to(dtypes.int8), _cast_to(dtypes.uint8), _cast_to(dtypes.bool_)

    def type(self: Any, dtype: DType, non_blocking: object = False) -> Tensor:
        return self.to(dtype=dtype)

    def type_as(self: Any, other: Tensor) -> Tensor:
        return self.to(other)

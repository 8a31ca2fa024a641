"""Element types, and how two of them combine."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

Number = bool | int | float
Kind = Literal["bool", "integer", "float"]

KIND_ORDER: dict[Kind, int] = {"bool": 0, "integer": 1, "float": 2}


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. Each exists once, so `is` compares them."""

    name: str
    kind: Kind
    numpy: np.dtype[Any]

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_floating_point(self) -> bool:
        return self.kind == "float"

    def __repr__(self) -> str:
        return f"minidl.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_name, (self.name,)


float64 = DType("float64", "float", np.dtype(np.float64))
float32 = DType("float32", "float", np.dtype(np.float32))
float16 = DType("float16", "float", np.dtype(np.float16))
bfloat16 = DType("bfloat16", "float", np.dtype(ml_dtypes.bfloat16))
int64 = DType("int64", "integer", np.dtype(np.int64))
int32 = DType("int32", "integer", np.dtype(np.int32))
int16 = DType("int16", "integer", np.dtype(np.int16))
int8 = DType("int8", "integer", np.dtype(np.int8))
uint8 = DType("uint8", "integer", np.dtype(np.uint8))
bool_ = DType("bool", "bool", np.dtype(np.bool_))

FLOATS = (float64, float32, float16, bfloat16)
ALL = (*FLOATS, int64, int32, int16, int8, uint8, bool_)
FOR_PYTHON_TYPES: dict[type, DType] = {float: float64, int: int64, bool: bool_}

_BY_NAME = {dtype.name: dtype for dtype in ALL}
_BY_NUMPY = {dtype.numpy: dtype for dtype in ALL}


def from_name(name: str) -> DType:
    if name not in _BY_NAME:
        raise TypeError(f"dtype {name} is not supported; use one of {', '.join(_BY_NAME)}")
    return _BY_NAME[name]


def from_numpy(dtype: np.dtype[Any]) -> DType:
    return _BY_NUMPY.get(dtype) or from_name(str(dtype))


def compute_dtype(dtype: DType) -> DType:
    """The type that arithmetic and sums on `dtype` are carried out in."""
    return float32 if dtype is float16 or dtype is bfloat16 else dtype


def promote_types(first: DType, second: DType) -> DType:
    """The smallest type that holds both, by PyTorch's rules."""
    if first is second:
        return first
    if first.kind != second.kind:
        return max(first, second, key=lambda dtype: KIND_ORDER[dtype.kind])
    if first.itemsize == second.itemsize:  # float16 with bfloat16, or int8 with uint8
        return float32 if first.is_floating_point else int16
    return max(first, second, key=lambda dtype: dtype.itemsize)

"""Which dtype an operation's result has, and what each dtype can hold."""

import math
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from minidl.core import dtypes
from minidl.core.dtypes import KIND_ORDER, DType, Number, promote_types
from minidl.core.errors import DTypeError
from minidl.ops.arguments import Operand, as_dtype, as_operand
from minidl.tensor.declaration import Tensor
from minidl.tensor.defaults import get_default_dtype

__all__ = ["can_cast", "finfo", "iinfo", "promote_types", "result_type"]

_FLOAT_MAX = {dtype: float(ml_dtypes.finfo(dtype.numpy).max) for dtype in dtypes.FLOATS}


def number_dtype(number: Number) -> DType:
    if isinstance(number, bool):
        return dtypes.bool_
    return dtypes.int64 if isinstance(number, int) else get_default_dtype()


def promoted(*operands: Operand) -> DType:
    """Tensors with axes decide. 0-d tensors, and after them numbers, count only if they are of a higher kind."""
    ranks: tuple[list[DType], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, Tensor):
            ranks[0 if operand.ndim else 1].append(operand.dtype)
        else:
            ranks[2].append(number_dtype(operand))
    return max((reduce(promote_types, rank) for rank in ranks if rank), key=lambda dtype: KIND_ORDER[dtype.kind])


def unify(name: str, first: Any, second: Any) -> tuple[DType, Operand, Operand]:
    """The result dtype of two operands, and the operands in a form that `Pointwise` takes."""
    if isinstance(first, Tensor):
        dtype = first._spec.dtype
        if isinstance(second, Tensor):
            if second._spec.dtype is dtype:
                return dtype, first, second
        elif dtype.kind == "float" and type(second) in (float, int):
            return dtype, first, second
    first, second = as_operand(name, first), as_operand(name, second)
    dtype = promoted(first, second)
    return dtype, wrapped(first, dtype), wrapped(second, dtype)


def wrapped(operand: Operand, dtype: DType) -> Operand:
    """An integer that meets a narrow integer tensor wraps around, as in C."""
    if type(operand) is not int or dtype.kind != "integer":
        return operand
    if not -(2**63) <= operand < 2**63:
        raise OverflowError(f"the integer {operand} does not fit in 64 bits")
    return int(np.int64(operand).astype(dtype.numpy))


def stored(name: str, number: Number, dtype: DType) -> Number:
    """The number as a tensor of `dtype` would hold it. One that is out of range is refused."""
    if dtype.kind == "bool":
        return bool(number)
    if dtype.kind == "float":
        if not (math.isfinite(number) and abs(number) > _FLOAT_MAX[dtype]):
            return float(number)
    elif math.isfinite(number):
        limits = np.iinfo(dtype.numpy)
        least = -limits.max if dtype is dtypes.uint8 and isinstance(number, int) else limits.min
        if least <= number <= limits.max:
            return int(np.int64(number).astype(dtype.numpy))
    raise DTypeError(f"{name}: value {number} cannot be converted to type {dtype.name} without overflow")


def floating(dtype: DType) -> DType:
    return dtype if dtype.kind == "float" else get_default_dtype()


def result_type(tensor1: Operand, tensor2: Operand) -> DType:
    return unify("result_type", tensor1, tensor2)[0]


def can_cast(from_: DType, to: DType) -> bool:
    return KIND_ORDER[from_.kind] <= KIND_ORDER[to.kind]


class finfo:
    """The limits of a floating point dtype."""

    def __init__(self, type: DType | None = None) -> None:
        dtype = get_default_dtype() if type is None else as_dtype("finfo", type)
        if dtype.kind != "float":
            raise TypeError(f"finfo: takes a floating point dtype, got {dtype.name}; use iinfo for integers")
        limits = ml_dtypes.finfo(dtype.numpy)
        self.dtype, self.bits = dtype.name, limits.bits
        self.eps, self.min, self.max = float(limits.eps), float(limits.min), float(limits.max)
        self.tiny = self.smallest_normal = float(limits.tiny)
        self.resolution = 10.0**-limits.precision

    def __repr__(self) -> str:
        return f"finfo(min={self.min:g}, max={self.max:g}, eps={self.eps:g}, tiny={self.tiny:g}, dtype={self.dtype})"


class iinfo:
    """The limits of an integer dtype."""

    def __init__(self, type: DType) -> None:
        dtype = as_dtype("iinfo", type)
        if dtype.kind != "integer":
            raise TypeError(f"iinfo: takes an integer dtype, got {dtype.name}; use finfo for floats")
        limits = np.iinfo(dtype.numpy)
        self.dtype, self.bits, self.min, self.max = dtype.name, limits.bits, limits.min, limits.max

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"

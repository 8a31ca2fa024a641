"""Reads the arguments that many functions share: dims, sizes and numbers."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minidl.core.dtypes import FOR_PYTHON_TYPES, DType, Number
from minidl.core.errors import DTypeError, ShapeError, type_name
from minidl.core.spec import Shape
from minidl.tensor.declaration import Tensor

Operand = Tensor | Number
Dims = int | Sequence[int] | None


def axis_of(name: str, dim: int, rank: int) -> int:
    """`dim` counted from the front. As in PyTorch, a 0-d tensor answers to 0 and -1."""
    if type(dim) is not int:
        dim = as_integer(name, "dim", dim)
    limit = rank or 1
    if not -limit <= dim < limit:
        raise IndexError(
            f"{name}: Dimension out of range (expected to be in range of [{-limit}, {limit - 1}], but got {dim})"
        )
    return dim % limit


def axes_of(name: str, dims: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """Distinct dims counted from the front, in the order given."""
    if not isinstance(dims, tuple | list | range):
        return (axis_of(name, dims, rank),)  # type: ignore[arg-type]
    axes = tuple([axis_of(name, dim, rank) for dim in dims])
    if len(set(axes)) != len(axes):
        raise ShapeError(f"{name}: a dim appears multiple times in {tuple(dims)}")
    return axes


def as_integer(name: str, label: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: {label} must be an integer, got {value!r}") from None


def integers(name: str, label: str, values: Sequence[Any], keyword: Any = None) -> Shape:
    """Reads `f(2, 3)`, `f((2, 3))` and `f(size=(2, 3))` alike."""
    if keyword is not None:
        if values:
            raise TypeError(f"{name}: got {label} both by position and by keyword")
        values = (keyword,)
    if len(values) == 1 and isinstance(values[0], tuple | list | range):
        values = values[0]
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name}: {label} must be integers, got {tuple(values)!r}") from None


def as_operand(name: str, value: Any) -> Operand:
    """A tensor or a plain Python number. NumPy's scalars count as numbers."""
    if isinstance(value, Tensor) or type(value) in (float, int, bool):
        return value
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(f"{name}: expected a Tensor or a real number, got {type_name(value)}")


def as_number(name: str, value: Any) -> Number:
    """A Python number, which may be read from a tensor of one element."""
    operand = as_operand(name, value)
    return operand.item() if isinstance(operand, Tensor) else operand


def tensor_list(name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, tuple | list):
        raise TypeError(f"{name}: argument 'tensors' must be a tuple or list of Tensors, got {type(tensors).__name__}")
    if not tensors:
        raise ShapeError(f"{name}: expected a non-empty list of Tensors")
    for position, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: expected a Tensor as element {position}, got {type_name(tensor)}")
    return list(tensors)


def as_dtype(name: str, dtype: object) -> DType:
    """Python's `float`, `int` and `bool` name dtypes too."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, type) and dtype in FOR_PYTHON_TYPES:
        return FOR_PYTHON_TYPES[dtype]
    raise TypeError(f"{name}: dtype must be a minidl dtype such as minidl.float32, got {dtype!r}")


def require_float(name: str, dtype: DType) -> None:
    if dtype.kind != "float":
        raise DTypeError(f"{name}: takes a floating point dtype, got {dtype.name}")


def require_rank(name: str, tensor: Tensor, least: int, most: int | None = None) -> None:
    if tensor.ndim < least or (most is not None and tensor.ndim > most):
        allowed = f"at least {least}" if most is None else str(least) if least == most else f"{least} to {most}"
        raise ShapeError(f"{name}: takes a tensor of {allowed} dimensions, got shape {tuple(tensor.shape)}")

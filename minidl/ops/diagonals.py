"""Diagonals and triangles of matrices."""

from typing import Any

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.errors import ShapeError
from minidl.ops.arguments import Operand, as_integer, axes_of, require_rank
from minidl.ops.calling import operation
from minidl.ops.creation import ones
from minidl.ops.elementary import along, copied, iota, placed, row_major
from minidl.tensor import view_rules
from minidl.tensor.declaration import Tensor

__all__ = ["diag", "diag_embed", "diagonal", "trace", "tril", "tril_indices", "triu", "triu_indices"]


def _first_cell(offset: int, columns: int) -> int:
    return offset if offset >= 0 else -offset * columns


@operation
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    matrices = input.movedim(axes_of("diagonal", (dim1, dim2), input.ndim), (-2, -1))
    return matrices._take_view(view_rules.diagonal, as_integer("diagonal", "offset", offset))


@operation
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    require_rank("diag_embed", input, 1)
    size = input.shape[-1] + abs(offset)
    flat = placed(input, input.ndim - 1, _first_cell(offset, size), size * size, step=size + 1)
    return row_major(flat.unflatten(-1, (size, size)).movedim((-2, -1), (dim1, dim2)))


@operation
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    require_rank("diag", input, 1, 2)
    return diag_embed(input, diagonal) if input.ndim == 1 else copied(input.diagonal(diagonal))


@operation
def trace(input: Tensor) -> Tensor:
    require_rank("trace", input, 2, 2)
    return diagonal(input).sum()


def fill_diagonal_(input: Tensor, fill_value: Operand, wrap: bool = False) -> Tensor:
    require_rank("fill_diagonal_", input, 2)
    if input.ndim > 2 and len(set(input.shape)) > 1:
        raise ShapeError(f"fill_diagonal_: past two dimensions all sizes must be equal, got {tuple(input.shape)}")
    step = sum(input.shape[-1] ** power for power in range(input.ndim))
    mask = input.new_zeros(input.numel(), dtype=dtypes.bool_)
    mask[: None if wrap else step * min(input.shape) : step] = True
    return input.masked_fill_(mask.view(input.shape), fill_value)


def _diagonal_number(name: str, input: Tensor) -> Tensor:
    """column - row, for each cell of the last two axes."""
    require_rank(name, input, 2)
    return iota(input.shape[-1], input._backend) - along(iota(input.shape[-2], input._backend), 0, 2)


@operation
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return input.masked_fill(_diagonal_number("tril", input) > diagonal, 0)


@operation
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return input.masked_fill(_diagonal_number("triu", input) < diagonal, 0)


@operation
def tril_indices(row: int, col: int, offset: int = 0, *, dtype: DType = dtypes.int64, device: Any = None) -> Tensor:
    return tril(ones(row, col, dtype=dtypes.bool_, device=device), offset).nonzero().t().to(dtype)


@operation
def triu_indices(row: int, col: int, offset: int = 0, *, dtype: DType = dtypes.int64, device: Any = None) -> Tensor:
    return triu(ones(row, col, dtype=dtypes.bool_, device=device), offset).nonzero().t().to(dtype)

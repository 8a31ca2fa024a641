"""Running totals and extremes along one axis, and the differences that undo a running sum."""

import operator
from collections.abc import Callable

from minidl.core import dtypes
from minidl.core.dtypes import DType, Number, compute_dtype
from minidl.core.errors import ShapeError
from minidl.ops.arguments import axis_of, require_rank
from minidl.ops.calling import operation
from minidl.ops.elementary import (
    along,
    broadcast,
    cast,
    copied,
    gathered,
    iota,
    like_copy_of,
    placed,
    reshaped,
    row_major,
    sliced,
)
from minidl.ops.joining import cat
from minidl.ops.reductions import accumulated
from minidl.ops.return_types import ValuesAndIndices
from minidl.tensor.declaration import Tensor

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "diff"]


def _scan(combine: Callable[[Tensor, Tensor], Tensor], identity: Number, values: Tensor, axis: int) -> Tensor:
    """A running total in log2(size) rounds: each combines an element with the one twice as far back as before."""
    size, reach = values.shape[axis] if values.ndim else 1, 1
    while reach < size:
        values = combine(values, placed(sliced(values, axis, 0, size - reach), axis, reach, size, identity))
        reach *= 2
    return values


def _cumulative(op: str, name: str, input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    input, dtype = accumulated(name, input, dtype)
    values = row_major(copied(input, compute_dtype(dtype)))
    return cast(_scan(getattr(operator, op), int(op == "mul"), values, axis_of(name, dim, input.ndim)), dtype)


@operation
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return _cumulative("add", "cumsum", input, dim, dtype)


@operation
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return _cumulative("mul", "cumprod", input, dim, dtype)


def _running_extreme(name: str, beats: str, input: Tensor, dim: int) -> ValuesAndIndices:
    axis, source = axis_of(name, dim, input.ndim), reshaped(input, input.shape or (1,))

    def winner(later: Tensor, earlier: Tensor) -> Tensor:
        challenger = gathered(source.detach(), axis, later)
        wins = getattr(challenger, beats)(gathered(source.detach(), axis, earlier)) | challenger.isnan()
        return later.where(wins, earlier)

    positions = copied(broadcast(along(iota(source.shape[axis], input._backend), axis, source.ndim), source.shape))
    indices = _scan(winner, 0, positions, axis)
    return ValuesAndIndices(reshaped(gathered(source, axis, indices), input.shape), reshaped(indices, input.shape))


@operation
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    return _running_extreme("cummax", "ge", input, dim)


@operation
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    return _running_extreme("cummin", "le", input, dim)


@operation
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    require_rank("diff", input, 1)
    if n < 0:
        raise ShapeError(f"diff: the order must not be negative, got {n}")
    axis = axis_of("diff", dim, input.ndim)
    parts = [part for part in (prepend, input, append) if part is not None] if n else [input]
    input = cat(parts, axis) if len(parts) > 1 else like_copy_of(input, cat(parts, axis))
    for _ in range(min(n, input.shape[axis])):
        later, earlier = (sliced(input, axis, start, input.shape[axis] - 1) for start in (1, 0))
        input = later ^ earlier if input.dtype is dtypes.bool_ else later - earlier
    return input

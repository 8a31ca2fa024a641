"""Sums, products, extremes and running totals."""

import builtins
import math
from collections.abc import Callable
from typing import Any

from minidl.core import dtypes
from minidl.core.dtypes import DType, Number, compute_dtype
from minidl.core.errors import ShapeError
from minidl.ops.arguments import Dims, axes_of, axis_of, check_dtype, integers, require_float, require_rank
from minidl.ops.calling import operation
from minidl.ops.elementary import (
    along,
    autocast_widens,
    broadcast,
    cast,
    copied,
    gathered,
    iota,
    placed,
    pointwise,
    reduced,
    reshaped,
    sliced,
    without,
)
from minidl.ops.joining import cat
from minidl.ops.promotion import floating
from minidl.ops.return_types import MinAndMax, ValuesAndIndices
from minidl.tensor import Tensor
from minidl.tracing import composite

__all__ = [
    "all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "count_nonzero", "cummax", "cummin", "cumprod",
    "cumsum", "diff", "logsumexp", "max", "mean", "min", "nanmean", "nansum", "prod", "sum",
]  # fmt: skip


class Reduction:
    """Which axes of a tensor a call reduces, and the shape of its result. A 0-d tensor counts as one of shape (1,)."""

    __slots__ = ("axes", "name", "shape", "source")

    def __init__(self, name: str, input: Tensor, dim: Dims, keepdim: bool) -> None:
        shape = input.shape
        if dim is None or (isinstance(dim, tuple | list) and not dim):
            axes = tuple(range(len(shape) or 1))
        else:
            axes = tuple(sorted(axes_of(name, dim, len(shape))))
        self.name, self.axes = name, axes
        self.source = input if shape else reshaped(input, (1,))
        self.shape = [1 if at in axes else size for at, size in enumerate(shape)] if keepdim else without(shape, axes)

    @property
    def count(self) -> int:
        return math.prod([self.source.shape[axis] for axis in self.axes])

    def finish(self, kept: Tensor) -> Tensor:
        return reshaped(kept, self.shape)

    def run(self, op: str, dtype: DType | None = None) -> Tensor:
        return reshaped(reduced(op, self.source, self.axes, dtype), self.shape)

    def nonempty(self) -> "Reduction":
        if not self.count:
            raise IndexError(f"{self.name}: cannot reduce the empty dims {self.axes} of {tuple(self.source.shape)}")
        return self


def _accumulated(name: str, input: Tensor, dtype: DType | None) -> tuple[Tensor, DType]:
    """The input and the result's dtype. The input is converted first only if that changes its values."""
    if dtype is None:
        return input, dtypes.float32 if autocast_widens(
            input
        ) else input.dtype if input.dtype.kind == "float" else dtypes.int64
    exact = dtypes.promote_types(input.dtype, check_dtype(name, dtype)) is dtype
    return input if exact else cast(input, dtype), dtype


@operation
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    input, dtype = _accumulated("sum", input, dtype)
    return (
        any(input, dim, keepdim) if dtype is dtypes.bool_ else Reduction("sum", input, dim, keepdim).run("sum", dtype)
    )


@operation
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    return sum(input.masked_fill(input.isnan(), 0), dim, keepdim, dtype=dtype)


def sum_to_size(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    shape = integers("sum_to_size", "size", sizes, size)
    padded = (1,) * (input.ndim - len(shape)) + shape
    axes = [axis for axis, pair in enumerate(zip(padded, input.shape, strict=False)) if pair[0] != pair[1]]
    if len(shape) > input.ndim or builtins.any(padded[axis] != 1 for axis in axes):
        raise ShapeError(f"sum_to_size: size {shape} does not expand to {tuple(input.shape)}")
    return reshaped(sum(input, axes) if axes else input, shape)


@operation
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    input, dtype = _accumulated("prod", input, dtype)
    reduction = Reduction("prod", input, dim, keepdim)
    return all(input, dim, keepdim) if dtype is dtypes.bool_ else reduction.run("prod", dtype)


@composite
def _mean(input: Tensor, dim: Dims, keepdim: bool, dtype: DType) -> Tensor:
    reduction = Reduction("mean", input, dim, keepdim)
    return pointwise("div", dtype, reduction.run("sum", compute_dtype(dtype)), reduction.count)


@operation
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    dtype = input.dtype if dtype is None else check_dtype("mean", dtype)
    require_float("mean", dtype)
    return _mean(input, dim, keepdim, dtype)


@operation
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    dtype = dtype or input.dtype
    require_float("nanmean", dtype)
    total = nansum(input, dim, keepdim, dtype=compute_dtype(dtype))
    return pointwise("div", dtype, total, sum(input == input, dim, keepdim))


@operation
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    return sum(cast(input, dtypes.bool_), dim)


def _logical(name: str, op: str, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    dtype = dtypes.uint8 if input.dtype is dtypes.uint8 else dtypes.bool_
    if isinstance(dim, tuple | list) and not dim:
        return cast(input != 0, dtype)
    reduction = Reduction(name, cast(input, dtypes.bool_), dim, keepdim)
    return (
        cast(reduction.run(op), dtype) if reduction.count else input.new_full(reduction.shape, op == "min", dtype=dtype)
    )


@operation
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _logical("any", "max", input, dim, keepdim)


@operation
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _logical("all", "min", input, dim, keepdim)


def _extreme(op: str, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    reduction = Reduction(op, input, dim, keepdim)
    return (reduction if dim is None or dim == () else reduction.nonempty()).run(op)


@operation
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _extreme("max", input, dim, keepdim)


@operation
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _extreme("min", input, dim, keepdim)


@operation
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinAndMax:
    return MinAndMax(amin(input, dim, keepdim), amax(input, dim, keepdim))


def _position(op: str, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is not None:
        return Reduction(op, input.detach(), axis_of(op, dim, input.ndim), keepdim).nonempty().run(op)
    return reshaped(_position(op, input.flatten(), 0, True), (1,) * input.ndim if keepdim else ())


@operation
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position("argmax", input, dim, keepdim)


@operation
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position("argmin", input, dim, keepdim)


def _max_or_min(op: str, input: Tensor, dim: Any, keepdim: bool, other: Tensor | None) -> Any:
    if isinstance(dim, Tensor) or other is not None:
        return getattr(input, f"{op}imum")(dim if other is None else other)
    if dim is None:
        return _extreme(op, input, None, keepdim)
    reduction = Reduction(op, input, axis_of(op, dim, input.ndim), keepdim).nonempty()
    indices = reduced(f"arg{op}", reduction.source, reduction.axes)
    values = gathered(reduction.source, reduction.axes[0], indices)
    return ValuesAndIndices(reduction.finish(values), reduction.finish(indices))


@operation
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The largest element; with `dim`, the values and indices along it; with a second tensor, `maximum`."""
    return _max_or_min("max", input, dim, keepdim, other)


@operation
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The smallest element; with `dim`, the values and indices along it; with a second tensor, `minimum`."""
    return _max_or_min("min", input, dim, keepdim, other)


@composite
def _logsumexp(input: Tensor, dim: Dims, keepdim: bool, dtype: DType) -> Tensor:
    reduction = Reduction("logsumexp", cast(input, compute_dtype(dtype)), dim, keepdim)
    if not reduction.count:
        return pointwise("log", dtype, reduction.run("sum"))
    largest = reduced("max", reduction.source.detach(), reduction.axes)
    largest = largest.masked_fill(largest.isinf(), 0)
    total = reduced("sum", (reduction.source - largest).exp(), reduction.axes)
    return reduction.finish(pointwise("add", dtype, total.log(), largest))


@operation
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    return _logsumexp(input, dim, keepdim, dtypes.float32 if autocast_widens(input) else floating(input.dtype))


def _scan(combine: Callable[[Tensor, Tensor], Tensor], identity: Number, values: Tensor, axis: int) -> Tensor:
    """A running total in log2(size) rounds: each combines an element with the one twice as far back as before."""
    size, reach = values.shape[axis] if values.ndim else 1, 1
    while reach < size:
        values = combine(values, placed(sliced(values, axis, 0, size - reach), axis, reach, size, identity))
        reach *= 2
    return values


def _cumulative(op: str, name: str, input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    input, dtype = _accumulated(name, input, dtype)
    values = copied(input, compute_dtype(dtype))
    return cast(_scan(getattr(Tensor, op), int(op == "mul"), values, axis_of(name, dim, input.ndim)), dtype)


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
    input = cat([part for part in (prepend, input, append) if part is not None] if n else [input], axis)
    for _ in range(builtins.min(n, input.shape[axis])):
        later, earlier = (sliced(input, axis, start, input.shape[axis] - 1) for start in (1, 0))
        input = later ^ earlier if input.dtype is dtypes.bool_ else later - earlier
    return input

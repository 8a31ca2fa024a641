"""Sums, products and extremes over some axes."""

import builtins
import math
from typing import Any

from minidl.core import dtypes
from minidl.core.dtypes import DType, compute_dtype
from minidl.core.errors import ShapeError
from minidl.ops.arguments import Dims, as_dtype, axes_of, axis_of, integers, require_float
from minidl.ops.calling import operation
from minidl.ops.elementary import (
    autocast_widens,
    cast,
    gathered,
    pointwise,
    reduced,
    reshaped,
    without,
)
from minidl.ops.promotion import floating
from minidl.ops.return_types import MinAndMax, ValuesAndIndices
from minidl.tensor.declaration import Tensor
from minidl.tracing.composites.composite import composite

__all__ = [
    "all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "count_nonzero", "logsumexp", "max", "mean", "min",
    "nanmean", "nansum", "prod", "sum",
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


def accumulated(name: str, input: Tensor, dtype: DType | None) -> tuple[Tensor, DType]:
    """The input and the result's dtype. The input is converted first only if that changes its values."""
    if dtype is not None:
        dtype = as_dtype(name, dtype)
        return input if dtypes.promote_types(input.dtype, dtype) is dtype else cast(input, dtype), dtype
    if input.dtype.kind != "float":
        return input, dtypes.int64
    return input, dtypes.float32 if autocast_widens(input) else input.dtype


@operation
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    input, dtype = accumulated("sum", input, dtype)
    if dtype is dtypes.bool_:
        return any(input, dim, keepdim)
    return Reduction("sum", input, dim, keepdim).run("sum", dtype)


@operation
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    return sum(input.masked_fill(input.isnan(), 0), dim, keepdim, dtype=dtype)


def sum_to_size(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    shape = integers("sum_to_size", "size", sizes, size)
    padded = (1,) * (input.ndim - len(shape)) + shape
    axes = [axis for axis, pair in enumerate(zip(padded, input.shape, strict=False)) if pair[0] != pair[1]]
    if len(shape) > input.ndim or builtins.any(padded[axis] != 1 for axis in axes):
        raise ShapeError(f"sum_to_size: size {shape} does not expand to {tuple(input.shape)}")
    if axes or not shape:
        return reshaped(sum(input, axes), shape)
    return input if len(shape) == input.ndim else reshaped(input, shape)._lazy_copy()


@operation
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    input, dtype = accumulated("prod", input, dtype)
    reduction = Reduction("prod", input, dim, keepdim)
    return all(input, dim, keepdim) if dtype is dtypes.bool_ else reduction.run("prod", dtype)


@composite
def _mean(input: Tensor, dim: Dims, keepdim: bool, dtype: DType) -> Tensor:
    reduction = Reduction("mean", input, dim, keepdim)
    return pointwise("div", dtype, reduction.run("sum", compute_dtype(dtype)), reduction.count)


@operation
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    dtype = input.dtype if dtype is None else as_dtype("mean", dtype)
    require_float("mean", dtype)
    return _mean(input, dim, keepdim, dtype)


@operation
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    dtype = as_dtype("nanmean", dtype or input.dtype)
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
    if not reduction.count:
        return input.new_full(reduction.shape, op == "min", dtype=dtype)
    return cast(reduction.run(op), dtype)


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

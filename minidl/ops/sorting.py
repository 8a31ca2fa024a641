"""Sorting, and what is built on it: ranks, searches, distinct values and counts."""

import math
from typing import Any

from minidl.core import dtypes
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.primitives import Sort
from minidl.ops.arguments import Operand, as_integer, as_operand, axis_of, require_float, require_rank
from minidl.ops.calling import operation
from minidl.ops.creation import as_tensor, tensor
from minidl.ops.elementary import (
    along,
    cast,
    copied,
    filled,
    gathered,
    iota,
    like_copy_of,
    reduced,
    reshaped,
    row_major,
    sliced,
)
from minidl.ops.joining import cat
from minidl.ops.reductions import Reduction
from minidl.ops.return_types import ValuesAndIndices
from minidl.tensor.declaration import Tensor
from minidl.tensor.dispatch import apply

__all__ = [
    "argsort", "bincount", "bucketize", "histc", "isin", "kthvalue", "median", "mode", "quantile", "searchsorted",
    "sort", "topk", "unique", "unique_consecutive",
]  # fmt: skip


def _order(source: Tensor, axis: int, descending: bool = False) -> Tensor:
    return apply(Sort(axis, bool(descending)), source.detach())[0]


@operation
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    """Always stable."""
    axis = axis_of("argsort", dim, input.ndim)
    return like_copy_of(input, reshaped(_order(reshaped(input, input.shape or (1,)), axis, descending), input.shape))


@operation
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> ValuesAndIndices:
    """Always stable. NaN is the largest value."""
    indices = argsort(input, dim, descending)
    return ValuesAndIndices(like_copy_of(input, input.gather(dim, indices)), indices)


@operation
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices:
    """Always sorted. Of equal values the first comes first."""
    axis, k = axis_of("topk", dim, input.ndim), as_integer("topk", "k", k)
    source = reshaped(input, input.shape or (1,))
    if not 0 <= k <= source.shape[axis]:
        raise ShapeError(f"topk: selected index k out of range: must be in [0, {source.shape[axis]}], got {k}")
    if not input.ndim:
        return sort(input)
    if k == 1 and largest:
        indices = reduced("argmax", source.detach(), (axis,))
    else:
        indices = copied(sliced(_order(source, axis, largest), axis, 0, k))
    return ValuesAndIndices(gathered(source, axis, indices), indices)


def _chosen(reduction: Reduction, indices: Tensor) -> ValuesAndIndices:
    values = gathered(reduction.source, reduction.axes[0], indices)
    return ValuesAndIndices(reduction.finish(values), reduction.finish(indices))


@operation
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    axis = axis_of("kthvalue", dim, input.ndim)
    reduction = Reduction("kthvalue", input, axis, keepdim).nonempty()
    if not 1 <= k <= reduction.count:
        raise ShapeError(f"kthvalue: k must be in [1, {reduction.count}], got {k}")
    return _chosen(reduction, copied(sliced(_order(reduction.source, axis), axis, k - 1, 1)))


@operation
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two middle values, or NaN if there is one. With `dim`, also its index."""
    if dim is None:
        if not input.numel():
            return input.new_full((), math.nan)
        value = median(input.detach().flatten(), 0).values
        ties = (input == value) | input.isnan()
        if not input.requires_grad:
            return value
        # Equal values share the gradient. The sum is exactly zero, and only carries it.
        carrier = (input - input.detach()).where(ties & input.isfinite(), 0)
        return value + cast(carrier.sum() / ties.sum(), input.dtype)
    axis = axis_of("median", dim, input.ndim)
    reduction = Reduction("median", input, axis, keepdim).nonempty()
    middle = sliced(_order(reduction.source, axis), axis, (reduction.count - 1) // 2, 1)
    nans = reduction.source.isnan()
    return _chosen(reduction, reduced("argmax", nans, (axis,)).where(reduced("max", nans, (axis,)), middle))


@operation
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The smallest of the most frequent values, and its last position."""
    axis = axis_of("mode", dim, input.ndim)
    reduction = Reduction("mode", input, axis, keepdim).nonempty()
    values, order = sort(reduction.source.detach(), axis)
    positions = along(iota(reduction.count, input._backend), axis, values.ndim)
    run_starts = positions.where(values != values.roll(1, axis), 0).cummax(axis).values
    return _chosen(reduction, gathered(order, axis, reduced("argmax", positions - run_starts, (axis,))))


@operation
def quantile(
    input: Tensor, q: Operand, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    require_float("quantile", input.dtype)
    roundings = {"linear": "floor", "midpoint": "floor", "lower": "floor", "higher": "ceil", "nearest": "round"}
    if interpolation not in roundings:
        raise RuntimeError(f"quantile: interpolation must be one of {list(roundings)}, got {interpolation!r}")
    levels = as_tensor(q, dtypes.compute_dtype(input.dtype), input._backend)
    require_rank("quantile's q", levels, 0, 1)
    in_range = ((levels >= 0) & (levels <= 1)).all() if isinstance(q, Tensor) else 0 <= q <= 1
    if not in_range or not input.numel():
        raise ShapeError(f"quantile: needs q in [0, 1] and some elements, got {q} and shape {tuple(input.shape)}")
    reduction = Reduction("quantile", input, dim, keepdim)
    values = sort(input.flatten() if dim is None else reduction.source.movedim(dim, -1)).values
    last = reduction.count - 1
    ranks = (levels.flatten() * last).masked_fill(values[..., -1:].isnan(), last)
    below = getattr(ranks, roundings[interpolation])()
    result = values.gather(-1, cast(below, dtypes.int64))
    if interpolation in ("linear", "midpoint"):
        above = values.gather(-1, cast(ranks.ceil(), dtypes.int64))
        result = result.lerp(above, ranks - below if interpolation == "linear" else 0.5)
    return reshaped(result.movedim(-1, 0), (*levels.shape, *reduction.shape))


@operation
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search for every value at once."""
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(f"searchsorted: side must be 'left' or 'right' and agree with right={right}, got {side!r}")
    require_rank("searchsorted", sorted_sequence, 1)
    table = sorted_sequence.detach() if sorter is None else sorted_sequence.detach().gather(-1, sorter)
    input = as_operand("searchsorted", input)
    wanted = input.detach() if isinstance(input, Tensor) else tensor(input, device=table._backend)
    values = wanted.flatten() if table.ndim == 1 else wanted
    if values.ndim != table.ndim or values.shape[:-1] != table.shape[:-1]:
        raise ShapeError(f"searchsorted: {table.shape} must be 1-D, or match {wanted.shape} but for the last axis")
    size, found = table.shape[-1], values.new_zeros(values.shape, dtype=dtypes.int64)
    for bit in reversed(range(size.bit_length())):
        further = found + (1 << bit)
        entry = gathered(table, table.ndim - 1, further.clamp_max(size) - 1)
        too_far = entry > values if right or side == "right" else entry >= values
        found = found.where(too_far | (further > size), further)
    return row_major(reshaped(cast(found, dtypes.int32 if out_int32 else dtypes.int64), wanted.shape))


@operation
def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    require_rank("bucketize's boundaries", boundaries, 1, 1)
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@operation
def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    backend = next((x._backend for x in (elements, test_elements) if isinstance(x, Tensor)), None)
    wanted, table = as_tensor(elements, device=backend), sort(as_tensor(test_elements, device=backend).flatten()).values
    if not table.numel():
        return wanted.new_full(wanted.shape, invert, dtype=dtypes.bool_)
    table = table.where(table == table, table[0]).sort().values if table.dtype.kind == "float" else table
    nearest = table.take(searchsorted(table, wanted).clamp_max(table.numel() - 1))
    return (nearest == wanted) ^ invert


def _runs(items: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For the runs of equal items along axis 0: where each starts, the run of each item, and each one's length."""
    count, backend = items.shape[0], items._backend
    rows = reshaped(items, (count, math.prod(items.shape[1:])))
    starts_run = (rows != rows.roll(1, 0)).any(1) | (iota(count, backend) == 0)
    (starts,) = cast(starts_run, dtypes.bool_).nonzero(as_tuple=True)
    return starts, starts_run.cumsum(0) - 1, cat([starts, filled((1,), count, dtypes.int64, backend)]).diff()


def _distinct(input: Tensor, dim: int | None, ordered: bool, return_inverse: bool, return_counts: bool) -> Any:
    items = input.detach().flatten() if dim is None else input.detach().movedim(dim, 0)
    order = iota(items.shape[0], input._backend)
    if ordered:  # stable sorts from the last column to the first give the dictionary order
        for column in reversed(reshaped(items, (items.shape[0], math.prod(items.shape[1:]))).unbind(1)):
            order = order[argsort(column[order])]
    starts, runs, counts = _runs(items[order])
    results = [items[order[starts]].movedim(0, dim or 0)]
    if return_inverse:
        results.append(reshaped(runs.scatter(0, order, runs), input.shape if dim is None else runs.shape))
    if return_counts:
        results.append(counts)
    return tuple(results) if len(results) > 1 else results[0]


@operation
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Always sorted."""
    return _distinct(input, dim, True, return_inverse, return_counts)


@operation
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    return _distinct(input, dim, False, return_inverse, return_counts)


@operation
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if input.dtype.kind != "integer":
        raise DTypeError(f"bincount: takes an integer tensor, got {input.dtype.name}")
    least, most = map(int, input.aminmax()) if input.numel() else (0, -1)
    if input.ndim != 1 or least < 0 or minlength < 0 or (weights is not None and weights.shape != input.shape):
        raise ShapeError(
            f"bincount: takes a vector of numbers from 0 up, weights of its shape and minlength >= 0, "
            f"got shape {tuple(input.shape)}, a least value of {least} and minlength {minlength}"
        )
    if weights is None or not input.numel():
        weights = filled(tuple(input.shape), 1, dtypes.int64, input._backend)
    elif weights.dtype is not dtypes.float32:
        weights = cast(weights, dtypes.float64)
    return weights.new_zeros(max(most + 1, minlength)).index_add(0, cast(input, dtypes.int64), weights.detach())


@operation
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    values = input.detach().flatten()
    if min == max and values.numel():
        min, max = map(float, values.aminmax())
    if min == max:
        min, max = min - 1, max + 1
    if bins < 1 or not -math.inf < min < max < math.inf:
        raise ShapeError(f"histc: needs bins >= 1 and a finite range, got {bins} bins on [{min}, {max}]")
    values = values if values.dtype in (dtypes.float32, dtypes.float64) else cast(values, dtypes.float64)
    inside = (values >= min) & (values <= max)
    index = cast(((values - min) * bins / (max - min)).where(inside, 0), dtypes.int64).clamp_max(bins - 1)
    return cast(index.new_zeros(bins).index_add(0, index, cast(inside, dtypes.int64)), input.dtype)

"""Joining, repeating and reordering. The results are new memory, but for those of `unfold`."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from minidl.core import dtypes
from minidl.core.errors import ShapeError
from minidl.core.primitives import Concat, Slice
from minidl.core.primitives.base import with_size
from minidl.core.spec import check_shape
from minidl.ops.arguments import Dims, as_integer, axes_of, axis_of, integers, require_rank, tensor_list
from minidl.ops.calling import operation
from minidl.ops.elementary import (
    along,
    broadcast,
    cast,
    copied,
    gathered,
    iota,
    like_copy_of,
    reshaped,
    row_major,
    sliced,
)
from minidl.ops.views import atleast_1d, atleast_2d, atleast_3d, meshgrid
from minidl.tensor import view_rules
from minidl.tensor.declaration import Tensor
from minidl.tensor.dispatch import apply
from minidl.tensor.strides import of_concat, of_reshape, unless_row_major

__all__ = [
    "cartesian_prod", "cat", "column_stack", "concat", "concatenate", "dstack", "flip", "fliplr", "flipud", "hstack",
    "repeat_interleave", "roll", "rot90", "row_stack", "stack", "tile", "vstack",
]  # fmt: skip


@operation
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = tensor_list("cat", tensors)
    dtype = reduce(dtypes.promote_types, [part.dtype for part in parts])
    for part in parts:
        require_rank("cat", part, 1)
    # `tensor([])` joins anything, so that a loop can start from it.
    parts = [cast(part, dtype) for part in parts if part.shape != (0,)] or [cast(parts[0], dtype)]
    if parts[0].shape == (0,):
        return copied(parts[0])
    (result,) = apply(Concat(axis_of("cat", dim, parts[0].ndim)), *parts)
    return result if len(parts) == len(tensors) else row_major(result)


@operation
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = tensor_list("stack", tensors)
    shape = tuple(parts[0].shape)
    for position, part in enumerate(parts):
        if part.shape != shape:
            raise ShapeError(
                f"stack: expects each tensor to be equal size, got {shape} at entry 0 "
                f"and {tuple(part.shape)} at entry {position}"
            )
    axis = axis_of("stack", dim, len(shape) + 1)
    axes = (*range(axis), ~axis, *range(axis, len(shape)))
    result = cat([part._take_view(view_rules.regrouped, axes) for part in parts], axis)
    if axis == len(shape):
        return result
    # PyTorch joins them as they are, and then splits the axis.
    joined = with_size(shape, axis, shape[axis] * len(parts))
    strides = of_concat(joined, [part._layout[:2] for part in parts]) if parts[0]._strides else None
    strides = strides and of_reshape(joined, strides, result._spec.shape)
    return result._restride(strides and unless_row_major(result._spec.shape, strides))


@operation
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    parts = atleast_1d(tensor_list("hstack", tensors))
    return cat(parts, min(parts[0].ndim - 1, 1))


@operation
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(atleast_2d(tensor_list("vstack", tensors)))


@operation
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(atleast_3d(tensor_list("dstack", tensors)), 2)


@operation
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([along(part, 0, 2) if part.ndim < 2 else part for part in tensor_list("column_stack", tensors)], 1)


def cartesian_prod(*tensors: Tensor) -> Tensor:
    grids = [grid.flatten() for grid in meshgrid(*tensors)]
    return grids[0] if len(grids) == 1 else stack(grids, 1)


def repeated(input: Tensor, counts: Sequence[int], each_element: bool) -> Tensor:
    """Puts a broadcast axis before each repeated axis, or after it to repeat element by element."""
    spread: list[int] = []
    grown: list[int] = []
    for size, count in zip(input.shape, counts, strict=True):
        if count == 1 or size == 1:
            spread.append(size)
            grown.append(size * count)
        else:
            spread += [size, 1] if each_element else [1, size]
            grown += [size, count] if each_element else [count, size]
    shape = [size * count for size, count in zip(input.shape, counts, strict=True)]
    return reshaped(row_major(copied(broadcast(reshaped(input, spread), grown))), shape)


def repeat(input: Tensor, *sizes: Any, repeats: Any = None) -> Tensor:
    counts = check_shape("repeat", integers("repeat", "repeats", sizes, repeats))
    if len(counts) < input.ndim:
        raise ShapeError(f"repeat: needs a count for each axis of {tuple(input.shape)}, got {counts}")
    return repeated(reshaped(input, (1,) * (len(counts) - input.ndim) + tuple(input.shape)), counts, False)


@operation
def tile(input: Tensor, *sizes: Any, dims: Any = None) -> Tensor:
    counts = integers("tile", "dims", sizes, dims)
    return repeat(input, (1,) * (input.ndim - len(counts)) + counts)


def _sources_of_repeats(repeats: Tensor, total: int) -> Tensor:
    """Output j copies element i, where i runs have ended by j."""
    ends = repeats.cumsum(0)
    return ends.new_zeros(total + 1).index_add(0, ends, ends.new_ones(ends.shape)).cumsum(0)[:total]


@operation
def repeat_interleave(
    input: Tensor, repeats: int | Tensor | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    if repeats is None:
        input, repeats = cast(iota(input.numel(), input._backend), input.dtype), input
    if dim is None or not input.ndim:
        input = input.flatten()
    axis = axis_of("repeat_interleave", dim or 0, input.ndim)
    size = input.shape[axis]
    if not isinstance(repeats, Tensor) or repeats.numel() == 1:
        count = as_integer("repeat_interleave", "repeats", repeats)
        least, total = count, count * size
    elif repeats.shape == (size,) and repeats.dtype.kind == "integer":
        least, total = (int(repeats.min()), int(repeats.sum())) if size else (0, 0)
    else:
        raise ShapeError(f"repeat_interleave: repeats must be 1 or {size} integers, got shape {tuple(repeats.shape)}")
    if least < 0 or output_size not in (None, total):
        raise ShapeError(f"repeat_interleave: repeats must not be negative and must sum to output_size, got {repeats}")
    if isinstance(repeats, Tensor) and repeats.numel() != 1:
        index = _sources_of_repeats(repeats, total)
        return gathered(input, axis, along(index, axis, input.ndim))
    return repeated(input, [count if at == axis else 1 for at in range(input.ndim)], True)


@operation
def flip(input: Tensor, *axes: Any, dims: Any = None) -> Tensor:
    shape = input._spec.shape
    flipped = axes_of("flip", integers("flip", "dims", axes, dims), len(shape))
    start = tuple(max(size - 1, 0) if axis in flipped else 0 for axis, size in enumerate(shape))
    step = tuple(-1 if axis in flipped else 1 for axis in range(len(shape)))
    return like_copy_of(input, copied(apply(Slice(start, step, shape), input)[0]))


@operation
def flipud(input: Tensor) -> Tensor:
    require_rank("flipud", input, 1)
    return flip(input, 0)


@operation
def fliplr(input: Tensor) -> Tensor:
    require_rank("fliplr", input, 2)
    return flip(input, 1)


@operation
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    require_rank("rot90", input, 2)
    if len(dims) != 2:
        raise ShapeError(f"rot90: dims must name two axes, got {dims}")
    first, second = axes_of("rot90", dims, input.ndim)
    turned = flip(input, [(), (second,), (first, second), (first,)][k % 4])
    return turned.transpose(first, second) if k % 2 else turned if k % 4 else row_major(turned)


def _rolled(input: Tensor, shifts: list[tuple[int, int]]) -> Tensor:
    """Each block is a view of the input, so that a compiled roll copies it once."""
    if not shifts:
        return input
    (axis, shift), size = shifts[-1], input.shape[shifts[-1][0]]
    cut = -shift % (size or 1)
    parts = sliced(input, axis, cut, size - cut), sliced(input, axis, 0, cut)
    return cat([_rolled(part, shifts[:-1]) for part in parts], axis)


@operation
def roll(input: Tensor, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
    if dims is None or dims in ((), []):
        return reshaped(roll(input.flatten(), shifts, 0), input.shape)
    shifts, dims = integers("roll", "shifts", (shifts,)), integers("roll", "dims", (dims,))
    if len(shifts) != len(dims):
        raise ShapeError(f"roll: shifts {shifts} and dims {dims} must have the same length")
    require_rank("roll", input, 1)
    totals: dict[int, int] = {}
    for shift, dim in zip(shifts, dims, strict=True):
        axis = axis_of("roll", dim, input.ndim)
        totals[axis] = totals.get(axis, 0) + shift
    return _rolled(input, list(totals.items()))


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of the sliding windows along one axis. Each window lies along a new last axis."""
    axis = axis_of("unfold", dimension, input.ndim)
    size, step = integers("unfold", "size and step", (size, step))
    if not input.ndim:
        return unfold(reshaped(input, (1,)), 0, size, step)[0]
    if not 0 <= size <= input.shape[axis] or step < 1:
        raise ShapeError(f"unfold: needs a size up to {input.shape[axis]} and a positive step, got {size} and {step}")
    return input._take_view(view_rules.windows, axis, size, step).movedim(axis + 1, -1)


concat = concatenate = cat
row_stack = vstack

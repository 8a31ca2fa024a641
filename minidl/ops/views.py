"""Other shapes for the same elements. The results share memory with their input."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from minidl.core import spec
from minidl.core.dtypes import DType
from minidl.core.errors import ShapeError
from minidl.core.primitives import Broadcast, Permute
from minidl.core.spec import Shape
from minidl.ops.arguments import Dims, as_integer, axes_of, axis_of, integers, require_rank, tensor_list
from minidl.ops.calling import operation, require_tensor
from minidl.ops.elementary import along, broadcast, sliced, without
from minidl.tensor import view_rules
from minidl.tensor.declaration import Tensor
from minidl.tensor.dispatch import apply
from minidl.tensor.size import Size

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_shapes", "broadcast_tensors", "broadcast_to", "chunk",
    "flatten", "meshgrid", "moveaxis", "movedim", "narrow", "permute", "ravel", "reshape", "select", "split",
    "split_with_sizes", "squeeze", "swapaxes", "swapdims", "t", "tensor_split", "transpose", "unbind", "unflatten",
    "unsqueeze",
]  # fmt: skip


def _view(input: Tensor, shape: Shape) -> Tensor:
    return input._take_view(view_rules.reshaped, shape)


def _regrouped(input: Tensor, axes: Sequence[int]) -> Tensor:
    return input._take_view(view_rules.regrouped, tuple(axes))


def _true_view(input: Tensor, shape: Shape) -> Tensor:
    """Beyond what PyTorch allows, this takes what it would allow if the tensor's memory were row-major."""
    result = _view(input, shape)
    if result._storage is not input._storage:
        raise ShapeError(
            f"view: size {shape} is not compatible with the input's size {tuple(input.shape)} and stride "
            f"{input.stride()}; use reshape, which copies where it must"
        )
    return result


def _inferred(name: str, shape: Shape, count: int) -> Shape:
    if -1 not in shape:
        return shape
    known = -math.prod(shape)
    if shape.count(-1) > 1 or known <= 0 or count % known:
        raise ShapeError(
            f"{name}: shape {shape} is invalid for {count} elements; one size may be -1, if the rest divide"
        )
    return tuple([count // known if size == -1 else size for size in shape])


@operation
def reshape(input: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    return input._reshape(_inferred("reshape", integers("reshape", "shape", sizes, shape), input.numel()))


def view(input: Tensor, *sizes: Any, size: Any = None, dtype: DType | None = None) -> Tensor:
    if len(sizes) == 1 and isinstance(sizes[0], DType):
        dtype = sizes[0]
    if dtype is None:
        return _true_view(input, _inferred("view", integers("view", "size", sizes, size), input.numel()))
    if dtype is not input.dtype:
        raise NotImplementedError(f"view: reading {input.dtype.name} bits as {dtype.name} is not supported")
    return _regrouped(input, range(input.ndim))


def view_as(input: Tensor, other: Tensor) -> Tensor:
    return _true_view(input, tuple(other.shape))


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    return input._reshape(tuple(other.shape))


@operation
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = input._spec.shape
    start, end = axis_of("flatten", start_dim, len(shape)), axis_of("flatten", end_dim, len(shape)) + 1
    if start >= end:
        raise ShapeError(f"flatten: start_dim {start_dim} cannot come after end_dim {end_dim}")
    if shape and end - start == 1:
        return input
    return input._reshape((*shape[:start], math.prod(shape[start:end]), *shape[end:]))


@operation
def ravel(input: Tensor) -> Tensor:
    return _view(input.contiguous(), (input.numel(),))


@operation
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    require_rank("unflatten", input, 1)
    shape, axis = input._spec.shape, axis_of("unflatten", dim, input.ndim)
    sizes = _inferred("unflatten", integers("unflatten", "sizes", (sizes,)), shape[axis])
    if not sizes or math.prod(sizes) != shape[axis]:
        raise ShapeError(f"unflatten: sizes {sizes} must multiply to {shape[axis]}, the size of dim {dim}")
    return _view(input, (*shape[:axis], *sizes, *shape[axis + 1 :]))


@operation
def squeeze(input: Tensor, *dims: Any, dim: Dims = None) -> Tensor:
    shape = input.shape
    every = not dims and dim is None
    axes = range(len(shape)) if every else axes_of("squeeze", integers("squeeze", "dim", dims, dim), len(shape))
    return _regrouped(input, [axis for axis, size in enumerate(shape) if size != 1 or axis not in axes])


@operation
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    rank = len(input._spec.shape)
    axis = axis_of("unsqueeze", dim, rank + 1)
    return _regrouped(input, (*range(axis), ~axis, *range(axis, rank)))


@operation
def permute(input: Tensor, *order: Any, dims: Any = None) -> Tensor:
    return apply(Permute(axes_of("permute", integers("permute", "dims", order, dims), input.ndim)), input)[0]


@operation
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    rank = input.ndim
    first, second = axis_of("transpose", dim0, rank), axis_of("transpose", dim1, rank)
    order = tuple([second if axis == first else first if axis == second else axis for axis in range(rank)])
    return apply(Permute(order), input)[0]


@operation
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    return transpose(input, axis0, axis1)


@operation
def t(input: Tensor) -> Tensor:
    require_rank("t", input, 0, 2)
    return transpose(input, 0, -1)


@operation
def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    rank = input.ndim
    sources, destinations = axes_of("movedim", source, rank), axes_of("movedim", destination, rank)
    if len(sources) != len(destinations):
        raise ShapeError(f"movedim: source {source} and destination {destination} must have the same number of dims")
    moved, others = dict(zip(destinations, sources, strict=True)), iter(without(range(rank), sources))
    return apply(Permute(tuple(moved[axis] if axis in moved else next(others) for axis in range(rank))), input)[0]


def expand(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    shape = integers("expand", "size", sizes, size)
    if -1 in shape and len(shape) >= input.ndim:
        old = (-1,) * (len(shape) - input.ndim) + tuple(input.shape)
        shape = tuple([kept if new == -1 else new for new, kept in zip(shape, old, strict=True)])
    return apply(Broadcast(shape), input)[0]


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    return apply(Broadcast(tuple(other.shape)), input)[0]


@operation
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    return expand(input, size)


def broadcast_shapes(*shapes: int | Sequence[int]) -> Size:
    name = "broadcast_shapes"
    return Size(spec.broadcast_shapes(name, *[spec.check_shape(name, integers(name, "a shape", (s,))) for s in shapes]))


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = spec.broadcast_shapes("broadcast_tensors", *[tuple(tensor.shape) for tensor in tensors])
    return tuple(broadcast(tensor, shape) for tensor in tensors)


def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    vectors = tensor_list("meshgrid", tensors[0] if tensors and isinstance(tensors[0], list | tuple) else tensors)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f"meshgrid: indexing must be 'ij' or 'xy', got {indexing!r}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    for vector in vectors:
        require_rank("meshgrid", vector, 0, 1)
    return broadcast_tensors(*[along(vector, axis, len(axes)) for vector, axis in zip(vectors, axes, strict=True)])


def _at_least(name: str, shapes: Sequence[Sequence[int]], tensors: Any) -> Any:
    """`shapes[rank]` is what a tensor of too low a rank becomes, as the axes of `view_rules.regrouped`."""
    single = len(tensors) == 1 and isinstance(tensors[0], Tensor)
    if len(tensors) == 1 and isinstance(tensors[0], list | tuple):
        tensors = tensors[0]
    results = []
    for tensor in tensors:
        require_tensor(name, "tensors", tensor)
        results.append(_regrouped(tensor, shapes[tensor.ndim]) if tensor.ndim < len(shapes) else tensor)
    return results[0] if single else tuple(results)


def atleast_1d(*tensors: Any) -> Any:
    return _at_least("atleast_1d", [(~0,)], tensors)


def atleast_2d(*tensors: Any) -> Any:
    return _at_least("atleast_2d", [(~0, ~0), (~0, 0)], tensors)


def atleast_3d(*tensors: Any) -> Any:
    return _at_least("atleast_3d", [(~0, ~0, ~0), (~0, 0, ~1), (0, 1, ~2)], tensors)


def _axis_and_size(name: str, input: Tensor, dim: int) -> tuple[int, int]:
    require_rank(name, input, 1)
    axis = axis_of(name, dim, input.ndim)
    return axis, input.shape[axis]


@operation
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    axis, size = _axis_and_size("narrow", input, dim)
    start, length = integers("narrow", "start and length", (start, length))
    if not -size <= start <= size:
        raise IndexError(f"narrow: start must be in [{-size}, {size}], got {start}")
    start += size if start < 0 else 0
    if not 0 <= length <= size - start:
        raise ShapeError(f"narrow: start {start} and length {length} leave dim {dim}, of size {size}")
    return sliced(input, axis, start, length)


@operation
def select(input: Tensor, dim: int, index: int) -> Tensor:
    return input[(slice(None),) * axis_of("select", dim, input.ndim) + (as_integer("select", "index", index),)]


@operation
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    if not input.ndim:
        raise IndexError(f"unbind: dim {dim} was given, but the tensor has no dimensions")
    axis = axis_of("unbind", dim, input.ndim)
    others = without(range(input.ndim), (axis,))
    return tuple(_regrouped(sliced(input, axis, index, 1), others) for index in range(input.shape[axis]))


@operation
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    axis, size = _axis_and_size("split", input, dim)
    lengths = integers("split", "sizes", (split_sizes,))
    if sum(lengths) != size or min(lengths, default=0) < 0:
        raise ShapeError(f"split: sizes {lengths} must not be negative, and must sum to {size}, the size of dim {dim}")
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(sliced(input, axis, start, length) for start, length in zip(starts, lengths, strict=False))


@operation
def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    if isinstance(split_size_or_sections, Sequence):
        return split_with_sizes(tensor, split_size_or_sections, dim)
    length, size = as_integer("split", "the size", split_size_or_sections), _axis_and_size("split", tensor, dim)[1]
    if length < (1 if size else 0):
        raise ShapeError(f"split: the size must be positive, got {length}")
    return split_with_sizes(tensor, [min(length, size - at) for at in range(0, size, length or 1)] or [0], dim)


@operation
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    size = _axis_and_size("chunk", input, dim)[1]
    if chunks < 1:
        raise ShapeError(f"chunk: chunks must be positive, got {chunks}")
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


@operation
def tensor_split(input: Tensor, indices_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    axis, size = _axis_and_size("tensor_split", input, dim)
    cuts = indices_or_sections.tolist() if isinstance(indices_or_sections, Tensor) else indices_or_sections
    if isinstance(cuts, Sequence):
        return tuple(input[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise([0, *cuts, size]))
    if cuts < 1:
        raise ShapeError(f"tensor_split: the number of sections must be positive, got {cuts}")
    return split_with_sizes(input, [size // cuts + (part < size % cuts) for part in range(cuts)], dim)


moveaxis = movedim
swapdims = transpose

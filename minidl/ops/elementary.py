"""One primitive each, on arguments that the caller has already checked."""

from collections.abc import Sequence
from functools import cache

from minidl.core import dtypes
from minidl.core.backend import Backend
from minidl.core.dtypes import DType, Number
from minidl.core.primitives import Broadcast, Gather, Iota, Pad, Permute, Pointwise, Reduce, Slice
from minidl.core.primitives.base import with_size
from minidl.core.spec import Shape
from minidl.ops.arguments import Operand
from minidl.tensor import view_rules
from minidl.tensor.autocast import autocast_dtype
from minidl.tensor.declaration import Tensor
from minidl.tensor.dispatch import apply
from minidl.tensor.formats import contiguous_format, memory_format
from minidl.tensor.strides import in_format, of_pointwise, suggested_format

_pointwise = cache(Pointwise)


def pointwise(op: str, dtype: DType, *operands: Operand) -> Tensor:
    return apply(_pointwise(op, dtype), *operands)[0]


def cast(source: Tensor, dtype: DType) -> Tensor:
    """`source` itself if it has that dtype."""
    return source if source._spec.dtype is dtype else apply(_pointwise("cast", dtype), source)[0]


def copied(source: Tensor, dtype: DType | None = None) -> Tensor:
    return apply(_pointwise("cast", dtype or source.dtype), source)[0]


def format_of(source: Tensor) -> memory_format:
    return suggested_format(source._spec.shape, source._strides)


# Where the primitives that make up a function leave other strides than PyTorch's, these set them on its new result.


def row_major(result: Tensor) -> Tensor:
    return result._restride(None)


def like_copy_of(source: Tensor, result: Tensor) -> Tensor:
    return result._restride(source._strides_of_copy())


def in_format_of(result: Tensor, *sources: Tensor) -> Tensor:
    """Marks a new result as channels-last if a source is so, and else as row-major."""
    for source in sources:
        if source._strides is not None and (format := format_of(source)) is not contiguous_format:
            return result._restride(in_format(result._spec.shape, format))
    return result._restride(None)


def like_pointwise(result: Tensor, *operands: Operand | None) -> Tensor:
    for operand in operands:
        if isinstance(operand, Tensor) and (operand._view or operand._storage).strides is not None:
            layouts = [operand._layout[:2] for operand in operands if isinstance(operand, Tensor)]
            return result._restride(of_pointwise(result._spec.shape, *layouts))
    return result


def widened(source: Tensor) -> Tensor:
    """`source` in the dtype that its arithmetic is carried out in."""
    return cast(source, dtypes.compute_dtype(source.dtype))


def autocast_widens(source: Tensor) -> bool:
    """Whether autocast gives a float32 result here. On a GPU it does for sums, powers, logarithms and the like."""
    return (
        source.dtype.itemsize == 2
        and source.dtype.kind == "float"
        and source._backend.device_type != "cpu"
        and autocast_dtype(source) is not None
    )


def filled(shape: Shape, value: Number, dtype: DType, backend: Backend) -> Tensor:
    """A read-only constant that takes one element of memory."""
    return broadcast(apply(_pointwise("cast", dtype), value, backend=backend)[0], shape)


def iota(size: int, backend: Backend) -> Tensor:
    return apply(Iota(size), backend=backend)[0]


def reshaped(source: Tensor, shape: Sequence[int]) -> Tensor:
    """For operands and new results: it may be a view where PyTorch's `reshape` would copy."""
    shape = tuple(shape)
    return source if source._spec.shape == shape else source._take_view(view_rules.reshaped, shape)


def broadcast(source: Tensor, shape: Sequence[int]) -> Tensor:
    shape = tuple(shape)
    return source if source._spec.shape == shape else apply(Broadcast(shape), source)[0]


def permuted(source: Tensor, order: Sequence[int]) -> Tensor:
    return source if list(order) == sorted(order) else apply(Permute(tuple(order)), source)[0]


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """The elements of `vector`, laid along one axis of `rank`."""
    return reshaped(vector, with_size((1,) * rank, axis, vector.numel()))


def _region(shape: Shape, axis: int, start: int, count: int, step: int) -> Slice:
    rank = len(shape)
    starts = with_size((0,) * rank, axis, start if count else 0)
    return Slice(starts, with_size((1,) * rank, axis, step), with_size(shape, axis, count))


def sliced(source: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
    return apply(_region(source._spec.shape, axis, start, count, step), source)[0]


def placed(source: Tensor, axis: int, start: int, size: int, value: Number = 0, step: int = 1) -> Tensor:
    """The transpose of `sliced`: `axis` grows to `size`, with `value` around the elements of `source`."""
    shape = with_size(source._spec.shape, axis, size)
    return apply(Pad(_region(shape, axis, start, source.shape[axis], step), shape, value), source)[0]


def gathered(source: Tensor, axis: int, index: Tensor, in_range: bool = False) -> Tensor:
    return apply(Gather(axis, in_range), source, index)[0]


def reduced(op: str, source: Tensor, axes: tuple[int, ...], dtype: DType | None = None) -> Tensor:
    """The reduced axes stay, with size 1."""
    return apply(Reduce(op, axes, dtype or source.dtype), source)[0]


def without(shape: Sequence[int], axes: Sequence[int]) -> Shape:
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])

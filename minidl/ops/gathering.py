"""Reading and writing at positions that a tensor gives."""

import math
from typing import Any, Literal

from minidl.core import dtypes
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.primitives import Nonzero, Scatter, Slice
from minidl.core.primitives.base import with_size
from minidl.core.spec import Shape, broadcast_shapes
from minidl.ops.arguments import Operand, as_operand, axis_of
from minidl.ops.calling import operation
from minidl.ops.elementary import along, broadcast, cast, copied, filled, gathered, like_copy_of, reshaped, row_major
from minidl.ops.indexing import flat_index
from minidl.ops.joining import stack
from minidl.ops.promotion import stored
from minidl.ops.views import broadcast_tensors
from minidl.tensor.declaration import Tensor
from minidl.tensor.dispatch import apply

__all__ = [
    "argwhere", "gather", "index_add", "index_copy", "index_fill", "index_select", "masked_scatter", "masked_select",
    "nonzero", "scatter", "scatter_add", "scatter_reduce", "take", "take_along_dim", "unravel_index",
]  # fmt: skip


def _index(name: str, index: Tensor) -> Tensor:
    if index.dtype is not dtypes.int64 and index.dtype is not dtypes.int32 and index.numel():
        raise DTypeError(f"{name}: the index must be int64 or int32, got {index.dtype.name}")
    return cast(_with_an_axis(index), dtypes.int64)


def _with_an_axis(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim else reshaped(tensor, (1,))


def _corner(name: str, label: str, tensor: Tensor, shape: Shape) -> Tensor:
    """The leading part of `tensor` that an index of that shape covers."""
    if tensor.shape == shape:
        return tensor
    if tensor.ndim != len(shape) or any(size > limit for size, limit in zip(shape, tensor.shape, strict=True)):
        raise ShapeError(
            f"{name}: the index covers {shape}, but must have the rank of {label} {tensor.shape} and be no larger"
        )
    return apply(Slice((0,) * len(shape), (1,) * len(shape), shape), tensor)[0]


def _covered(name: str, input: Tensor, dim: int, index: Tensor) -> tuple[Tensor, int]:
    input = _with_an_axis(input)
    axis = axis_of(name, dim, input.ndim)
    shape = with_size(tuple(index.shape), axis, input.shape[axis]) if index.ndim == input.ndim else tuple(index.shape)
    return _corner(name, "input", input, shape), axis


@operation
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if sparse_grad:
        raise NotImplementedError("gather: sparse gradients are not supported")
    positions = _index("gather", index)
    if not index.numel():
        return reshaped(input.flatten()[:0], index.shape).clone()
    return reshaped(gathered(*_covered("gather", input, dim, positions), positions), index.shape)


@operation
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return take(input, indices.flatten())
    if indices.ndim != input.ndim:
        raise ShapeError(f"take_along_dim: input {input.shape} and indices {indices.shape} must have the same rank")
    axis = axis_of("take_along_dim", dim, input.ndim)
    positions, input = _index("take_along_dim", indices), _with_an_axis(input)
    shape = broadcast_shapes("take_along_dim", *[with_size(tuple(part.shape), axis, 1) for part in (input, positions)])
    source = broadcast(input, with_size(shape, axis, input.shape[axis]))
    result = gathered(source, axis, flat_index((positions,), (input.shape[axis],)))
    return result if indices.ndim else reshaped(result, ())


@operation
def take(input: Tensor, index: Tensor) -> Tensor:
    return reshaped(input.flatten()[_index("take", index)], index.shape)


def _index_vector(name: str, input: Tensor, dim: int, index: Tensor) -> tuple[Tensor, int, Tensor]:
    positions, source = _index(name, index), _with_an_axis(input)
    if positions.ndim > 1:
        raise IndexError(f"{name}: the index must be a vector, got shape {tuple(index.shape)}")
    axis = axis_of(name, dim, source.ndim)
    return source, axis, along(positions, axis, source.ndim)


@operation
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    result = gathered(*_index_vector("index_select", input, dim, index))
    return result if input.ndim else reshaped(result, ())


def _put(base: Tensor, axis: int, index: Tensor, values: Tensor, mode: Literal["set", "add"]) -> Tensor:
    if mode == "add" and base.dtype is dtypes.bool_:
        return _put(cast(base, dtypes.int64), axis, index, cast(values, dtypes.int64), mode) != 0
    return apply(Scatter(axis, mode), base, index, values)[0]


def _scatter(name: str, input: Tensor, dim: int, index: Tensor, src: Any, mode: Literal["set", "add"]) -> Tensor:
    index, src = _index(name, index), as_operand(name, src)
    if not index.numel():
        return row_major(copied(input))
    if isinstance(src, Tensor):
        values = _corner(name, "src", _with_an_axis(src), tuple(index.shape))
    else:
        values = filled(tuple(index.shape), stored(name, src, input.dtype), input.dtype, input._backend)
    base, axis = _covered(name, input, dim, index)
    updated = _put(base, axis, index, values, mode)
    if base.numel() == input.numel():
        return reshaped(updated, input.shape)
    result = row_major(copied(input))
    _corner(name, "input", result, tuple(base.shape))._assign(updated)
    return result


@operation
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: str | None = None,
) -> Tensor:
    if reduce not in (None, "add"):
        raise NotImplementedError(f"scatter: reduce may be None or 'add', got {reduce!r}")
    return _scatter("scatter", input, dim, index, value if src is None else src, "add" if reduce else "set")


@operation
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter("scatter_add", input, dim, index, src, "add")


def _scatter_extreme(input: Tensor, dim: int, index: Tensor, src: Tensor, largest: bool, kept: Tensor) -> Tensor:
    """Scatters in sorted order, so that the extreme is written last. `kept` marks the cells of `input` that compete."""
    order = src.argsort(dim, descending=not largest)
    best = scatter(input.detach(), dim, gather(index, dim, order), gather(src.detach(), dim, order))
    best = (best.maximum if largest else best.minimum)(input.detach()).where(kept, best)
    if not (input.requires_grad or src.requires_grad):
        return best
    # Equal winners share the gradient. Each term below is exactly zero, and only carries it.
    own, scattered = kept & (input == best), src == gather(best, dim, index)
    terms = [(x - x.detach()).where(wins & x.isfinite(), 0) for x, wins in ((input, own), (src, scattered))]
    winners = scatter_add(own.long(), dim, index, scattered.long())
    return best + scatter_add(terms[0], dim, index, terms[1]) / winners.clamp_min(1)


@operation
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce not in ("sum", "mean", "amax", "amin"):
        raise NotImplementedError(f"scatter_reduce: reduce may be 'sum', 'mean', 'amax' or 'amin', got {reduce!r}")
    index = _index("scatter_reduce", index)
    src = _corner("scatter_reduce", "src", _with_an_axis(src), tuple(index.shape))
    counts = scatter(input.new_zeros(input.shape, dtype=dtypes.int64), dim, index, 1, reduce="add")
    kept = (counts == 0) | include_self
    if reduce in ("amax", "amin"):
        return _scatter_extreme(input, dim, index, src, reduce == "amax", kept)
    total = scatter_add(input.masked_fill(~kept, 0), dim, index, src)
    if reduce == "sum":
        return total
    return cast(total.div(counts + kept, rounding_mode=None if total.is_floating_point() else "floor"), input.dtype)


@operation
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Operand = 1) -> Tensor:
    values = _with_an_axis(source if alpha == 1 else source * alpha)
    return reshaped(_put(*_index_vector("index_add", input, dim, index), values, "add"), input.shape)


@operation
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return reshaped(_put(*_index_vector("index_copy", input, dim, index), _with_an_axis(source), "set"), input.shape)


@operation
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    source, axis, positions = _index_vector("index_fill", input, dim, index)
    size, backend = source.shape[axis], input._backend
    unmarked = along(filled((size,), False, dtypes.bool_, backend), axis, source.ndim)
    marks = filled(tuple(positions.shape), True, dtypes.bool_, backend)
    mask = _put(unmarked, axis, flat_index((positions,), (size,)), marks, "set")
    return like_copy_of(input, reshaped(source.masked_fill(mask, value), input.shape))


def _require_mask(name: str, mask: Tensor) -> None:
    if mask.dtype is not dtypes.bool_:
        raise DTypeError(f"{name}: the mask must be bool, got {mask.dtype.name}")


@operation
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    _require_mask("masked_select", mask)
    input, mask = broadcast_tensors(input, mask)
    return input[mask]


@operation
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    _require_mask("masked_scatter", mask)
    input, mask = broadcast_tensors(input, mask)
    positions = _true_positions(mask)
    values = _corner("masked_scatter", "source", source.flatten(), tuple(positions.shape))
    return reshaped(_put(input.flatten(), 0, positions, values, "set"), input.shape)


def _true_positions(input: Tensor) -> Tensor:
    mask = cast(input, dtypes.bool_).flatten()
    return apply(Nonzero(mask.sum()._only_value("an operation whose shape depends on values")), mask)[0]


def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    if len(sizes) == 1:
        return (indices % max(sizes[0], 1),)
    return tuple(indices // max(math.prod(sizes[axis + 1 :]), 1) % max(size, 1) for axis, size in enumerate(sizes))


@operation
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """Waits for the device, since the result's shape depends on the values."""
    positions = _true_positions(input)
    coordinates = unravel_index(positions, input.shape) if input.ndim > 1 else (positions,)
    if as_tuple:
        return coordinates
    if input.ndim > 1:
        return stack(coordinates, 1)._restride((1, max(positions.numel(), 1)))  # a column for each axis
    return along(positions, 0, 2) if input.ndim else positions.new_zeros(positions.numel(), 0)


@operation
def argwhere(input: Tensor) -> Tensor:
    return nonzero(input)

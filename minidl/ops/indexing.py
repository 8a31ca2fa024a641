"""`x[key]` and `x[key] = value`.

A key is read in two steps. Integers, slices, `None` and `...` make a view. Tensors, lists and masks then pick from that
view: their axes are merged into one, so that a single Gather or Scatter serves any number of them.
"""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from minidl.core import dtypes
from minidl.core.errors import ShapeError
from minidl.core.primitives import Scatter
from minidl.core.spec import Shape, broadcast_shapes
from minidl.ops.arguments import as_operand
from minidl.ops.calling import operation
from minidl.ops.creation import tensor
from minidl.ops.elementary import along, broadcast, cast, filled, gathered, permuted, pointwise, reshaped, without
from minidl.ops.promotion import stored
from minidl.tensor import view_rules
from minidl.tensor.declaration import Tensor
from minidl.tensor.dispatch import apply
from minidl.tracing.composites.composite import composite
from minidl.tracing.declarations import has_values

__all__ = ["index_put", "index_put_"]

Picks = dict[int, Tensor]  # an index tensor, or a mask, by the first axis of the view that it reads


def _read_item(item: Any, source: Tensor) -> Any:
    """One item of a key as None, Ellipsis, a slice, an int, or an int64 or bool tensor on the source's backend."""
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if isinstance(item, np.integer):
        return int(item)
    if isinstance(item, bool | np.bool_ | list | tuple | range | np.ndarray):
        empty = isinstance(item, list | tuple | range) and not np.size(item)
        item = tensor(item, dtype=dtypes.int64 if empty else None, device=source._backend)
    if not isinstance(item, Tensor):
        if hasattr(item, "__index__"):
            return operator.index(item)
        raise IndexError(
            f"only integers, slices, ..., None and integer or bool tensors are valid indices, got {item!r}"
        )
    if item.dtype.kind == "float":
        raise IndexError(f"tensors used as indices must be integer or bool tensors, got {item.dtype.name}")
    is_mask = item.dtype in (dtypes.bool_, dtypes.uint8)
    if not item.ndim and not is_mask and has_values():
        return operator.index(item._only_value("indexing by a 0-d tensor"))
    if item._backend.device_type == "cpu":  # as in PyTorch, a host index may address a tensor anywhere
        item = item.to(source._backend)
    return cast(item, dtypes.bool_ if is_mask else dtypes.int64)


def _axes_read(item: Any) -> int:
    if isinstance(item, Tensor):
        return item.ndim if item.dtype is dtypes.bool_ else 1
    return 0 if item is None or item is Ellipsis else 1


def _read_key(source: Tensor, key: Any) -> list[Any]:
    """The key's items, with slices in place of the ellipsis and of the axes left unnamed."""
    if isinstance(key, list) and len(key) < 32 and any(_makes_a_tuple(item) for item in key):
        key = tuple(key)
    items = [_read_item(item, source) for item in key] if isinstance(key, tuple) else [_read_item(key, source)]
    spare = source.ndim - sum(map(_axes_read, items))
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {source.ndim}")
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * spare
    return items


def _makes_a_tuple(item: Any) -> bool:
    """PyTorch reads a short list that holds one of these as a tuple of indices."""
    return item is None or item is Ellipsis or isinstance(item, slice | list | tuple | Tensor | np.ndarray)


def _split_key(source: Tensor, key: Any) -> tuple[Tensor, Picks]:
    sizes = source._spec.shape
    starts, steps, counts = [0] * len(sizes), [1] * len(sizes), list(sizes)
    kept: list[int] = []  # for each axis of the view, the source's, or ~axis for a new one in front of that
    picks: Picks = {}
    axis = 0
    for item in _read_key(source, key):
        if item is None:
            kept.append(~axis)
        elif type(item) is int:
            if not -sizes[axis] <= item < sizes[axis]:
                raise IndexError(f"index {item} is out of bounds for dimension {axis} with size {sizes[axis]}")
            starts[axis], counts[axis] = item % sizes[axis], 1
            axis += 1
        elif type(item) is slice:
            start, stop, step = item.indices(sizes[axis])
            if step < 0:
                raise ValueError(f"slice step must be greater than zero, got {step}; use flip to reverse an axis")
            counts[axis] = count = len(range(start, stop, step))
            starts[axis], steps[axis] = start if count else 0, step
            kept.append(axis)
            axis += 1
        else:
            covered = sizes[axis : axis + _axes_read(item)]
            if item.dtype is dtypes.bool_ and item.shape != covered:
                raise IndexError(f"the mask's shape {tuple(item.shape)} does not match {sizes} from dimension {axis}")
            picks[len(kept)] = item if covered else reshaped(item, (1,))
            kept += range(axis, axis + len(covered)) or (~axis,)
            axis += len(covered)
    if picks and tuple(counts) == sizes and kept == list(range(len(sizes))):
        return source, picks
    return source._take_view(view_rules.selected, tuple(starts), tuple(steps), tuple(counts), tuple(kept)), picks


@composite
def flat_index(indices: tuple[Tensor, ...], sizes: Shape) -> Tensor:
    """Row-major positions. Negative indices count from the end, and one out of range stays out of range."""
    wrapped = [
        (index + size).where((index < 0) & (index >= -size), index) for index, size in zip(indices, sizes, strict=True)
    ]
    flat = wrapped[0]
    if len(wrapped) == 1:
        return flat
    valid = (flat >= 0) & (flat < sizes[0])
    for index, size in zip(wrapped[1:], sizes[1:], strict=True):
        flat, valid = flat * size + index, valid & (index >= 0) & (index < size)
    return flat.where(valid, math.prod(sizes))


class Picked(NamedTuple):
    """A view with its indexed axes side by side from `axis`, and the positions to read once those are merged."""

    source: Tensor
    merged: Shape
    axis: int
    positions: Tensor
    result: Shape


def _pick(view: Tensor, picks: Picks) -> Picked:
    axes: list[int] = []
    indices, sizes = [], []
    for first, item in picks.items():
        covered = range(first, first + _axes_read(item))
        axes += covered
        indices.append(item.flatten().nonzero().flatten() if item.dtype is dtypes.bool_ else item)
        sizes.append(math.prod(view.shape[axis] for axis in covered))
    try:
        picked = broadcast_shapes("index", *[tuple(index.shape) for index in indices])
    except ShapeError:
        shapes = ", ".join(str(tuple(index.shape)) for index in indices)
        raise IndexError(f"indexing tensors could not be broadcast together with shapes {shapes}") from None
    if math.prod(picked) and not math.prod(sizes):
        raise IndexError(f"an index is out of bounds for a dimension of size 0 in {tuple(view.shape)}")
    axis = axes[0]
    if axes[-1] - axis >= len(axes):  # indices that are apart put their result first
        view, axis = permuted(view, [*axes, *without(range(view.ndim), axes)]), 0
    before, after = tuple(view.shape[:axis]), tuple(view.shape[axis + len(axes) :])
    index = along(flat_index(tuple(indices), tuple(sizes)), axis, len(before) + 1 + len(after))
    return Picked(view, (*before, math.prod(sizes), *after), axis, index, (*before, *picked, *after))


def getitem(source: Tensor, key: Any) -> Tensor:
    view, picks = _split_key(source, key)
    if not picks:
        return view
    picked = _pick(view, picks)
    return reshaped(gathered(reshaped(picked.source, picked.merged), picked.axis, picked.positions), picked.result)


def _value_for(target: Tensor, value: Any) -> Tensor:
    if isinstance(value, list | tuple | np.ndarray):
        return tensor(value, dtype=target.dtype, device=target._backend)
    value = as_operand("index assignment", value)
    if not isinstance(value, Tensor):
        return filled((), stored("index assignment", value, target.dtype), target.dtype, target._backend)
    return cast(value.to(target._backend), target.dtype)


def _fitted(value: Tensor, shape: Shape) -> Tensor:
    """Broadcasts a value to be assigned, which may have extra leading axes of size 1."""
    extra = value.ndim - len(shape)
    if extra > 0 and math.prod(value.shape[:extra]) == 1:
        value = reshaped(value, value.shape[extra:])
    return broadcast(value, shape)


def setitem(target: Tensor, key: Any, value: Any, accumulate: bool = False) -> None:
    view, picks = _split_key(target, key)
    value = _value_for(target, value)
    if not picks:
        value = _fitted(value, tuple(view.shape))
        view._assign(view + value if accumulate else value)
        return
    first, mask = next(iter(picks.items()))
    if len(picks) == 1 and mask.dtype is dtypes.bool_ and value.numel() == 1 and not accumulate:
        # No need to count the mask, so this form can be compiled.
        mask = reshaped(mask, (*mask.shape, *[1] * (view.ndim - first - mask.ndim)))
        view._assign(pointwise("where", view.dtype, mask, reshaped(value, ()), view))
        return
    source, merged, axis, index, result = _pick(view, picks)
    values = reshaped(_fitted(value, result), (*merged[:axis], index.numel(), *merged[axis + 1 :]))
    updated = apply(Scatter(axis, "add" if accumulate else "set"), reshaped(source, merged), index, values)[0]
    source._assign(reshaped(updated, source.shape))


def index_put_(input: Tensor, indices: tuple[Tensor, ...], values: Tensor, accumulate: bool = False) -> Tensor:
    setitem(input, tuple(indices), values, accumulate)
    return input


@operation
def index_put(input: Tensor, indices: tuple[Tensor, ...], values: Tensor, accumulate: bool = False) -> Tensor:
    return index_put_(input.clone(), indices, values, accumulate)

"""Views that are given by their strides in the memory that PyTorch would have."""

import math
from collections.abc import Sequence

from minidl.core.errors import ShapeError
from minidl.core.spec import check_shape
from minidl.ops.arguments import as_integer, integers
from minidl.ops.calling import operation
from minidl.tensor import view_rules
from minidl.tensor.declaration import Tensor
from minidl.tensor.strides import is_dense, memory_order

__all__ = ["as_strided"]


def storage_offset(input: Tensor) -> int:
    return input._layout.offset


@operation
def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """Index i of the result is element `storage_offset + sum(i * stride)` of the input's memory."""
    shape, strides = integers("as_strided", "size", (size,)), integers("as_strided", "stride", (stride,))
    own = input._layout
    start = own.offset if storage_offset is None else as_integer("as_strided", "storage_offset", storage_offset)
    if len(check_shape("as_strided", shape)) != len(strides) or min((start, *strides)) < 0:
        raise ShapeError(
            f"as_strided: needs a stride for each size, and nothing negative, got size {shape}, stride {strides} "
            f"and storage_offset {start}"
        )
    last = start + sum((count - 1) * step for count, step in zip(shape, strides, strict=True))
    # The result may reach beyond the input, so it is a view of the nearest tensor that holds all that it reaches.
    for source in (input, input._root(), input._storage.tensor(counter=input._counter)):
        sizes, steps, first, origin = source._layout
        holds = 0 in shape or first <= start <= last < first + math.prod(sizes)
        alike = origin is not None and origin == own.origin and source.requires_grad >= input.requires_grad
        if holds and alike and is_dense(sizes, steps):
            flat = source.permute(memory_order(steps))._take_view(view_rules.reshaped, (math.prod(sizes),))
            return flat._take_view(view_rules.strided, 0 if 0 in shape else start - first, shape, strides)
    raise ShapeError(
        f"as_strided: size {shape}, stride {strides} and storage_offset {start} leave the memory of the input, which "
        f"has shape {own.shape}, stride {own.strides} and storage_offset {own.offset}"
    )

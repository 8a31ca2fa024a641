"""Copies, conversions, fills, and the `new_*` methods."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from minidl.core.dtypes import DType
from minidl.core.errors import ShapeError
from minidl.core.spec import check_shape
from minidl.ops.arguments import Operand, as_operand, integers
from minidl.ops.calling import operation
from minidl.ops.elementary import broadcast, cast, copied, filled, format_of, permuted, placed, sliced
from minidl.ops.promotion import stored
from minidl.tensor import formats
from minidl.tensor.declaration import Tensor
from minidl.tensor.formats import contiguous_format, preserve_format
from minidl.tensor.strides import checked_format, in_format, memory_order

__all__ = [
    "clone", "conj", "detach", "expand_copy", "fill", "fill_", "is_complex", "is_floating_point", "numel", "real",
    "zero_",
]  # fmt: skip


@operation
def clone(input: Tensor, *, memory_format: formats.memory_format | None = None) -> Tensor:
    strides = (input._view or input._storage).strides
    if strides is not None or memory_format is not None:
        strides = input._strides_of_copy(checked_format("clone", memory_format, preserve_format, input.ndim))
    # A part is copied at once, since a lazy copy would keep the whole alive.
    return input._lazy_copy(strides) if input.numel() == input._storage.spec.size else copied(input)._restride(strides)


def contiguous(input: Tensor, memory_format: formats.memory_format | None = None) -> Tensor:
    """Moves no data. Where PyTorch would copy, a later write to the result or the input leaves the other as it was."""
    if memory_format is None:
        return input if input.is_contiguous() else input._lazy_copy()
    format = checked_format("contiguous", memory_format, contiguous_format, input.ndim)
    return input if input.is_contiguous(format) else input._lazy_copy(in_format(input._spec.shape, format))


def copy_(input: Tensor, other: Operand, non_blocking: bool = False) -> Tensor:
    other = as_operand("copy_", other)
    if not isinstance(other, Tensor):
        return fill_(input, other)
    if other._backend is not input._backend:
        if non_blocking and input._receives(other):
            return input
        other = other.to(input._backend, non_blocking=non_blocking)
    input._assign(broadcast(cast(other, input.dtype), input._spec.shape))
    return input


def fill_(input: Tensor, value: Operand) -> Tensor:
    value = as_operand("fill_", value)
    if not isinstance(value, Tensor):
        value = filled((), stored("fill_", value, input.dtype), input.dtype, input._backend)
    elif value.ndim:
        raise ShapeError(f"fill_: value must be a number or a 0-d tensor, got shape {tuple(value.shape)}")
    target = input
    if input._view is not None and input._view.overlaps:  # the one write that an expanded tensor takes
        for axis, stride in enumerate(input.stride()):
            target = target if stride else sliced(target, axis, 0, 1)
    copy_(target, value)
    return input


@operation
def fill(input: Tensor, value: Operand) -> Tensor:
    return fill_(clone(input), value)


@operation
def expand_copy(input: Tensor, size: Sequence[int]) -> Tensor:
    return clone(input.expand(size), memory_format=contiguous_format)


@operation
def conj(input: Tensor) -> Tensor:
    """The tensor itself, since none is complex."""
    return input


@operation
def real(input: Tensor) -> Tensor:
    """The tensor itself, since none is complex."""
    return input


def zero_(input: Tensor) -> Tensor:
    return fill_(input, 0)


def resize_(input: Tensor, *sizes: Any, size: Any = None, memory_format: formats.memory_format | None = None) -> Tensor:
    """Keeps the elements that come first in memory. A tensor that grows gets new memory, with zeros after them."""
    shape = check_shape("resize_", integers("resize_", "size", sizes, size))
    strides = in_format(shape, checked_format("resize_", memory_format, contiguous_format, len(shape)))
    if input.shape == shape and (memory_format in (None, preserve_format) or strides == input._strides):
        return input
    if input.requires_grad:
        raise RuntimeError("resize_: cannot resize a tensor that requires grad; use reshape")
    count, flat = math.prod(shape), permuted(input, memory_order(input.stride())).flatten()
    flat = flat[:count] if count <= len(flat) else placed(flat, 0, 0, count)
    order = range(len(shape)) if strides is None else (0, *range(2, len(shape)), 1)
    input.data = permuted(flat.reshape([shape[axis] for axis in order]), list(map(order.index, range(len(shape)))))
    return input


def resize_as_(input: Tensor, the_template: Tensor, memory_format: formats.memory_format | None = None) -> Tensor:
    format = format_of(the_template) if memory_format is preserve_format else memory_format
    return resize_(input, the_template.shape, memory_format=format)


def converter(dtype: DType) -> Callable[..., Tensor]:
    """Makes a method such as `float`."""

    def convert(input: Tensor, memory_format: formats.memory_format | None = None) -> Tensor:
        return input._converted(dtype.name, input._cast(dtype), memory_format)

    return convert


def type_as(input: Tensor, other: Tensor) -> Tensor:
    return input.to(other)


def like_self(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes a method such as `new_zeros`, whose dtype and device default to the tensor's own."""

    def create(input: Tensor, *args: Any, dtype: DType | None = None, device: Any = None, **options: Any) -> Tensor:
        return factory(
            *args, dtype=dtype or input.dtype, device=input._backend if device is None else device, **options
        )

    create.__name__ = create.__qualname__ = f"new_{factory.__name__}"
    return create


def get_device(input: Tensor) -> int:
    """The card's number, or -1 for a tensor on the host."""
    return -1 if input.is_cpu else input.device.index or 0


@operation
def numel(input: Tensor) -> int:
    return input.numel()


@operation
def detach(input: Tensor) -> Tensor:
    return input.detach()


@operation
def is_floating_point(input: Tensor) -> bool:
    return input.is_floating_point()


@operation
def is_complex(input: Tensor) -> bool:
    """There are no complex dtypes. Optimizers and checkpoint code written for PyTorch ask all the same."""
    return False

"""Copies, conversions, fills, and the `new_*` methods."""

import math
from collections.abc import Callable
from typing import Any

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.errors import ShapeError
from minidl.core.spec import check_shape
from minidl.ops.arguments import Operand, as_operand, check_dtype, integers
from minidl.ops.calling import operation
from minidl.ops.creation import as_tensor, zeros
from minidl.ops.elementary import broadcast, cast, copied, filled, placed
from minidl.ops.promotion import stored
from minidl.tensor import Size, Tensor

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor", "HalfTensor",
    "IntTensor", "LongTensor", "ShortTensor", "clone", "detach", "fill_", "is_complex", "is_floating_point", "numel",
    "zero_",
]  # fmt: skip

_TYPE_NAMES = {
    dtypes.float64: "DoubleTensor",
    dtypes.float32: "FloatTensor",
    dtypes.float16: "HalfTensor",
    dtypes.bfloat16: "BFloat16Tensor",
    dtypes.int64: "LongTensor",
    dtypes.int32: "IntTensor",
    dtypes.int16: "ShortTensor",
    dtypes.int8: "CharTensor",
    dtypes.uint8: "ByteTensor",
    dtypes.bool_: "BoolTensor",
}


@operation
def clone(input: Tensor, *, memory_format: object = None) -> Tensor:
    # A part is copied at once, since a lazy copy would keep the whole alive.
    return input._lazy_copy() if input.numel() == input._storage.spec.size else copied(input)


def contiguous(input: Tensor, memory_format: object = None) -> Tensor:
    """Moves no data. Where PyTorch would copy, a later write to the result or the input leaves the other as it was."""
    return input if input.is_contiguous() else input._lazy_copy()


def copy_(input: Tensor, other: Operand, non_blocking: bool = False) -> Tensor:
    other = as_operand("copy_", other)
    if not isinstance(other, Tensor):
        return fill_(input, other)
    if other._backend is not input._backend:
        other = other.to(input._backend)
    input._assign(broadcast(cast(other, input.dtype), input._spec.shape))
    return input


def fill_(input: Tensor, value: Operand) -> Tensor:
    value = as_operand("fill_", value)
    if not isinstance(value, Tensor):
        value = filled((), stored("fill_", value, input.dtype), input.dtype, input._backend)
    elif value.ndim:
        raise ShapeError(f"fill_: value must be a number or a 0-d tensor, got shape {tuple(value.shape)}")
    return copy_(input, value)


def zero_(input: Tensor) -> Tensor:
    return fill_(input, 0)


def resize_(input: Tensor, *sizes: Any, size: Any = None, memory_format: object = None) -> Tensor:
    """Keeps the leading elements. A tensor that grows gets new memory, with zeros after them."""
    shape = check_shape("resize_", integers("resize_", "size", sizes, size))
    if input.shape == shape:
        return input
    if input.requires_grad:
        raise RuntimeError("resize_: cannot resize a tensor that requires grad; use reshape")
    count, flat = math.prod(shape), input.flatten()
    input.data = (flat[:count] if count <= len(flat) else placed(flat, 0, 0, count)).reshape(shape)
    return input


def resize_as_(input: Tensor, the_template: Tensor, memory_format: object = None) -> Tensor:
    return resize_(input, the_template.shape)


def converter(dtype: DType) -> Callable[..., Tensor]:
    """Makes a method such as `float`."""

    def convert(input: Tensor, memory_format: object = None) -> Tensor:
        return input._cast(dtype)

    return convert


def type_as(input: Tensor, other: Tensor) -> Tensor:
    return input.to(other)


class TensorType(type):
    """The class of `FloatTensor` and its kin, which name a dtype and a place and make tensors of them."""

    dtype: DType
    device: str | None

    def __call__(cls, *data: Any, device: Any = None) -> Tensor:
        device = cls.device if device is None else device
        if len(data) == 1 and not isinstance(data[0], int | Size):
            return as_tensor(data[0], cls.dtype, device)
        return zeros(*data or (0,), dtype=cls.dtype, device=device)

    def __instancecheck__(cls, instance: object) -> bool:
        return (
            isinstance(instance, Tensor) and instance.dtype is cls.dtype and cls.device in (None, instance.device.type)
        )


def tensor_type(dtype: DType, device: str | None = None) -> TensorType:
    return TensorType(_TYPE_NAMES[dtype], (), {"dtype": dtype, "device": device, "__module__": "minidl"})


DoubleTensor = tensor_type(dtypes.float64)
FloatTensor = tensor_type(dtypes.float32)
HalfTensor = tensor_type(dtypes.float16)
BFloat16Tensor = tensor_type(dtypes.bfloat16)
LongTensor = tensor_type(dtypes.int64)
IntTensor = tensor_type(dtypes.int32)
ShortTensor = tensor_type(dtypes.int16)
CharTensor = tensor_type(dtypes.int8)
ByteTensor = tensor_type(dtypes.uint8)
BoolTensor = tensor_type(dtypes.bool_)


def type_(input: Tensor, dtype: DType | TensorType | str | None = None, non_blocking: bool = False) -> Any:
    """The tensor in that type, or with no argument its type's name, such as "minidl.cuda.FloatTensor"."""
    if dtype is None:
        return f"minidl.{'cuda.' if input.is_cuda else ''}{_TYPE_NAMES[input.dtype]}"
    if isinstance(dtype, str):
        *packages, name = dtype.split(".")
        named = [candidate for candidate, known in _TYPE_NAMES.items() if known == name]
        if not named:
            raise ValueError(f"type: {dtype!r} must end in one of {', '.join(_TYPE_NAMES.values())}")
        dtype = tensor_type(named[0], "cuda" if "cuda" in packages else None)
    return dtype(input) if isinstance(dtype, TensorType) else cast(input, check_dtype("type", dtype))


def like_self(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes a method such as `new_zeros`, whose dtype and device default to the tensor's own."""

    def create(input: Tensor, *args: Any, dtype: DType | None = None, device: Any = None, **options: Any) -> Tensor:
        return factory(
            *args, dtype=dtype or input.dtype, device=input._backend if device is None else device, **options
        )

    create.__name__ = create.__qualname__ = f"new_{factory.__name__}"
    return create


def new(input: Tensor, *data: Any, device: Any = None) -> Tensor:
    return tensor_type(input.dtype)(*data, device=input._backend if device is None else device)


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

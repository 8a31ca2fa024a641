"""`FloatTensor` and its kin: PyTorch's older way to name a dtype and a place, and to make tensors of them."""

from numbers import Integral
from typing import Any

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.registry import current_backend
from minidl.ops.arguments import as_dtype
from minidl.ops.creation import as_tensor, zeros
from minidl.ops.elementary import cast
from minidl.tensor.declaration import Tensor
from minidl.tensor.size import Size

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor", "HalfTensor",
    "IntTensor", "LongTensor", "ShortTensor",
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


class TensorType(type):
    """Called with integers or a `Size`, it makes a tensor of that shape, and with anything else, of those values."""

    dtype: DType
    device: str | None

    def __call__(cls, *data: Any, size: Any = None, device: Any = None) -> Tensor:
        device = cls.device if device is None else device
        if len(data) == 1 and not isinstance(data[0], Integral | Size):
            return as_tensor(data[0], cls.dtype, device)
        return zeros(*data, size=0 if size is None and not data else size, dtype=cls.dtype, device=device)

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
    if not isinstance(dtype, TensorType):
        return cast(input, as_dtype("type", dtype))
    # As in PyTorch, a type that doesn't name the card takes a tensor off it, unless new tensors go there too.
    if non_blocking and dtype.device is not None:
        input = input.to(dtype.device, non_blocking=True)
    return dtype(input, device=current_backend() if input.is_cuda and dtype.device is None else None)


def new(input: Tensor, *data: Any, device: Any = None) -> Tensor:
    return tensor_type(input.dtype)(*data, device=input._backend if device is None else device)

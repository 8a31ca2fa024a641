"""Converts operands to the type that `minidl.autocast` asks for."""

from typing import Any

from minidl.autograd.modes import modes
from minidl.autograd.nodes import PrimitiveNode
from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.primitives import Pointwise
from minidl.tensor.declaration import Tensor


def autocast_dtype(tensor: Tensor) -> DType | None:
    """The type that autocast wants on the tensor's device, or None where it is off."""
    for device_type, dtype in modes.autocast:
        if device_type == tensor._storage.backend.device_type:
            return dtype
    return None


def _narrower_dtype(tensor: Tensor) -> DType | None:
    dtype, given = autocast_dtype(tensor), tensor._spec.dtype
    return None if dtype is given or given is dtypes.float64 or given.kind != "float" else dtype


def lasting_copy(tensor: Tensor | None) -> Tensor | None:
    """A weight's values in autocast's type, with no history. None for what is no weight, or is not to be converted."""
    if tensor is None or tensor._leaf is None or tensor._view is not None or not (dtype := _narrower_dtype(tensor)):
        return None
    tracer = modes.tracer
    if tracer is None:
        return tensor._storage.low_precision(dtype).lend().tensor()  # backward may need it after it is renewed
    return tracer.low_precision(tensor, dtype).tensor()._restride(tensor._strides)


def autocast_operand(tensor: Tensor, copy: Tensor | None) -> Tensor:
    """The tensor in autocast's type. `copy` is its `lasting_copy`, or None to convert it now."""
    if copy is None:
        return tensor._cast(_narrower_dtype(tensor) or tensor._spec.dtype)
    if not modes.grad_enabled or tensor._edge is None:
        return copy
    return copy._alias((PrimitiveNode(Pointwise("cast", copy.dtype), (tensor._edge,), (tensor._spec,), (), (copy,)), 0))


def autocast_operands(*tensors: Tensor | None) -> tuple[Any, ...]:
    """The operands of a convolution or matrix product, in autocast's type where it is on. They must not be written."""
    if not modes.autocast:
        return tensors
    return tuple([None if tensor is None else autocast_operand(tensor, lasting_copy(tensor)) for tensor in tensors])

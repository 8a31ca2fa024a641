"""The wrapper that scripts written for early PyTorch put around their tensors."""

from typing import Any

from minidl.core.errors import type_name
from minidl.tensor.declaration import Tensor


class _AnyTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_AnyTensor):
    """`Variable(x)` is `x.detach()`, and every tensor counts as an instance."""

    def __new__(cls, data: Any, requires_grad: bool = False) -> Any:
        if not isinstance(data, Tensor):
            raise TypeError(f"Variable: data must be a tensor, got {type_name(data)}")
        return data.detach().requires_grad_(requires_grad)

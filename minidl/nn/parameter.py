"""The tensors that a module owns and an optimizer updates."""

from typing import Any, NoReturn

from minidl import ops
from minidl.core.errors import type_name
from minidl.tensor import Tensor


class Parameter(Tensor):
    """A leaf that shares `data`'s storage. Assigning it to a module's attribute registers it there."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        if data is not None and not isinstance(data, Tensor):
            raise TypeError(f"Parameter: data must be a Tensor, got {type_name(data)}")
        super().__init__(ops.empty(0) if data is None else data)
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class _Uninitialized(Tensor):
    """Has a dtype and a device, and gets its shape from `materialize`."""

    cls_to_become: type[Tensor]

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"an {type(self).__name__} has no shape or values yet; run its module on a batch first")

    shape = property(_refuse)
    size = numel = nelement = _assign = _refuse

    def materialize(self, shape: Any, device: Any = None, dtype: Any = None) -> None:
        """Becomes an ordinary tensor of that shape, whose values are not set. It stays the same object."""
        self.data = ops.empty(shape, device=self.device if device is None else device, dtype=dtype or self.dtype)
        self.__class__ = self.cls_to_become  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class UninitializedParameter(_Uninitialized, Parameter):
    cls_to_become = Parameter

    def __init__(self, requires_grad: bool = True, device: Any = None, dtype: Any = None) -> None:
        super().__init__(ops.empty(0, device=device, dtype=dtype), requires_grad)


class UninitializedBuffer(_Uninitialized):
    cls_to_become = Tensor

    def __init__(self, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> None:
        super().__init__(ops.empty(0, device=device, dtype=dtype))
        self.requires_grad = requires_grad


def is_lazy(param: object) -> bool:
    return isinstance(param, _Uninitialized)

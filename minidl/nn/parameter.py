"""The tensors that a module owns and an optimizer updates."""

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

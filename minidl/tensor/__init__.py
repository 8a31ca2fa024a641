"""Tensor, and `apply`, through which every operation on tensors passes."""

from minidl.tensor.base import Tensor
from minidl.tensor.defaults import get_default_dtype, set_default_dtype
from minidl.tensor.devices import DeviceLike, backend_for, device
from minidl.tensor.dispatch import apply, from_host
from minidl.tensor.size import Size

__all__ = [
    "DeviceLike",
    "Size",
    "Tensor",
    "apply",
    "backend_for",
    "device",
    "from_host",
    "get_default_dtype",
    "set_default_dtype",
]

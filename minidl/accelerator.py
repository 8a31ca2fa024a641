"""PyTorch's neutral names for the GPU. The accelerator is the backend that "cuda" names."""

from minidl.cuda import current_device as current_device_index
from minidl.cuda import device_count, is_available, synchronize
from minidl.cuda import set_device as set_device_index
from minidl.namespaces import missing_names
from minidl.tensor import device

__all__ = [
    "current_accelerator",
    "current_device_index",
    "device_count",
    "is_available",
    "set_device_index",
    "synchronize",
]


def current_accelerator(check_available: bool = False) -> device | None:
    """None unless the GPU works. No build of minidl is tied to one, so that is always checked."""
    return device("cuda") if is_available() else None


__getattr__ = missing_names(globals())

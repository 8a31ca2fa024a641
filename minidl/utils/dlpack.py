"""DLPack, where PyTorch programs look for it."""

from typing import Any

from minidl.namespaces import missing_names
from minidl.tensor import Tensor
from minidl.tensor.dlpack import from_dlpack

__all__ = ["from_dlpack", "to_dlpack"]


def to_dlpack(tensor: Tensor) -> Any:
    """A capsule on the tensor's memory. It orders no streams, so prefer to hand over the tensor itself."""
    return tensor.detach().__dlpack__()


__getattr__ = missing_names(globals())

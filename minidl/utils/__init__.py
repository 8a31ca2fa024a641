"""Utilities, under PyTorch's names."""

from minidl.namespaces import missing_names
from minidl.utils import checkpoint, data, dlpack

__all__ = ["checkpoint", "data", "dlpack"]

__getattr__ = missing_names(globals())

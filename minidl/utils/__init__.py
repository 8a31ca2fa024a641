"""Utilities, under PyTorch's names."""

from minidl.namespaces import missing_names
from minidl.utils import data, dlpack

__all__ = ["data", "dlpack"]

__getattr__ = missing_names(globals())

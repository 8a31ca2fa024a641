"""Utilities, under PyTorch's names."""

from minidl.utils import data, dlpack

__all__ = ["data", "dlpack"]

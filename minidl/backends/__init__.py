"""PyTorch's `backends` flags, as other names for minidl's own switches. Backends themselves are found by name."""

from minidl.backends import cuda, cudnn, mps
from minidl.namespaces import missing_names

__all__ = ["cuda", "cudnn", "mps"]

__getattr__ = missing_names(globals())

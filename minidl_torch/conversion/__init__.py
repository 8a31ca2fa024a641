"""Our convolutions in PyTorch's own layers, for programs that are not compiled by our backend."""

from minidl_torch.conversion.layers import convert

__all__ = ["convert"]

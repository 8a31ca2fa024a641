"""`from_dlpack`, where PyTorch programs look for it."""

from minidl.tensor.dlpack import from_dlpack

__all__ = ["from_dlpack"]

"""minidl's kernels for PyTorch programs: `torch.compile(model, backend="minidl")`."""

from minidl_torch.conversion import convert
from minidl_torch.report import Fallback, fallbacks

__all__ = ["Fallback", "convert", "fallbacks"]

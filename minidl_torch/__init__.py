"""minidl's kernels for PyTorch programs: `torch.compile(model, backend="minidl")`."""

from minidl_torch.report import Fallback, fallbacks

__all__ = ["Fallback", "fallbacks"]

"""minidl's kernels for PyTorch programs: `torch.compile(model, backend="minidl")`."""

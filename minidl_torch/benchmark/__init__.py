"""Timing beside PyTorch's own kernels. These modules import CuPy."""

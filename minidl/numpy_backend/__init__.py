"""The embedded backend, and the reference for every other one. Its buffers are NumPy arrays."""

from minidl.numpy_backend.backend import NumpyBackend

__all__ = ["NumpyBackend"]

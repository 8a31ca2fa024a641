"""The CuPy backend."""

from minidl.core.backend import Backend
from minidl.core.errors import BackendUnavailableError


def create_backend() -> Backend:
    raise BackendUnavailableError("the cupy backend is not built yet")

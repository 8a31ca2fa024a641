import pytest

from minidl.core.registry import use_backend
from minidl_cupy.executor.backend import CupyBackend
from tests.minidl_cupy.lazy_device import LazyDevice


@pytest.fixture
def lazy_backend():
    """The CuPy backend as the current one, on an emulated card that is as far behind the host as it can be."""
    with use_backend(CupyBackend(LazyDevice())) as backend:
        yield backend
        backend.engine.device.synchronize()

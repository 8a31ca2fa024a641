import pytest

from minidl.core.registry import use_backend
from minidl_cupy.executor.backend import CupyBackend
from tests.minidl_cupy.lazy_device import LazyDevice


@pytest.fixture(autouse=True)
def skip_what_the_card_lacks(request):
    for marker in request.node.iter_markers("needs"):
        if not getattr(request.getfixturevalue("device").properties.has, marker.args[0]):
            pytest.skip(f"needs a card with {marker.args[0]}")


@pytest.fixture
def lazy_backend():
    """The CuPy backend as the current one, on an emulated card that is as far behind the host as it can be."""
    with use_backend(CupyBackend(LazyDevice())) as backend:
        yield backend
        backend.engine.device.synchronize()

import functools
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from minidl.core.errors import BackendUnavailableError
from minidl.core.registry import get_backend, use_backend

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("MINIDL_TEST_EXAMPLES", "25")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def backend_or_skip(name):
    try:
        return get_backend(name)
    except BackendUnavailableError as error:
        pytest.skip(str(error))


def pytest_collection_finish():
    """Or every full collection would walk through PyTorch and thousands of tests, which stay to the end."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        backend_or_skip("cupy")


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def backend(request):
    """Each backend that works here, as the current one."""
    with use_backend(request.param) as chosen:
        yield chosen


@pytest.fixture(scope="session")
def device():
    """The card, or without one the emulator."""
    try:
        get_backend("cupy")
    except BackendUnavailableError:
        from tests.emulator import emulated_device

        return emulated_device()
    from minidl_cupy.device.cupy_device import current_device

    return current_device()


@pytest.fixture
def kernel_backend(device):
    """The CuPy backend as the current one: on the card, or without one on the emulator."""
    with use_backend(backend_on(device)) as chosen:
        yield chosen


@functools.cache
def backend_on(device):
    from minidl_cupy.executor.backend import CupyBackend
    from tests.emulator import EmulatedDevice

    return CupyBackend(device) if isinstance(device, EmulatedDevice) else get_backend("cupy")

"""Whether there is a card to run on, and if not, why."""

from importlib import import_module

from minidl.core.errors import BackendUnavailableError

OLDEST_ARCHITECTURE = 75
OLDEST_DRIVER = 12010  # the first to take more than 4 KB of kernel parameters
_INSTALL = 'run pip install "minidl[cuda13]", or "minidl[cuda12]" with a CUDA 12 driver'


def require_card() -> None:
    """Raises BackendUnavailableError, with the cause and the cure, unless the current card can run our kernels."""
    try:
        cupy = import_module("cupy")
        nvrtc = import_module("cuda.bindings.nvrtc")
    except ImportError as error:
        raise BackendUnavailableError(f"the cupy backend cannot import {error.name or 'cupy'}; {_INSTALL}") from error
    try:
        properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise BackendUnavailableError(
            f"the cupy backend finds no usable NVIDIA card or driver ({str(error).partition(':')[0]}); "
            'install or update the driver, or use the "numpy" backend'
        ) from error
    if 10 * properties["major"] + properties["minor"] < OLDEST_ARCHITECTURE:
        raise BackendUnavailableError(
            f"the cupy backend needs compute capability 7.5 or more, and {properties['name'].decode()} has "
            f'{properties["major"]}.{properties["minor"]}; use a newer card, or the "numpy" backend'
        )
    try:
        _, compiler, _ = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise BackendUnavailableError(f"the cupy backend cannot load the NVRTC compiler; {_INSTALL}") from error
    driver = cupy.cuda.runtime.driverGetVersion()
    needed = max(OLDEST_DRIVER, 1000 * compiler)
    if driver < needed:
        raise BackendUnavailableError(
            f"the cupy backend found NVRTC {compiler} and so needs a driver for CUDA {_version(needed)}, but this one "
            f"is for {_version(driver)}; update the driver, or keep only the NVRTC of the driver's major version"
        )


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"

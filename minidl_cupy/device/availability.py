"""Whether there is a card to run on, and if not, why."""

from importlib import import_module
from typing import Any

from minidl.core.errors import BackendUnavailableError
from minidl_cupy.device.nvrtc import nvrtc_version, supported_architectures

OLDEST_ARCHITECTURE = 75
OLDEST_DRIVER = 12010  # the first to take more than 4 KB of kernel parameters
_INSTALL = 'run pip install "minidl[cuda13]", or "minidl[cuda12]" with a CUDA 12 driver'


def cuda_version(number: int) -> str:
    """The driver's 12080 as "12.8"."""
    return f"{number // 1000}.{number % 1000 // 10}"


def require_card() -> None:
    """Raises BackendUnavailableError, with the cause and the cure, unless the current card can run our kernels."""
    try:
        runtime = import_module("cupy").cuda.runtime
        import_module("cuda.bindings.driver")
    except ImportError as error:
        raise BackendUnavailableError(f"the cupy backend cannot import {error.name or 'cupy'}; {_INSTALL}") from error
    properties = _card_properties(runtime)
    major, minor = properties["major"], properties["minor"]
    card = f"{properties['name'].decode()} has {major}.{minor}"
    if 10 * major + minor < OLDEST_ARCHITECTURE:
        raise BackendUnavailableError(
            f"the cupy backend needs compute capability 7.5 or more, and {card}; "
            'use a newer card, or the "numpy" backend'
        )
    try:
        compiler, update = nvrtc_version()
    except (RuntimeError, OSError) as error:
        raise BackendUnavailableError(f"the cupy backend cannot load the NVRTC compiler; {_INSTALL}") from error
    driver, needed = runtime.driverGetVersion(), max(OLDEST_DRIVER, 1000 * compiler)
    if driver < needed:
        raise BackendUnavailableError(
            f"the cupy backend found NVRTC {compiler} and so needs a driver for CUDA {cuda_version(needed)}, but this "
            f"one is for {cuda_version(driver)}; update it, or run pip install nvidia-cuda-nvrtc-cu12"
        )
    if 10 * major + minor not in supported_architectures():
        package = "nvidia-cuda-nvrtc" + "-cu12" * (compiler == 12)
        raise BackendUnavailableError(
            f"the cupy backend found NVRTC {compiler}.{update}, which cannot compile for this compute capability "
            f"({card}); run pip install --upgrade {package}"
        )


def _card_properties(runtime: Any) -> dict[str, Any]:
    try:
        return runtime.getDeviceProperties(runtime.getDevice())
    except runtime.CUDARuntimeError as error:
        cause, cure = str(error).partition(":")[0], 'install or update the driver, or use the "numpy" backend'
        if cause == "cudaErrorInsufficientDriver" and runtime.driverGetVersion() // 1000 == 12:
            cure = 'this driver is for CUDA 12, so update it, or install "minidl[cuda12]" in a new environment'
        raise BackendUnavailableError(
            f"the cupy backend finds no usable NVIDIA card or driver ({cause}); {cure}"
        ) from error

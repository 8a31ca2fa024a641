"""Whether there is a card to run on, and if not, why."""

import ctypes
import os
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from minidl.core.errors import BackendUnavailableError

OLDEST_ARCHITECTURE = 75
OLDEST_DRIVER = 12010  # the first to take more than 4 KB of kernel parameters
_INSTALL = 'run pip install "minidl[cuda13]", or "minidl[cuda12]" with a CUDA 12 driver'
_NVRTC_WHEELS = {13: "nvidia/cu13/lib/libnvrtc.so.13", 12: "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"}  # the newest first


def cuda_version(number: int) -> str:
    """The driver's 12080 as "12.8"."""
    return f"{number // 1000}.{number % 1000 // 10}"


@cache
def _preload_nvrtc(driver: int) -> None:
    """The newest wheel's that the driver can use. cuda.bindings takes one that is loaded, or else the newest."""
    names = [name for major, name in _NVRTC_WHEELS.items() if 1000 * major <= driver]
    if library := next(filter(os.path.exists, (Path(folder, name) for name in names for folder in sys.path)), None):
        for path in (*library.parent.glob("libnvrtc-builtins.so.*"), library):  # some wheels cannot find the first
            ctypes.CDLL(str(path))


def require_card() -> None:
    """Raises BackendUnavailableError, with the cause and the cure, unless the current card can run our kernels."""
    try:
        runtime = import_module("cupy").cuda.runtime
        nvrtc = import_module("cuda.bindings.nvrtc")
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
    driver = runtime.driverGetVersion()
    try:
        _preload_nvrtc(driver)
        _, compiler, update = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError) as error:
        raise BackendUnavailableError(f"the cupy backend cannot load the NVRTC compiler; {_INSTALL}") from error
    if driver < (needed := max(OLDEST_DRIVER, 1000 * compiler)):
        raise BackendUnavailableError(
            f"the cupy backend found NVRTC {compiler} and so needs a driver for CUDA {cuda_version(needed)}, but this "
            f"one is for {cuda_version(driver)}; update it, or keep only the NVRTC of the driver's major version"
        )
    if 10 * major + minor not in nvrtc.nvrtcGetSupportedArchs()[1]:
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

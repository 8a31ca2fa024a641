"""Whether there is a card to run on, and if not, why."""

from importlib import import_module

from minidl.core.errors import BackendUnavailableError

OLDEST_ARCHITECTURE = 75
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
        nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise BackendUnavailableError(f"the cupy backend cannot load the NVRTC compiler; {_INSTALL}") from error

"""Whether this machine can run the kernels, and if not, why."""

from minidl.core.errors import BackendUnavailableError

OLDEST_ARCHITECTURE = 75


def require_card() -> None:
    """Raises BackendUnavailableError with the cause and the cure."""
    try:
        import cupy
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise BackendUnavailableError(
            "the cupy backend needs CuPy, cuda-bindings and NVRTC: install minidl's cuda13 extra, or cuda12"
        ) from error
    try:
        architecture = int(cupy.cuda.Device().compute_capability)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise BackendUnavailableError(
            f"the cupy backend found no usable card ({error}): install an NVIDIA driver for this CUDA version"
        ) from error
    if architecture < OLDEST_ARCHITECTURE:
        raise BackendUnavailableError(
            f"the cupy backend needs sm_{OLDEST_ARCHITECTURE} or newer, and this card is sm_{architecture}: "
            "use the numpy backend"
        )

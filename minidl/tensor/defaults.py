"""The dtype and the device of new tensors."""

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.errors import DTypeError
from minidl.core.registry import EMBEDDED, current_backend, set_backend
from minidl.tensor import devices

_default_dtype = dtypes.float32


def get_default_dtype() -> DType:
    """The dtype of new floating-point tensors."""
    return _default_dtype


def set_default_dtype(d: DType) -> None:
    global _default_dtype
    if d not in dtypes.FLOATS:
        raise DTypeError(f"set_default_dtype: takes one of {dtypes.FLOATS}, got {d!r}")
    _default_dtype = d


def get_default_device() -> devices.device:
    return devices.device(current_backend())


def set_default_device(device: devices.DeviceLike | None) -> None:
    """PyTorch's name for `set_backend`. None is the CPU."""
    set_backend(EMBEDDED if device is None else devices.backend_for(device))

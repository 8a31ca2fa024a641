"""Mixed precision: inside `autocast`, convolutions and matrix products run in a 16-bit type."""

from typing import TYPE_CHECKING, Any

from minidl.autograd.modes import ModeChange, modes
from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.errors import DTypeError
from minidl.namespaces import missing
from minidl.tensor import device

if TYPE_CHECKING:
    from minidl.optim.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast", "get_autocast_dtype", "is_autocast_enabled"]


def _default_dtype(device_type: str) -> DType:
    return dtypes.bfloat16 if device_type == "cpu" else dtypes.float16


class autocast(ModeChange):
    """Applies to tensors on `device_type`. A weight's 16-bit copy is kept until the weight is written."""

    def __init__(
        self, device_type: str, dtype: DType | None = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        self.device_type = device(device_type).type
        if enabled and dtype not in (None, dtypes.float16, dtypes.bfloat16, dtypes.float32):
            raise DTypeError(f"autocast: dtype must be float16, bfloat16 or float32, got {dtype!r}")
        self.dtype, self.enabled = dtype, enabled

    def changes(self) -> dict[str, Any]:
        active = dict(modes.autocast)
        outer = active.pop(self.device_type, None)
        if self.enabled:
            active[self.device_type] = self.dtype or outer or _default_dtype(self.device_type)
        return {"autocast": tuple(active.items())}


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return device_type in dict(modes.autocast)


def get_autocast_dtype(device_type: str) -> DType:
    return dict(modes.autocast).get(device_type) or _default_dtype(device_type)


def __getattr__(name: str) -> Any:
    if name == "GradScaler":  # on demand, to keep `import minidl` quick
        from minidl.optim.grad_scaler import GradScaler

        return GradScaler
    raise missing(__name__, name)

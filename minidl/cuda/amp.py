"""The older spelling of `minidl.amp`, for the GPU only."""

from typing import Any

from minidl import amp
from minidl.core.dtypes import DType, float16
from minidl.namespaces import missing_names
from minidl.optim.grad_scaler import GradScaler as _GradScaler

__all__ = ["GradScaler", "autocast"]


class autocast(amp.autocast):
    def __init__(self, enabled: bool = True, dtype: DType = float16, cache_enabled: bool = True) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


class GradScaler(_GradScaler):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__("cuda", *args, **options)


__getattr__ = missing_names(globals())

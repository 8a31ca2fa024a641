"""The wrapper that many single-card scripts put around their model."""

from collections.abc import Sequence
from typing import Any

from minidl.nn.modules.module import Module
from minidl.tensor import Tensor


class DataParallel(Module):
    """Runs `module` on its one device, and moves tensor arguments there. State-dict keys gain "module."."""

    def __init__(
        self, module: Module, device_ids: Sequence[Any] | None = None, output_device: Any = None, dim: int = 0
    ) -> None:
        if device_ids is not None and len(device_ids) > 1:
            raise NotImplementedError(
                f"DataParallel: a process has one card, got device_ids={device_ids}; "
                "run a process for each with nn.parallel.DistributedDataParallel"
            )
        super().__init__()
        self.module, self.output_device, self.dim = module, output_device, dim
        self.device_ids = list(device_ids or ())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first = next(self.module.parameters(), None)

        def moved(value: Any) -> Any:
            return value.to(first.device) if first is not None and isinstance(value, Tensor) else value

        return self.module(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})

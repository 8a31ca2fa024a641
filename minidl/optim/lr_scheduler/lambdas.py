"""Schedules given by the user's own functions of the epoch."""

import types
from typing import Any

from minidl.optim.lr_scheduler.base import LRScheduler, per_group
from minidl.optim.optimizer import Optimizer


class LambdaLR(LRScheduler):
    """The initial rate times `lr_lambda(epoch)`. A callable object's attributes are saved, but no code is."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Any, last_epoch: int = -1) -> None:
        self.lr_lambdas = per_group(optimizer, "lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: list[float]) -> list[float]:
        return [rate * function(self.last_epoch) for rate, function in zip(rates, self.lr_lambdas, strict=True)]

    def get_lr(self) -> list[float]:
        return self._scaled(self.base_lrs)

    def state_dict(self) -> dict[str, Any]:
        code = types.FunctionType | types.MethodType
        saved = [None if isinstance(function, code) else dict(vars(function)) for function in self.lr_lambdas]
        return {**super().state_dict(), "lr_lambdas": saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})
        for function, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if attributes is not None:
                vars(function).update(attributes)


class MultiplicativeLR(LambdaLR):
    """Multiplies the current rate by `lr_lambda(epoch)`."""

    def get_lr(self) -> list[float]:
        return self._scaled(self._rates()) if self._step_count > 1 else self._rates()

"""What all schedules share."""

import math
from collections.abc import Callable
from typing import Any

from minidl.optim.optimizer import Optimizer
from minidl.tracing import refuse_tracing


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def line(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def annealing(scheduler: object, strategy: str) -> Callable[[float, float, float], float]:
    if strategy not in ("cos", "linear"):
        raise ValueError(f"{type(scheduler).__name__}: anneal_strategy must be 'cos' or 'linear', got {strategy!r}")
    return cosine if strategy == "cos" else line


def per_group(optimizer: Optimizer, label: str, value: Any) -> list[Any]:
    """An argument that is given once, or once for each parameter group, as a list of the latter."""
    count = len(optimizer.param_groups)
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{label} needs one value for each of {count} parameter groups, got {len(value)}")
    return list(value)


def require_positive(scheduler: object, **counts: float) -> None:
    for label, count in counts.items():
        if not count > 0:
            raise ValueError(f"{type(scheduler).__name__}: {label} must be positive, got {count}")


class LRScheduler:
    """Sets each group's learning rate from `get_lr()`, once when it is made and again at every `step()`."""

    _step_count = 0
    _get_lr_called_within_step = True  # subclasses written for PyTorch warn unless it is

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise KeyError(f"param_groups[{number}] needs an 'initial_lr' to resume from last_epoch={last_epoch}")
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._initial_step()

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: {type(optimizer).__name__} is not an Optimizer")
        self.optimizer = optimizer
        self._last_lr = self._rates()

    def _initial_step(self) -> None:
        self._step_count = 0
        self.step()

    def _undo_initial_step(self) -> None:
        self.last_epoch -= 1

    def _begin_step(self) -> None:
        refuse_tracing("scheduler.step()")
        self._step_count += 1

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        self._last_lr = self._rates()

    def get_lr(self) -> list[float]:
        """The rates for `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr")

    def _get_closed_form_lr(self) -> list[float]:
        """The rates for `last_epoch`, whatever came before it."""
        return self.get_lr()

    def get_last_lr(self) -> list[float]:
        return self._last_lr

    def _jump_to(self, epoch: int) -> None:
        self.last_epoch = epoch
        self._set_rates(self._get_closed_form_lr())

    def step(self, epoch: Any = None) -> None:
        self._begin_step()
        if epoch is None:
            self.last_epoch += 1
            self._set_rates(self.get_lr())
        else:
            self._jump_to(epoch)

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.__dict__.update(state_dict)

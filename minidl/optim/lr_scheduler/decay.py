"""Schedules that multiply the current rate, so that several can act on one optimizer."""

import math
from collections import Counter
from collections.abc import Iterable

from minidl.optim.lr_scheduler.base import LRScheduler, require_positive
from minidl.optim.optimizer import Optimizer


class _Scaling(LRScheduler):
    """A schedule given by `_factor(epoch)`, the share of the initial rate that is left."""

    # When made with a `last_epoch`, PyTorch's smooth schedules keep the optimizer's rates, and the others move on.
    _resumes_in_place = False

    def _factor(self, epoch: int) -> float:
        raise NotImplementedError

    def _ratio(self, epoch: int) -> float:
        """What the step into `epoch` multiplies the rate by."""
        before = self._factor(epoch - 1) if epoch else 1.0
        return self._factor(epoch) / before if before else math.nan

    def get_lr(self) -> list[float]:
        resumed = self._resumes_in_place and self._step_count == 1 and self.last_epoch > 0
        ratio = 1.0 if resumed else self._ratio(self.last_epoch)
        return self._get_closed_form_lr() if math.isnan(ratio) else [rate * ratio for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [rate * self._factor(self.last_epoch) for rate in self.base_lrs]


class StepLR(_Scaling):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        require_positive(self, step_size=step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)

    def _ratio(self, epoch: int) -> float:
        return self.gamma if epoch and epoch % self.step_size == 0 else 1.0


class MultiStepLR(_Scaling):
    """Multiplies the rate by `gamma` at each milestone. As in PyTorch, `step()` never meets one such as 67.5."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** sum(count for milestone, count in self.milestones.items() if milestone <= epoch)

    def _ratio(self, epoch: int) -> float:
        return self.gamma ** self.milestones.get(epoch, 0)


class ExponentialLR(_Scaling):
    """Multiplies the rate by `gamma` every epoch."""

    _resumes_in_place = True

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma**epoch

    def _ratio(self, epoch: int) -> float:
        return self.gamma if epoch else 1.0


class ConstantLR(_Scaling):
    """Holds the rate at `factor` times its value for the first `total_iters` epochs."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"ConstantLR: factor must be between 0 and 1, got {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.factor if epoch < self.total_iters else 1.0


class LinearLR(_Scaling):
    """Moves the rate in a line from `start_factor` to `end_factor` times its value, over `total_iters` epochs."""

    _resumes_in_place = True

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                f"LinearLR: needs 0 < start_factor <= 1 and 0 <= end_factor <= 1, got {start_factor}, {end_factor}"
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        progress = min(epoch, self.total_iters) / max(self.total_iters, 1)
        return self.start_factor + (self.end_factor - self.start_factor) * progress


class PolynomialLR(_Scaling):
    """Takes the rate to 0 over `total_iters` epochs, as (1 - progress) ** power."""

    _resumes_in_place = True

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return (1 - min(epoch / self.total_iters, 1)) ** self.power if self.total_iters > 0 else 1.0

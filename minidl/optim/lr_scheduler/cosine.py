"""Schedules that follow half a cosine."""

import math

from minidl.optim.lr_scheduler.base import LRScheduler, cosine, require_positive
from minidl.optim.optimizer import Optimizer


class CosineAnnealingLR(LRScheduler):
    """Takes the rate to `eta_min` along half a cosine, over `T_max` epochs."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _progress(self, epoch: int) -> float:
        require_positive(self, T_max=self.T_max)  # not sooner: a short run may end while it still warms up
        return epoch / self.T_max

    def _get_closed_form_lr(self) -> list[float]:
        return [cosine(rate, self.eta_min, self._progress(self.last_epoch)) for rate in self.base_lrs]

    def get_lr(self) -> list[float]:
        """Works from the current rates, so that another schedule's changes carry over."""
        if self._step_count == 1 or self.last_epoch == 0:
            return self._rates()
        before, now = (cosine(1, 0, self._progress(epoch)) for epoch in (self.last_epoch - 1, self.last_epoch))
        if before == 0:
            return [rate + (base - self.eta_min) * now for rate, base in zip(self._rates(), self.base_lrs, strict=True)]
        return [self.eta_min + (rate - self.eta_min) * now / before for rate in self._rates()]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine annealing that starts again after `T_0` epochs, each period `T_mult` times as long as the last."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if not all(isinstance(count, int) and count >= 1 for count in (T_0, T_mult)):
            raise ValueError(
                f"CosineAnnealingWarmRestarts: T_0 and T_mult must be positive integers, got {T_0}, {T_mult}"
            )
        self.T_0, self.T_i, self.T_mult, self.eta_min = T_0, T_0, T_mult, eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [cosine(rate, self.eta_min, self.T_cur / self.T_i) for rate in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Moves on by one epoch, or to `epoch`, which may be fractional."""
        self._begin_step()
        if epoch is None:
            epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
        elif epoch < 0:
            raise ValueError(f"CosineAnnealingWarmRestarts: epoch must not be negative, got {epoch}")
        else:
            self.T_i, self.T_cur = self.T_0, epoch % self.T_0 if self.T_mult == 1 else epoch
        while self.T_cur >= self.T_i:
            self.T_i, self.T_cur = self.T_i * self.T_mult, self.T_cur - self.T_i
        self._jump_to(math.floor(epoch))

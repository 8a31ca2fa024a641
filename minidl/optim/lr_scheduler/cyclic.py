"""Schedules that follow a cosine or a cycle."""

import math
from itertools import pairwise
from typing import Any

from minidl.optim.lr_scheduler.base import LRScheduler, per_group
from minidl.optim.optimizer import Optimizer


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def _line(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


class CosineAnnealingLR(LRScheduler):
    """Takes the rate to `eta_min` along half a cosine, over `T_max` epochs."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _get_closed_form_lr(self) -> list[float]:
        return [_cosine(rate, self.eta_min, self.last_epoch / self.T_max) for rate in self.base_lrs]

    def get_lr(self) -> list[float]:
        """Works from the current rates, so that another schedule's changes carry over."""
        if self._step_count == 1 or self.last_epoch == 0:
            return self._rates()
        before, now = (_cosine(1, 0, epoch / self.T_max) for epoch in (self.last_epoch - 1, self.last_epoch))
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
        return [_cosine(rate, self.eta_min, self.T_cur / self.T_i) for rate in self.base_lrs]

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


class OneCycleLR(LRScheduler):
    """Raises the rate to `max_lr` and lowers it again, while the momentum does the opposite. Step it every batch."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | list[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | list[float] = 0.85,
        max_momentum: float | list[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        counts: Any = (epochs, steps_per_epoch) if total_steps is None else (total_steps,)
        if not all(isinstance(count, int) and count > 0 for count in counts):
            raise ValueError(f"OneCycleLR: needs a positive total_steps, or epochs and steps_per_epoch, got {counts}")
        if not 0 <= pct_start <= 1:
            raise ValueError(f"OneCycleLR: pct_start must be between 0 and 1, got {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"OneCycleLR: anneal_strategy must be 'cos' or 'linear', got {anneal_strategy!r}")
        if cycle_momentum and not {"momentum", "betas"} & optimizer.defaults.keys():
            raise ValueError(f"OneCycleLR: {type(optimizer).__name__} has no momentum; pass cycle_momentum=False")
        self.total_steps, self._anneal_func_type, self.cycle_momentum = (
            math.prod(counts),
            anneal_strategy,
            cycle_momentum,
        )
        peak = pct_start * self.total_steps - 1
        # The corners of the schedule: a step, and the keys under which a group holds its rate and momentum there.
        corners = [(0, "initial_lr", "max_momentum"), (peak, "max_lr", "base_momentum")]
        corners += [(2 * peak, "initial_lr", "max_momentum")] * three_phase
        corners += [(self.total_steps - 1, "min_lr", "max_momentum")]
        self._schedule_phases = [
            dict(end_step=end[0], start_lr=start[1], end_lr=end[1], start_momentum=start[2], end_momentum=end[2])
            for start, end in pairwise(corners)
        ]
        given = {"max_lr": max_lr, "max_momentum": max_momentum, "base_momentum": base_momentum}
        values = {name: per_group(optimizer, name, value) for name, value in given.items()}
        for number, group in enumerate(optimizer.param_groups if last_epoch == -1 else ()):
            group.update({name: values[name][number] for name in values if cycle_momentum or name == "max_lr"})
            group["initial_lr"] = group["max_lr"] / div_factor
            group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Also sets each group's momentum."""
        if self.last_epoch > self.total_steps:
            raise ValueError(
                f"OneCycleLR: tried to step {self.last_epoch} times, but total_steps is {self.total_steps}"
            )
        start: Any = 0
        phase: Any = None
        for phase in self._schedule_phases:
            if self.last_epoch <= phase["end_step"] or phase is self._schedule_phases[-1]:
                break
            start = phase["end_step"]
        progress = (self.last_epoch - start) / (phase["end_step"] - start or 1)
        curve = _cosine if self._anneal_func_type == "cos" else _line
        groups = self.optimizer.param_groups
        for group in groups if self.cycle_momentum else ():
            momentum = curve(group[phase["start_momentum"]], group[phase["end_momentum"]], progress)
            group.update({"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum})
        return [curve(group[phase["start_lr"]], group[phase["end_lr"]], progress) for group in groups]

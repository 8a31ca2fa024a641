"""Schedules that raise the rate and lower it again, while the momentum does the opposite."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from minidl.optim.lr_scheduler.base import LRScheduler, annealing, line, per_group, require_positive
from minidl.optim.optimizer import Group, Optimizer


def _check_momentum(scheduler: LRScheduler, cycle_momentum: bool) -> None:
    if cycle_momentum and not {"momentum", "betas"} & scheduler.optimizer.defaults.keys():
        name, rule = type(scheduler).__name__, type(scheduler.optimizer).__name__
        raise ValueError(f"{name}: {rule} has no momentum; pass cycle_momentum=False")


def _set_momentum(group: Group, momentum: float) -> None:
    group.update({"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum})


class OneCycleLR(LRScheduler):
    """One rise to `max_lr`, and one fall to far below the start. Step it every batch."""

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
        self._attach(optimizer)
        annealing(self, anneal_strategy)
        _check_momentum(self, cycle_momentum)
        self.total_steps = math.prod(counts)
        self._anneal_func_type, self.cycle_momentum = anneal_strategy, cycle_momentum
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
        curve = annealing(self, self._anneal_func_type)
        groups = self.optimizer.param_groups
        for group in groups if self.cycle_momentum else ():
            _set_momentum(group, curve(group[phase["start_momentum"]], group[phase["end_momentum"]], progress))
        return [curve(group[phase["start_lr"]], group[phase["end_lr"]], progress) for group in groups]


class CyclicLR(LRScheduler):
    """Triangles between `base_lr` and `max_lr`, whose height `mode` or `scale_fn` scales. Step it every batch."""

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | list[float],
        max_lr: float | list[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | list[float] = 0.8,
        max_momentum: float | list[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        modes = ("triangular", "triangular2", "exp_range")
        if scale_fn is None and mode not in modes:
            raise ValueError(f"CyclicLR: with no scale_fn, mode must be one of {modes}, got {mode!r}")
        if scale_mode not in ("cycle", "iterations"):
            raise ValueError(f"CyclicLR: scale_mode must be 'cycle' or 'iterations', got {scale_mode!r}")
        self._attach(optimizer)
        require_positive(self, step_size_up=step_size_up)
        _check_momentum(self, cycle_momentum)
        self.total_size = step_size_up + (step_size_up if step_size_down is None else step_size_down)
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self.scale_mode, self._scale_fn = mode, gamma, scale_mode, scale_fn
        self.cycle_momentum, self.max_lrs = cycle_momentum, per_group(optimizer, "max_lr", max_lr)
        self.base_momentums = per_group(optimizer, "base_momentum", base_momentum)
        self.max_momentums = per_group(optimizer, "max_momentum", max_momentum)
        if last_epoch == -1:
            self._set_rates(per_group(optimizer, "base_lr", base_lr))
        super().__init__(optimizer, last_epoch)
        self.base_lrs = per_group(optimizer, "base_lr", base_lr)

    def _height(self, finished: int) -> float:
        if self._scale_fn is not None:
            return self._scale_fn(finished + 1 if self.scale_mode == "cycle" else self.last_epoch)
        if self.mode == "exp_range":
            return self.gamma**self.last_epoch
        return 0.5**finished if self.mode == "triangular2" else 1.0

    def get_lr(self) -> list[float]:
        """Also sets each group's momentum."""
        finished, progress = divmod(self.last_epoch / self.total_size, 1)
        rise = progress / self.step_ratio if progress <= self.step_ratio else (1 - progress) / (1 - self.step_ratio)
        rise *= self._height(int(finished))
        if self.cycle_momentum:
            groups = self.optimizer.param_groups
            for group, high, low in zip(groups, self.max_momentums, self.base_momentums, strict=True):
                _set_momentum(group, line(high, low, rise))
        return [line(low, high, rise) for low, high in zip(self.base_lrs, self.max_lrs, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        """Without `scale_fn`, which is code."""
        return {name: value for name, value in super().state_dict().items() if name != "_scale_fn"}

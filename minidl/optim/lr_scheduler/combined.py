"""Schedules made of other schedules."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from minidl.optim.lr_scheduler.base import LRScheduler
from minidl.optim.lr_scheduler.plateau import ReduceLROnPlateau
from minidl.optim.optimizer import Optimizer


class _Combination(LRScheduler):
    def __init__(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        name = type(self).__name__
        if not schedulers or any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers):
            raise ValueError(f"{name}: needs at least one scheduler, and cannot feed a ReduceLROnPlateau its metric")
        self._attach(optimizer or schedulers[0].optimizer)
        if any(scheduler.optimizer is not self.optimizer for scheduler in schedulers):
            raise ValueError(f"{name}: all schedulers must belong to the same optimizer")
        self._schedulers = list(schedulers)

    def _undo_initial_step(self) -> None:
        for scheduler in self._schedulers:
            scheduler._undo_initial_step()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({**state_dict, "_schedulers": self._schedulers})
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler.load_state_dict(state)


class ChainedScheduler(_Combination):
    """Steps all its schedulers, in order, at every step."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(optimizer, schedulers)

    def step(self) -> None:  # type: ignore[override]
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._rates()


class SequentialLR(_Combination):
    """Hands over to the next scheduler, which starts from its own epoch 0, at each milestone."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, schedulers)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(f"SequentialLR: {len(schedulers)} schedulers need one milestone fewer, got {milestones}")
        if any(isinstance(scheduler, _Combination) for scheduler in schedulers[1:]):
            raise ValueError("SequentialLR: only the first of its schedulers may be made of others")
        self._milestones, self.last_epoch = list(milestones), last_epoch + 1
        # Each scheduler set the rates when it was made, and only the first should have.
        self._set_rates([group["initial_lr"] for group in optimizer.param_groups])
        self._undo_initial_step()
        self._initial_step()

    def _initial_step(self) -> None:
        self._schedulers[bisect_right(self._milestones, 0)]._initial_step()  # a warm-up of 0 epochs is skipped
        self._last_lr = self._rates()

    def step(self) -> None:  # type: ignore[override]
        self._begin_step()
        self.last_epoch += 1
        scheduler = self._schedulers[bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in self._milestones:
            scheduler.step(0)
        else:
            scheduler.step()
        self._last_lr = self._rates()

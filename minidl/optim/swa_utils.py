"""Averages of a model's weights over training: equal ones (SWA) and exponential ones (EMA)."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from minidl import ops
from minidl.autograd import no_grad
from minidl.namespaces import missing_names
from minidl.nn.modules.batchnorm import _BatchNorm
from minidl.nn.modules.module import Module
from minidl.optim.lr_scheduler.base import LRScheduler, annealing, per_group
from minidl.optim.optimizer import Optimizer
from minidl.tensor import Tensor
from minidl.tracing import composite

__all__ = ["SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "update_bn"]

Average = Callable[[Tensor, Tensor, Tensor], Tensor]  # (average, current, count) gives the new average
MultiAverage = Callable[[list[Tensor], list[Tensor], Tensor], None]  # the same for lists, in place


@composite
def _approach(averages: list[Tensor], currents: list[Tensor], share: Tensor | float) -> None:
    for average, current in zip(averages, currents, strict=True):
        if average.is_floating_point():
            average.lerp_(current, share)
        else:
            average.copy_(average * (1 - share) + current * share)


@composite
def _count_update(averages: list[Tensor], currents: list[Tensor], count: Tensor) -> None:
    """The first update is a copy. That is decided on the device, so that a compiled step can do it."""
    for average, current in zip(averages, currents, strict=True):
        average.copy_(ops.where(count == 0, current, average))
    count.add_(1)


def _check_decay(decay: float) -> None:
    if not 0 <= decay <= 1:
        raise ValueError(f"an exponential average's decay must be between 0 and 1, got {decay}")


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    _check_decay(decay)
    return lambda average, current, count: decay * average + (1 - decay) * current


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    """Like `get_ema_avg_fn`, but updates all tensors in one fused program."""
    _check_decay(decay)
    return lambda averages, currents, count: _approach(averages, currents, 1 - decay)


class AveragedModel(Module):
    """A copy of `model`, as `module`, whose parameters are an average: by default the mean of all the updates.

    Its buffers are averaged too with `use_buffers`, and are otherwise copied.
    """

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("AveragedModel: give avg_fn or multi_avg_fn, not both")
        super().__init__()
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        device = next((parameter.device for parameter in self.module.parameters()), device)
        self.register_buffer("n_averaged", ops.tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def _averaged(self, model: Module) -> list[Tensor]:
        return [*model.parameters(), *(model.buffers() if self.use_buffers else ())]

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Adds `model`'s weights to the average. It reads nothing back to the host, so it can be compiled."""
        averages, given, count = self._averaged(self.module), self._averaged(model), self.n_averaged
        if [tensor.shape for tensor in averages] != [tensor.shape for tensor in given]:
            raise ValueError("update_parameters: the model's tensors must have the shapes of the averaged model's")
        currents = [current.to(average.device) for average, current in zip(averages, given, strict=True)]
        if self.multi_avg_fn is not None:
            self.multi_avg_fn(averages, currents, count)
        elif self.avg_fn is not None:
            for average, current in zip(averages, currents, strict=True):
                average.copy_(self.avg_fn(average, current, count))
        else:
            _approach(averages, currents, 1 / (count + 1).double())
        _count_update(averages, currents, count)
        if not self.use_buffers:
            for own, buffer in zip(self.module.buffers(), model.buffers(), strict=True):
                own.copy_(buffer)


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Measures each batch norm's statistics anew, over one pass. Of a batch that is a list, it feeds the first item."""
    momenta = {layer: layer.momentum for layer in model.modules() if isinstance(layer, _BatchNorm)}
    if not momenta:
        return
    training = model.training
    try:
        for layer in momenta:
            layer.reset_running_stats()
            layer.momentum = None
        model.train()
        for batch in loader:
            input = batch[0] if isinstance(batch, list | tuple) else batch
            model(input if device is None else input.to(device))
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        model.train(training)


class SWALR(LRScheduler):
    """Takes the rate from wherever it is to `swa_lr` over `anneal_epochs`, and holds it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | list[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        if not isinstance(anneal_epochs, int) or anneal_epochs < 0:
            raise ValueError(f"SWALR: anneal_epochs must be an integer of 0 or more, got {anneal_epochs}")
        self._attach(optimizer)
        annealing(self, anneal_strategy)
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        for group, rate in zip(optimizer.param_groups, per_group(optimizer, "swa_lr", swa_lr), strict=True):
            group["swa_lr"] = rate
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        curve, steps, kept = annealing(self, self._anneal_strategy), self._step_count - 1, 0.0
        if steps < self.anneal_epochs:  # the share of the gap to `swa_lr` that this step keeps
            kept = curve(1, 0, steps / self.anneal_epochs) / curve(1, 0, max(steps - 1, 0) / self.anneal_epochs)
        return [group["swa_lr"] + (group["lr"] - group["swa_lr"]) * kept for group in self.optimizer.param_groups]


__getattr__ = missing_names(globals())

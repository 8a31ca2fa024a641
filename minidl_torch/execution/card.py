"""What a routine asks of a card whose memory is PyTorch's. Tests put the emulator behind it, on CPU tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import TypeVar

import torch

from minidl.core.spec import Shape
from minidl_cupy.compiler.lowering.tasks import Task
from minidl_cupy.device.interface import Prepare
from minidl_cupy.executor.arena import Branch
from minidl_cupy.executor.engine import Engine
from minidl_torch.execution.tensors import Strides

Result = TypeVar("Result")


class Card:
    """These methods suit a device that finishes each launch at once."""

    def __init__(self, engine: Engine, device: torch.device) -> None:
        self.engine, self.device = engine, device

    def empty(self, shape: Shape, strides: Strides, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def in_stream(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Calls a function, whose launches and allocations go to PyTorch's current stream on this card."""
        return function(*arguments)

    def preparing(self) -> AbstractContextManager[Prepare]:
        return self.engine.device.preparing()

    def is_capturing(self) -> bool:
        """Whether that stream is being captured by the user."""
        return False

    def run_branched(self, tasks: Sequence[Task], branches: Sequence[Branch], addresses: Sequence[int]) -> None:
        self.engine.run(tasks, addresses)

    @cached_property
    def fault(self) -> tuple[int, torch.Tensor]:
        """The address of a `Fault` of faults.cuh, and a flag that is nonzero until a kernel reports a failed check.

        The `Report` lies behind it on the card. Its code starts as -1, and any real code clears the upper half.
        """
        record = torch.empty(5, dtype=torch.int64, device=self.device)
        record.copy_(torch.tensor([0, record.data_ptr() + 16, -1, 0, 0], device="cpu"))
        return record.data_ptr(), record.view(torch.int32)[5]


class Rehearsal(ExitStack):
    """A block in which programs are lowered ahead of their first run. Their kernels compile together until it ends."""

    def __init__(self) -> None:
        super().__init__()
        self._preparers: dict[Card, Prepare] = {}

    def preparer(self, card: Card) -> Prepare:
        if card not in self._preparers:
            self._preparers[card] = self.enter_context(card.preparing())
        return self._preparers[card]

"""A real card. CuPy lends its driver calls and allocates nothing: memory, stream and device are PyTorch's."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from minidl_cupy.compiler.lowering.tasks import Task
from minidl_cupy.device.availability import require_card
from minidl_cupy.device.interface import Prepare
from minidl_cupy.executor.arena import Branch
from minidl_torch.execution.card import Card, Result
from minidl_torch.internals import cuda_state_getters, empty_strided_cuda

_creating = threading.Lock()


class _Handle(int):
    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


class CudaCard(Card):
    empty = staticmethod(empty_strided_cuda)

    def __init__(self, index: int) -> None:
        import cupy

        from minidl_cupy.device.cupy_device import device_at
        from minidl_cupy.executor.graphs import CardEngine

        self.engine: CardEngine
        super().__init__(CardEngine(device_at(index)), torch.device("cuda", index))
        self.index, self.cuda = index, cupy.cuda
        self.torch_device, self.torch_stream, self.torch_captures = cuda_state_getters()
        self.streams: dict[int, Any] = {0: cupy.cuda.Stream.null}  # CuPy's views of PyTorch's, by handle
        self.sides: dict[int, Any] = {}  # for the branches of a capture on each

    def in_stream(self, function: Callable[..., Result], *arguments: object) -> Result:
        if self.torch_device() != self.index:
            with torch.cuda.device(self.index):
                return self.in_stream(function, *arguments)
        self.engine.device.select()  # PyTorch may put off telling CUDA of its choice
        handle = self.torch_stream(self.index)
        previous = self.cuda.get_current_stream(self.index)
        if previous.ptr == handle:
            return function(*arguments)
        if handle not in self.streams:
            self.streams[handle] = self.cuda.Stream.from_external(_Handle(handle))
        try:
            self.streams[handle].use()
            return function(*arguments)
        finally:
            previous.use()

    @contextmanager
    def preparing(self) -> Iterator[Prepare]:
        with torch.cuda.device(self.index), super().preparing() as prepare:  # loading a kernel changes the current card
            yield prepare

    def is_capturing(self) -> bool:
        return self.torch_captures()

    def run_branched(self, tasks: Sequence[Task], branches: Sequence[Branch], addresses: Sequence[int]) -> None:
        main = self.cuda.get_current_stream(self.index)
        if main.ptr not in self.sides:
            self.sides[main.ptr] = self.cuda.Stream(non_blocking=True)
        self.engine.queue(tasks, branches, addresses, range(len(tasks)), self.sides[main.ptr], main)


@cache
def _card_at(index: int) -> CudaCard:
    with torch.cuda.device(index):
        require_card()
        return CudaCard(index)


def cuda_card(index: int) -> CudaCard:
    with _creating:
        return _card_at(index)

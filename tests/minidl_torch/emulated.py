"""The emulator as a card for CPU tensors, with an allocator that hands out freed memory again, as PyTorch's does."""

import torch

from minidl_cupy.executor.engine import Engine
from minidl_torch.execution.card import Card


def is_in_use(storage):
    return torch._C._storage_Use_Count(storage._cdata) > 1


class EmulatedCard(Card):
    """Freed memory is filled with NaN at the next allocation. `replays` counts the runs of recorded segments."""

    def __init__(self, device):
        super().__init__(Engine(device), torch.device("cpu"))
        self.blocks, self.peak, self.replays = [], 0, 0
        self.engine.record = self.record

    def empty(self, shape, strides, dtype):
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        nbytes = 0 if 0 in shape else (last + 1) * dtype.itemsize
        free = [block for block in self.blocks if not is_in_use(block)]
        block = next((block for block in free if block.nbytes() == nbytes), None)
        if block is None:
            self.blocks.append(block := torch.UntypedStorage(nbytes))
        for each in (*free, block):
            each.fill_(0xFF)
        tensor = torch.empty(0, dtype=dtype).set_(block, 0, shape, strides)
        self.peak = max(self.peak, sum(block.nbytes() for block in self.blocks if is_in_use(block)))
        return tensor

    def record(self, tasks, branches, addresses):
        def replay():
            self.replays += 1
            self.engine.run(tasks, addresses)

        return replay

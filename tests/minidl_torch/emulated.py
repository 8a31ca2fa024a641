"""The emulator as a card for CPU tensors, with an allocator that hands out freed memory again, as PyTorch's does."""

from functools import partial

import torch

from minidl_cupy.executor.engine import Engine
from minidl_torch.execution.card import Card


def is_in_use(storage):
    return torch._C._storage_Use_Count(storage._cdata) > 1


class EmulatedCard(Card):
    """Freed memory is filled with NaN at the next allocation."""

    def __init__(self, device):
        super().__init__(Engine(device), torch.device("cpu"))
        self.blocks = []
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
        return torch.empty(0, dtype=dtype).set_(block, 0, shape, strides)

    def run_branched(self, tasks, branches, addresses):
        """Each branch runs as late as it may."""
        joins = {at: branch.join - 0.5 for branch in branches for at in range(branch.first, branch.end)}
        self.engine.run([tasks[at] for at in sorted(range(len(tasks)), key=lambda at: joins.get(at, at))], addresses)

    def record(self, tasks, branches, addresses):
        return partial(self.run_branched, tasks, branches, addresses)

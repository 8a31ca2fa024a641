"""Arrays on the card, and the count of the memory that they hold."""

from collections.abc import Collection, Sequence
from typing import Any

from minidl.core.dtypes import uint8
from minidl.core.spec import Spec
from minidl_cupy.runtime.device import Device
from minidl_cupy.runtime.layout import Layout, dense_layout

NO_ARRAY = dense_layout(Spec((0,), uint8), (0,))  # the layout of a block that is only room for others


class OutOfMemoryError(MemoryError, RuntimeError):
    """The card is full. The failed operation has changed nothing, so a smaller one can follow."""


class Buffer:
    """`address` is that of the first element. `owner` keeps the memory alive."""

    __slots__ = ("address", "layout", "owner")

    def __init__(self, owner: Any, address: int, layout: Layout) -> None:
        self.owner, self.address, self.layout = owner, address, layout

    def view(self, offset: int, layout: Layout) -> "Buffer":
        return Buffer(self if type(self) is Block else self.owner, self.address + offset, layout)


class Block(Buffer):
    """A buffer with an allocation to itself, which is counted while the block lives."""

    __slots__ = ("memory", "nbytes")

    def __init__(self, memory: "Memory", allocation: Any, nbytes: int, layout: Layout) -> None:
        self.memory, self.nbytes = memory, nbytes
        self.owner, self.address, self.layout = allocation, allocation.ptr, layout

    def __del__(self) -> None:
        self.memory.allocated -= self.nbytes


class Memory:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.allocated = self.peak = 0

    def allocate(self, nbytes: int, layout: Layout = NO_ARRAY) -> Block:
        try:
            allocation = self.device.allocate(nbytes or 1)
        except (MemoryError, OverflowError):
            raise OutOfMemoryError(
                f"{self.device.facts.name} is out of memory: {nbytes / 2**20:,.0f} MiB more are needed, and minidl "
                f"holds {self.allocated / 2**20:,.0f} MiB; use a smaller batch, or delete tensors that are done with"
            ) from None
        self.allocated += nbytes
        if self.allocated > self.peak:
            self.peak = self.allocated
        return Block(self, allocation, nbytes, layout)

    def new_buffer(self, layout: Layout) -> Buffer:
        return self.allocate(layout.extent[1], layout)


def any_overlaps(buffers: Sequence[Buffer], written: Collection[int]) -> bool:
    """Whether a buffer at one of the `written` positions may share memory with another."""
    if set(map(type, buffers)) == {Block} and len(set(buffers)) == len(buffers):
        return False
    spans = []
    for position, buffer in enumerate(buffers):
        low, high = buffer.layout.extent
        if high:
            spans.append((buffer.address + low, buffer.address + high, position in written))
    reach = written_reach = 0
    for start, end, is_written in sorted(spans):
        if start < (reach if is_written else written_reach):
            return True
        reach = max(reach, end)
        if is_written:
            written_reach = end
    return False

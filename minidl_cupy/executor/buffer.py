"""Arrays on the card, and the count of the memory that they hold."""

import threading
from collections import deque
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from minidl.core.dtypes import uint8
from minidl.core.spec import Spec
from minidl_cupy.compiler.layout import Layout, dense_layout
from minidl_cupy.device.interface import Device, Event

NO_ARRAY = dense_layout(Spec((0,), uint8), (0,))  # the layout of a block that is only room for others


class OutOfMemoryError(MemoryError, RuntimeError):
    """The card is full. The failed operation has changed nothing, so a smaller one can follow."""


class Buffer:
    """`address` is that of the first element. `owner` keeps the memory alive."""

    __slots__ = ("address", "layout", "owner")

    def __init__(self, owner: Any, address: int, layout: Layout) -> None:
        self.owner, self.address, self.layout = owner, address, layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.spec.shape

    def view(self, offset: int, layout: Layout) -> "Buffer":
        return Buffer(self if isinstance(self, Block) else self.owner, self.address + offset, layout)


class Use(NamedTuple):
    """Some work on one stream."""

    event: Event
    followed_by: set[Hashable]  # the streams whose later work comes after it


class History:
    """A block's uses, which are kept while several streams are at work. Its memory goes back to the stream `home`."""

    __slots__ = ("home", "reads", "recorded_streams", "write")

    def __init__(self, home: Hashable, write: Use | None) -> None:
        self.home, self.write = home, write
        self.reads: dict[Hashable, Use] = {}  # each stream's latest since the write
        self.recorded_streams: list[Any] = []


class Block(Buffer):
    """A buffer with an allocation to itself, which is counted while the block lives."""

    __slots__ = ("history", "memory", "nbytes")

    def __init__(self, memory: "Memory", allocation: Any, nbytes: int, layout: Layout) -> None:
        self.memory, self.nbytes = memory, nbytes
        self.history: History | None = None
        self.owner, self.address, self.layout = allocation, allocation.ptr, layout

    def __del__(self) -> None:
        self.memory.allocated -= self.nbytes
        if self.history is not None and id(self) in self.memory.away:
            self.memory.retired.append((self.owner, self.memory.away.pop(id(self))))


class Borrowed(Block):
    """Another library's memory, which other blocks may overlap."""

    __slots__ = ()


def block_of(operand: object) -> Block | None:
    owner = operand.owner if type(operand) is Buffer else operand
    return owner if isinstance(owner, Block) else None


class Memory:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.allocated = self.peak = 0
        # The histories of blocks that left their home stream, by the block's id. If a block alone held its history, the
        # collector could finalize both together, and so destroy events that `retired` still needs.
        self.away: dict[int, History] = {}
        # The allocations of dead blocks that another stream may still use. A pool would hand them out at once.
        self.retired: deque[tuple[Any, History]] = deque()
        self._releasing = threading.RLock()

    def release_retired(self, wait: bool = False) -> None:
        with self._releasing:
            while self.retired:
                history = self.retired[0][1]
                while history.recorded_streams:
                    history.reads[object()] = Use(self.device.mark(history.recorded_streams.pop()), set())
                for use in filter(None, (history.write, *history.reads.values())):
                    if wait:
                        use.event.synchronize()
                    elif not use.event.done:
                        return
                self.retired.popleft()

    def allocate(self, nbytes: int, layout: Layout = NO_ARRAY) -> Block:
        if self.retired:
            self.release_retired()
        try:
            allocation = self.device.allocate(nbytes or 1)
        except (MemoryError, OverflowError):
            if self.retired:
                self.release_retired(wait=True)
                return self.allocate(nbytes, layout)
            card = self.device.properties.name
            raise OutOfMemoryError(
                f"{card} is out of memory: {nbytes / 2**20:,.0f} MiB more are needed, and minidl holds "
                f"{self.allocated / 2**20:,.0f} MiB; use a smaller batch, or delete tensors that are done with"
            ) from None
        self.allocated += nbytes
        if self.allocated > self.peak:
            self.peak = self.allocated
        return Block(self, allocation, nbytes, layout)

    def new_buffer(self, layout: Layout) -> Block:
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

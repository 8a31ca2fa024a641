"""Copies from pinned memory that run beside the current stream's work.

A pool's free memory may still be in use by that work, so a copy that filled it would have to wait. It fills a staging
block instead, on a stream of its own, and the current stream takes it from there in its turn.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from minidl.core.pinned import size_class
from minidl_cupy.device.interface import Allocation, Event
from minidl_cupy.executor.engine import Engine

STAGING_BYTES = 256 << 20  # when it is all in use, the host waits


class _Staging(NamedTuple):
    allocation: Allocation
    free: Event


class Uploads:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.device = engine, engine.device
        self.nbytes = 0
        self._blocks: dict[int, deque[_Staging]] = {}  # by size; both sizes and blocks in the order of their last use
        self._stream: Any = None
        self._lock = threading.RLock()

    def start(self, address: int, array: np.ndarray, after: Event | None) -> Event:
        """The current stream's later work waits for the copy."""
        device = self.device
        self._stream = self._stream or device.new_stream()
        with device.on(self._stream):
            if after is not None:
                device.wait_for(after)
            with self.engine.span("Memcpy HtoD (Pinned -> Device)"):
                device.start_upload(address, array)
            copied = device.mark()
        device.wait_for(copied)
        return copied

    @contextmanager
    def staged(self, array: np.ndarray) -> Iterator[tuple[int, Event] | None]:
        """Gives the address of a copy that lasts for the work queued inside the block, or None if there is no room."""
        size = size_class(array.nbytes)
        with self._lock:
            found = self._find(size)
            if found is None:
                yield None
                return
            allocation, free = found
            try:
                yield allocation.ptr, self.start(allocation.ptr, array, free)
            finally:
                blocks = self._blocks[size] = self._blocks.pop(size, deque())
                blocks.append(_Staging(allocation, self.device.mark()))

    def _find(self, size: int) -> tuple[Allocation, Event | None] | None:
        """A block, and what a copy into it must wait for."""
        if size > STAGING_BYTES:
            return None
        if size in self._blocks and self._blocks[size][0].free.done:
            return self._take(size), None
        while self.nbytes + size > STAGING_BYTES:
            oldest = next(iter(self._blocks))
            if oldest == size:
                return self._take(size), None
            self._drop(oldest)
        try:
            allocation = self.device.allocate(size)
        except MemoryError:
            self.release()
            return None
        self.nbytes += size
        return allocation, self.device.mark()

    def _take(self, size: int) -> Allocation:
        blocks = self._blocks[size]
        blocks[0].free.synchronize()
        if len(blocks) == 1:
            del self._blocks[size]
        return blocks.popleft().allocation

    def _drop(self, size: int) -> None:
        self._take(size)
        self.nbytes -= size

    def release(self) -> None:
        with self._lock:
            while self._blocks:
                self._drop(next(iter(self._blocks)))

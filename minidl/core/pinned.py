"""Page-locked host memory. Locking is slow and unlocking waits for the card, so a bounded cache keeps free blocks."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minidl.core.capabilities import Completion

CACHED_BYTES = 1 << 30  # of free blocks
BUSY_BYTES = 1 << 30  # of copies under way; beyond it the host waits

_PAGE_BYTES = 4096


def size_class(nbytes: int) -> int:
    """Whole pages, and at most an eighth too much, so that batches of nearly one size share blocks."""
    step = max(1 << max(nbytes.bit_length() - 4, 0), _PAGE_BYTES)
    return max(-(-nbytes // step), 1) * step


class _Lease:
    """The base of every array on a block. The block is free when this is."""

    def __init__(self, block: np.ndarray) -> None:
        self.block, self.__array_interface__ = block, block.__array_interface__


def is_pinned(array: np.ndarray) -> bool:
    owner: Any = array
    while owner is not None and type(owner) is not _Lease:
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner is not None


class _Copy(NamedTuple):
    completion: Completion
    array: np.ndarray
    companion: object


class PinnedPool:
    """`allocate` locks so many bytes, and gives an array that unlocks them when it is freed."""

    def __init__(self, allocate: Callable[[int], np.ndarray]) -> None:
        self._allocate, self._lock = allocate, threading.RLock()
        self._returned: deque[np.ndarray] = deque()  # by finalizers, which may run at any moment, so they do no more
        self._free: dict[int, list[np.ndarray]] = {}  # by size, with the size that was returned longest ago first
        self._copies: deque[_Copy] = deque()
        self.locked_bytes = self._free_bytes = self._busy_bytes = 0

    @property
    def used_bytes(self) -> int:
        with self._lock:
            self._collect(BUSY_BYTES, CACHED_BYTES)
            return self.locked_bytes - self._free_bytes

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        size = size_class(nbytes)
        with self._lock:
            self._collect(BUSY_BYTES, CACHED_BYTES + size)
            if size in self._free:
                block = self._take(size)
            else:
                try:
                    block = self._allocate(size)
                except MemoryError:
                    self.release()
                    block = self._allocate(size)
                self.locked_bytes += size
        lease = _Lease(block)
        weakref.finalize(lease, self._returned.append, block).atexit = False
        return np.asarray(lease)[:nbytes].view(dtype).reshape(shape)

    def hold(self, completion: Completion, array: np.ndarray, companion: object = None) -> None:
        """Keeps the array and its companion alive until the card has finished with the array."""
        with self._lock:
            self._collect(BUSY_BYTES, CACHED_BYTES)
            self._copies.append(_Copy(completion, array, companion))
            self._busy_bytes += array.nbytes

    def release(self) -> None:
        """Waits for all copies, and unlocks every block that no array uses."""
        with self._lock:
            self._collect(-1, 0)

    def _take(self, size: int) -> np.ndarray:
        block = self._free[size].pop()
        if not self._free[size]:
            del self._free[size]
        self._free_bytes -= size
        return block

    def _collect(self, busy_limit: int, free_limit: int) -> None:
        copies = self._copies
        while copies and (self._busy_bytes > busy_limit or copies[0].completion.done):
            copies[0].completion.synchronize()
            self._busy_bytes -= copies.popleft().array.nbytes
        while self._returned:
            block = self._returned.popleft()
            blocks = self._free[len(block)] = self._free.pop(len(block), [])
            blocks.append(block)
            self._free_bytes += len(block)
        while self._free_bytes > free_limit:
            self.locked_bytes -= len(self._take(next(iter(self._free))))

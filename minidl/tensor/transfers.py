"""Pinned tensors, and copies between the host and a card that the host does not wait for.

No program can tell such a copy from a finished one. A write to its source waits, and so does a read of its target.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from minidl.core.backend import Backend, Buffer
from minidl.core.capabilities import Completion, OverlapsCopies
from minidl.core.errors import BackendUnavailableError
from minidl.core.parallel import in_parts
from minidl.core.pinned import PinnedPool, is_pinned
from minidl.core.registry import EMBEDDED, current_backend, get_backend
from minidl.core.spec import Spec
from minidl.tensor.storage import Storage
from minidl.tensor.strides import Strides, memory_order

# Pageable memory goes by a pinned block between these sizes. The driver takes a smaller copy without waiting.
_FEWEST_STAGED_BYTES, _MOST_STAGED_BYTES = 64 << 10, 256 << 20
MOST_BYTES_FOR_RESULTS = 2 << 30  # with more than this pinned, a copy to the host waits, and pins nothing

_may_pin = True


def forbid_pinning() -> None:
    """For a process that must not touch the card, such as a loader's worker."""
    global _may_pin
    _may_pin = False


@cache
def pool_of(backend: Backend) -> PinnedPool | None:
    return PinnedPool(backend.allocate_pinned) if isinstance(backend, OverlapsCopies) else None


def default_pool() -> PinnedPool | None:
    """The current backend's, or else the card's. With no card there is none, and nothing to pin for."""
    try:
        return (pool_of(current_backend()) or pool_of(get_backend("cuda"))) if _may_pin else None
    except BackendUnavailableError:
        return None


def _own_order(array: np.ndarray) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


def _pinned_copy(pool: PinnedPool, array: np.ndarray, order: Any) -> np.ndarray:
    """Dense, with its axes in that order in memory."""
    source = array.transpose(order)
    copy = pool.empty(source.shape, source.dtype)
    target, source = (copy.reshape(-1), source.reshape(-1)) if source.flags.c_contiguous else (copy, source)
    in_parts(lambda part: np.copyto(target[part], source[part]), len(target), target.nbytes)
    return copy.transpose(np.argsort(order))


def pinned_storage(spec: Spec, array: np.ndarray, strides: Strides | None = None) -> Storage:
    """A host storage on pinned memory, where writes leave it."""
    storage = Storage(get_backend(EMBEDDED), spec, array)
    storage.pinned, storage.strides = True, strides
    return storage


def pin(pool: PinnedPool, spec: Spec, array: np.ndarray, strides: Strides | None) -> Storage:
    order = range(array.ndim) if strides is None else memory_order(strides)
    return pinned_storage(spec, _pinned_copy(pool, array, order), strides)


def is_page_locked(storage: Storage) -> bool:
    """A lazy copy of a pinned tensor is not, although it borrows that memory for now."""
    return storage.backend.name == EMBEDDED and is_pinned(storage.buffer) and not storage.borrowed


class _Reader(Storage):
    """The card, as a borrower of host memory. Where another would move out of a writer's way, the writer waits."""

    def __init__(self, completion: Completion) -> None:
        self.completion = completion

    def _move(self) -> None:
        self.completion.synchronize()
        self.sharers = None


def upload(backend: Any, array: np.ndarray, source: Storage | None, non_blocking: bool) -> Buffer:
    """`backend.from_host`, beside the card's other work if it can be. `source` is all that may write the array."""
    pool = pool_of(backend) if array.size else None
    if pool is None:
        return backend.from_host(array)
    order = _own_order(array)
    if is_pinned(array) and array.transpose(order).flags.c_contiguous:
        buffer, completion = backend.start_upload(array)
        reader = _Reader(completion)
        pool.hold(completion, array, reader)
        if not non_blocking or (source and (source.shared or not source.writable)):  # NumPy's writes cannot be held up
            completion.synchronize()
        elif source:
            reader.join(source)
        return buffer
    if non_blocking and _FEWEST_STAGED_BYTES < array.nbytes <= _MOST_STAGED_BYTES:
        return upload(backend, _pinned_copy(pool, array, order), None, True)
    return backend.from_host(array)


class _Arriving(Storage):
    """Host memory that the card is still filling. The first to want it waits, and leaves an ordinary storage."""

    arrival: Callable[[], None]

    def _wait(self) -> None:
        if wait := vars(self).get("arrival"):  # unless another thread has been quicker
            wait()
            self.__class__ = Storage  # type: ignore[assignment]
            vars(self).pop("arrival", None)

    @property
    def buffer(self) -> Buffer:
        _Arriving._wait(self)
        return vars(self)["buffer"]

    @buffer.setter
    def buffer(self, buffer: Buffer) -> None:
        _Arriving._wait(self)
        vars(self)["buffer"] = buffer


def download_into(target: Storage, backend: Any, buffer: Buffer) -> bool:
    """Starts to fill all of a host storage, if it is pinned, row-major and seen by no other library."""
    pool = pool_of(backend)
    if not (pool and is_page_locked(target) and target.buffer.flags.c_contiguous and not target.shared):
        return False
    target.make_private()
    array = target.buffer
    completion, arrival = backend.start_download(buffer, array)
    pool.hold(completion, array)
    vars(target)["arrival"], target.__class__ = arrival, _Arriving
    target.changes += 1
    return True


def download(backend: Backend, spec: Spec, buffer: Buffer) -> Storage | None:
    """A pinned storage that is being filled, or None if the copy is for the caller to make at once."""
    pool = pool_of(backend)
    if pool is None or not spec.size or pool.used_bytes + spec.nbytes > MOST_BYTES_FOR_RESULTS:
        return None
    storage = pinned_storage(spec, pool.empty(spec.shape, spec.dtype.numpy))
    download_into(storage, backend, buffer)
    return storage

"""While a loader with `pin_memory` makes a batch, its large arrays go straight into pinned memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from minidl.autograd.modes import modes
from minidl.core.parallel import in_parts
from minidl.core.pinned import PinnedPool, is_pinned
from minidl.core.registry import EMBEDDED, current_backend, get_backend
from minidl.core.spec import Spec
from minidl.tensor import Tensor, from_host
from minidl.tensor.transfers import forbid_pinning, pinned_storage

_pool: ContextVar[PinnedPool | None] = ContextVar("minidl_loader_pool", default=None)


@contextmanager
def pinning_in(pool: PinnedPool | None) -> Iterator[None]:
    token = _pool.set(pool)
    try:
        yield
    finally:
        _pool.reset(token)


def stop_pinning() -> None:
    """For a worker, which may have been forked in the middle of a batch."""
    _pool.set(None)
    forbid_pinning()


def room_for(nbytes: int) -> np.ndarray:
    pool = _pool.get()
    return np.empty(nbytes, np.uint8) if pool is None else pool.empty((nbytes,), np.dtype(np.uint8))


def arrived(array: np.ndarray) -> Tensor:
    """A tensor on the current backend, from an array that nothing else holds."""
    if _pool.get() is None or modes.tracer is not None:
        return from_host(array)
    tensor = from_host(array, get_backend(EMBEDDED), private=True)
    tensor._storage.pinned = is_pinned(array)
    return tensor.to(current_backend(), non_blocking=True)


def pinned_rows(tensor: Tensor, rows: np.ndarray) -> Tensor | None:
    """`tensor[rows]` in one pass over the memory, or None if the batch is not to be pinned, or cannot be made so."""
    pool = _pool.get()
    if pool is None or tensor._backend.name != EMBEDDED or tensor.requires_grad or modes.tracer is not None:
        return None
    array = tensor._to_host()
    order = (0, *sorted(range(1, array.ndim), key=lambda axis: -array.strides[axis]))
    source = array.transpose(order)
    if not source.flags.c_contiguous:  # `take` would copy the whole data set first
        return None
    batch = pool.empty((len(rows), *source.shape[1:]), source.dtype)
    in_parts(lambda part: source.take(rows[part], 0, batch[part], "clip"), len(rows), batch.nbytes)  # "raise" buffers
    return pinned_storage(
        Spec((len(rows), *array.shape[1:]), tensor.dtype), batch.transpose(np.argsort(order))
    ).tensor()

"""Where a loaded tensor goes: `map_location`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minidl.core.errors import BackendUnavailableError
from minidl.core.registry import EMBEDDED, get_backend
from minidl.serialization.structure import CheckpointError
from minidl.tensor import DeviceLike, Tensor, backend_for, from_host

MapLocation = DeviceLike | Mapping[Any, DeviceLike] | Callable[[Tensor, str], Tensor | None] | None


def placed(array: np.ndarray, saved_on: str, target: MapLocation) -> Tensor:
    """A tensor of an array that nothing else holds. A process has one card, which stands for any saved one."""
    kind = saved_on.partition(":")[0]
    if callable(target):
        moved = target(from_host(array, get_backend(EMBEDDED), private=True), saved_on)
        if moved is not None:
            return moved
        target = None
    elif isinstance(target, Mapping):
        exact = {str(key): place for key, place in target.items()}
        target = exact.get(saved_on, {key.partition(":")[0]: place for key, place in exact.items()}.get(kind))
    if target is not None:
        return from_host(array, backend_for(target), private=True)
    try:
        return from_host(array, get_backend(kind[:80]), private=True)
    except BackendUnavailableError as error:
        raise CheckpointError(
            f"it was saved from {saved_on[:80]!r}, which doesn't work here; pass map_location='cpu' ({error})"
        ) from None

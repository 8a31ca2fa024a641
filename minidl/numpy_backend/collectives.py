"""Host arrays go to MPI as they are."""

from collections.abc import Callable

import numpy as np

from minidl.core.primitives import Collective

_started: dict[int, Callable[[], np.ndarray]] = {}  # by the identity of the pending array


def collective(primitive: Collective, vector: np.ndarray, *others: np.ndarray) -> tuple[np.ndarray, ...]:
    token = others[-1].copy()
    if primitive.phase == "finish":
        return _started.pop(id(others[0]))(), token
    wait = primitive.ranks.start(primitive.exchange, vector)
    if primitive.phase == "whole":
        return wait(), token
    copies = primitive.ranks.size if primitive.exchange.kind == "all_gather" else 1
    pending = np.broadcast_to(np.zeros((), vector.dtype), vector.size * copies)  # only its identity is used
    _started[id(pending)] = wait
    return pending, token

"""Large copies on the host, shared among a few threads. One core copies more slowly than a card trains."""

import os
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

_MOST_THREADS = min(max((os.cpu_count() or 1) // 2, 2), 8)
_BYTES_FOR_A_THREAD = 2 << 20


@cache
def _threads() -> Any:
    from concurrent.futures import ThreadPoolExecutor  # slow to import

    return ThreadPoolExecutor(_MOST_THREADS - 1, "minidl-copy")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.cache_clear)


def in_parts(copy: Callable[[slice], object], length: int, nbytes: int) -> None:
    """Calls `copy` on slices that cover `range(length)`. It should release the GIL, and move `nbytes` in all."""
    count = min(nbytes // _BYTES_FOR_A_THREAD, length, _MOST_THREADS)
    if count < 2:
        copy(slice(0, length))
        return
    own, *others = (slice(*ends) for ends in pairwise(length * at // count for at in range(count + 1)))
    futures = [_threads().submit(copy, part) for part in others]
    copy(own)
    for future in futures:
        future.result()

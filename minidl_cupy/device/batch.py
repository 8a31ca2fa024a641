"""Kernels that are built in the background, on every core, while their caller goes on planning."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Generic, TypeVar

from minidl.core.launch import find_launch
from minidl_cupy.device.kernel import Kernel

_MOST_AT_ONCE = 32  # past that a batch waits for its longest kernel, and each compiler takes memory
_PROGRESS_AFTER_SECONDS = 2

Built = TypeVar("Built")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Batch(Generic[Built]):
    def __init__(self, build: Callable[[Kernel], Built]) -> None:
        self.build = build
        self.pool = ThreadPoolExecutor(min(usable_cores(), _MOST_AT_ONCE))
        self.waits: dict[Kernel, Callable[[], Built]] = {}

    def add(self, kernels: Iterable[Kernel]) -> None:
        for kernel in kernels:
            if kernel not in self.waits:
                try:
                    self.waits[kernel] = self.pool.submit(self.build, kernel).result
                except RuntimeError:  # a pool takes no work once the main thread has ended, as in an exit handler
                    self.waits[kernel] = partial(self.build, kernel)

    def results(self) -> Iterator[tuple[Kernel, Built]]:
        """In the order of adding. A terminal shows the progress once it takes long."""
        results = ((kernel, wait()) for kernel, wait in self.waits.items())
        if len(self.waits) <= 1:
            return results
        from tqdm import tqdm

        label, quiet = "Compiling kernels", True if find_launch().rank else None  # None asks the terminal
        return iter(tqdm(results, label, len(self.waits), leave=False, delay=_PROGRESS_AFTER_SECONDS, disable=quiet))

    def close(self) -> None:
        """Drops the kernels that still wait, and waits for those under way."""
        self.pool.shutdown(cancel_futures=True)

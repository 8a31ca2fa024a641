"""The ranks of a job on the host: joined by mpi4py, or alone with no need of it.

One thread makes all MPI calls, in order, so an exchange runs while Python goes on. Before each, the ranks compare what
they are about to do. That turns most mistakes that would hang a job, or mix up its data, into an error that names them.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from types import TracebackType
from typing import Any, NoReturn

import numpy as np

from minidl.core import dtypes
from minidl.core.errors import DistError
from minidl.core.primitives.collectives import Exchange

_PURPOSE_BYTES = 80
_LEAVING = "the end of its script"
_SPINNING_SECONDS = 2e-4  # after which a waiting rank leaves its core to the others
_LONGEST_NAP = 2e-3
_FLUSHING_SECONDS = 0.2  # the launcher drops the output that it has not yet read when a job is aborted


def by_rank(descriptions: Iterable[str]) -> str:
    """As in "ranks 0, 2: this; rank 1: that"."""
    holders: dict[str, list[str]] = {}
    for rank, description in enumerate(descriptions):
        holders.setdefault(description, []).append(str(rank))
    return "; ".join(f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}: {text}" for text, ranks in holders.items())


def announce_end(rank: int, reason: str) -> None:
    with suppress(OSError, ValueError):  # a closed stream must not keep the job alive
        print(f"minidl: rank {rank} ends the job: {reason}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    time.sleep(_FLUSHING_SECONDS)


class Alone:
    rank, size, timeout = 0, 1, float("inf")

    def start(self, exchange: Exchange, vector: np.ndarray) -> Callable[[], np.ndarray]:
        return vector.copy

    def gather(self, purpose: str, value: Any) -> list[Any]:
        return [value]

    def abort(self, reason: str) -> NoReturn:
        announce_end(0, reason)
        os._exit(1)

    def __repr__(self) -> str:
        return "1"


class MpiRanks:
    timeout = float("inf")

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._comm = mpi, mpi.COMM_WORLD.Dup()  # our own, so that the user's MPI calls never meet ours
        self.rank, self.size = self._comm.rank, self._comm.size
        self._jobs: SimpleQueue[tuple[str, Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._gave_up: str | None = None
        self._pid = os.getpid()
        threading.Thread(target=self._serve, name="minidl-mpi", daemon=True).start()
        sys.excepthook = partial(self._on_exception, sys.excepthook)
        atexit.register(self._leave)

    def __repr__(self) -> str:
        return str(self.size)

    def start(self, exchange: Exchange, vector: np.ndarray) -> Callable[[], np.ndarray]:
        detail = {"all_reduce": f" ({exchange.op})", "broadcast": f" from rank {exchange.root}"}.get(exchange.kind, "")
        purpose = f"{exchange.kind}{detail} of {vector.size} {vector.dtype.name}"
        return self._submit(purpose, partial(self._exchange, exchange, np.ascontiguousarray(vector)))

    def gather(self, purpose: str, value: Any) -> list[Any]:
        from pickle import dumps, loads  # here, so that tensors are rebuilt by the caller's thread, on its card

        return list(map(loads, self._submit(purpose, partial(self._comm.allgather, dumps(value)))()))

    def abort(self, reason: str) -> NoReturn:
        announce_end(self.rank, reason)
        self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)

    def _exchange(self, exchange: Exchange, vector: np.ndarray) -> np.ndarray:
        if exchange.kind == "all_gather":
            result = np.empty(vector.size * self.size, vector.dtype)
            self._comm.Allgather(vector.view(np.uint8), result.view(np.uint8))
            return result
        if exchange.kind == "broadcast":
            result = vector.copy()
            self._comm.Bcast(result.view(np.uint8), exchange.root)
            return result
        # MPI has no 16-bit floats.
        wide = vector.astype(np.float32) if vector.dtype in (dtypes.float16.numpy, dtypes.bfloat16.numpy) else vector
        result = np.empty_like(wide)
        self._comm.Allreduce(wide, result, getattr(self._mpi, "SUM" if exchange.op == "avg" else exchange.op.upper()))
        with np.errstate(all="ignore"):
            if exchange.op == "avg":
                result /= self.size
            return result.astype(vector.dtype, copy=False)

    def _submit(self, purpose: str, work: Callable[[], Any]) -> Callable[[], Any]:
        if os.getpid() != self._pid:
            raise DistError(f"{purpose}: only a rank itself can communicate, not a worker process that it started")
        if self._gave_up:
            raise DistError(self._gave_up)
        future: Future[Any] = Future()
        self._jobs.put((purpose, work, future))

        def result() -> Any:
            if not wait([future], min(self.timeout, threading.TIMEOUT_MAX)).done:
                self._gave_up = f"rank {self.rank} waited {self.timeout:g} s for the others to reach {purpose}"
                raise DistError(self._gave_up)
            return future.result()

        return result

    def _serve(self) -> None:
        while True:
            purpose, work, future = self._jobs.get()
            try:
                self._meet(purpose)
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
            del work, future  # they hold the arrays

    def _meet(self, purpose: str) -> None:
        own = np.array([purpose], f"S{_PURPOSE_BYTES}")
        purposes = np.empty(self.size, own.dtype)
        request, began = self._comm.Iallgather(own.view(np.uint8), purposes.view(np.uint8)), time.perf_counter()
        while not request.Test():
            waited = time.perf_counter() - began
            if waited > _SPINNING_SECONDS:
                time.sleep(min(waited / 16, _LONGEST_NAP))
        if (purposes != own).any():
            found = by_rank(item.decode() for item in purposes)
            raise DistError(f"all ranks must make the same collective calls, but they have reached these: {found}")

    def _on_exception(
        self, earlier: Callable[..., Any], kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            earlier(kind, error, trace)
        finally:
            if os.getpid() == self._pid:
                self.abort(f"it raised {kind.__name__}")

    def _leave(self) -> None:
        """Waits for the others, however long they work alone. If they are waiting for this rank, the job ends."""
        if os.getpid() == self._pid and not self._mpi.Is_finalized():
            self.timeout = float("inf")
            try:
                self._submit(_LEAVING, lambda: None)()
            except (DistError, KeyboardInterrupt) as error:
                self.abort(str(error) or "it was interrupted")

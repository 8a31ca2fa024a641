"""Processes that make batches ahead of the training loop. Each answers its requests in order, on a pipe of its own."""

import gc
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from minidl.core.registry import EMBEDDED, set_backend
from minidl.utils.data.fetching import Fetcher
from minidl.utils.data.mailbox import Mailbox
from minidl.utils.data.pinning import stop_pinning
from minidl.utils.data.seeding import RandomStates, WorkerRandomness


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int
    dataset: Any


_info: WorkerInfo | None = None

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=gc.freeze)  # garbage that a fork inherits may hold what only the parent can free


def get_worker_info() -> WorkerInfo | None:
    """Inside a loader's worker: its `id`, `num_workers`, `seed` and copy of the `dataset`. Elsewhere, None."""
    return _info


class Request(NamedTuple):
    indices: Any
    seed: int
    resume_from: RandomStates | None  # given with a worker's first request of each pass, and only then


def _portable(error: Exception, number: int) -> Exception:
    note = f"Raised in DataLoader worker {number}:\n{traceback.format_exc()}"
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error


def _send_all(connection: Any, outbox: SimpleQueue[memoryview]) -> None:
    with suppress(OSError):  # the reader has gone
        while True:
            connection.send_bytes(outbox.get())


def _exit_with_parent() -> None:
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def _serve(connection: Any, info: WorkerInfo, fetcher: Fetcher, start: Callable[[int], None] | None) -> None:
    from threadpoolctl import threadpool_limits

    global _info
    _info = info
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops its workers
    threadpool_limits(1)  # workers share the cores, and OpenMP would wait for ever on threads that a fork lacks
    set_backend(EMBEDDED)
    stop_pinning()
    randomness = WorkerRandomness()
    randomness.seed(info.seed)
    # Sending from another thread lets the next batch start while a large one waits to be read.
    outbox: SimpleQueue[memoryview] = SimpleQueue()
    threading.Thread(target=_send_all, args=(connection, outbox), daemon=True).start()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        mailbox = Mailbox.received(connection)
        while True:
            (indices, seed, resume_from), slot = connection.recv()
            try:
                if start is not None:
                    randomness.watch(partial(start, info.id))
                    start = None
                if resume_from is not None:
                    fetcher.stream = None
                    randomness.set_states(resume_from)
                if fetcher.stream is None:  # a stream under way may have set a seed of its own
                    randomness.seed(seed)
                outbox.put(mailbox.pack((fetcher.fetch(indices), None, randomness.get_states()), slot))
            except Exception as error:
                outbox.put(mailbox.pack((None, _portable(error, info.id), randomness.get_states()), slot))


class Worker:
    """A process that calls `start(id)` once, and then fetches a batch for each request."""

    def __init__(self, context: Any, info: WorkerInfo, fetcher: Fetcher, start: Callable[[int], None] | None) -> None:
        import multiprocessing  # slow to import

        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self.id, self.died = info.id, False
        self.random_states: RandomStates = {}  # after the last answer that was taken
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, info, fetcher, start), daemon=True)
        self.process.start()
        far_end.close()
        self.mailbox = Mailbox.sent(self.connection, self.process.pid)

    def request(self, request: Request) -> None:
        with suppress(ConnectionError):  # a death is reported by `receive`, after the batches that came before it
            self.connection.send((request, self.mailbox.reserve()))

    def wait(self, timeout: float | None) -> None:
        """Returns once there is an answer or the process has gone."""
        from multiprocessing.connection import wait

        if not wait([self.connection, self.process.sentinel], timeout):
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds, waiting for worker {self.id}")

    def receive(self) -> Any:
        """After `wait`: the oldest answer not yet taken. Raises what the worker raised, or RuntimeError if it died."""
        try:
            message = self.connection.recv_bytes() if self.connection.poll() else None
        except (EOFError, OSError):
            message = None
        if message is None:
            self.died = True
            raise RuntimeError(self._obituary())
        batch, error, self.random_states = self.mailbox.unpack(message)
        try:
            if error is not None:
                raise error
        finally:
            del error  # a cycle through its traceback would keep the workers alive
        return batch

    def _obituary(self) -> str:
        self.process.join(1)
        code = self.process.exitcode or 0
        cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        return (
            f"DataLoader worker {self.id} (pid {self.process.pid}) exited unexpectedly with {cause}; "
            "it may have run out of memory. With num_workers=0 the failure happens in this process"
        )


def stop_workers(workers: list[Worker], owner: int) -> None:
    """Empties the list. Does nothing in a fork of the process `owner`, whose workers these are."""
    while workers and os.getpid() == owner:
        worker = workers.pop()
        worker.process.kill()
        worker.process.join()
        worker.connection.close()
        worker.mailbox.close()

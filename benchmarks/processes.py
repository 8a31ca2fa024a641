"""Objects and jobs that live in processes of their own, so that they work side by side and fail one by one."""

import fcntl
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from minidl_cupy.device.workers import AT_HOME

_SECONDS_TO_EXIT = 5


class RemoteError(Exception):
    """A call that raised, or whose process died or ran out of time."""


def _serve(connection: Connection, environment: dict[str, str], kind: type, arguments: tuple[Any, ...]) -> None:
    os.environ.update(environment)
    served = kind(*arguments)
    while request := connection.recv():
        method, *given = request
        try:
            connection.send((getattr(served, method)(*given), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


class Remote:
    """`kind(*arguments)` in a new process. `start` calls one of its methods, and `result` waits for that."""

    def __init__(self, kind: type, *arguments: Any, environment: dict[str, str], patience: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, environment, kind, arguments))
        self.process.start()
        theirs.close()
        self.patience, self.deadline = patience, 0.0

    def start(self, method: str, *arguments: Any) -> None:
        self.deadline = time.monotonic() + self.patience
        self._send((method, *arguments))

    def result(self) -> Any:
        try:
            if not self.connection.poll(max(0, self.deadline - time.monotonic())):
                self.process.kill()
                raise RemoteError(f"there was no answer in {self.patience:g} s")
            value, error = self.connection.recv()
        except (EOFError, OSError):
            self.process.join()
            raise RemoteError(f"its process ended with status {self.process.exitcode}") from None
        if error:
            raise RemoteError(error)
        return value

    def stop(self) -> None:
        self._send(None)

    def join(self) -> None:
        self.process.join(_SECONDS_TO_EXIT)
        self.process.kill()

    def _send(self, request: Any) -> None:
        try:
            self.connection.send(request)
        except OSError:
            self.process.kill()  # `result` will say so


class Turn:
    """A lock among processes, which a dying one gives up. It counts the seconds spent waiting for it.

    A process that holds it for more than `longest` seconds, if that is not 0, is ended.
    """

    def __init__(self, path: str, longest: int = 0) -> None:
        self.file, self.waited, self.longest = os.open(path, os.O_CREAT | os.O_RDWR), 0.0, longest

    def take(self) -> None:
        start = time.perf_counter()
        fcntl.flock(self.file, fcntl.LOCK_EX)
        self.waited += time.perf_counter() - start
        signal.alarm(self.longest)

    def leave(self, *_: object) -> None:
        signal.alarm(0)
        fcntl.flock(self.file, fcntl.LOCK_UN)

    __enter__, __exit__ = take, leave

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Holds it together with any others that do so, for work that leaves the card mostly idle."""
        fcntl.flock(self.file, fcntl.LOCK_SH)
        try:
            yield
        finally:
            self.leave()


class Outcome(NamedTuple):
    case: Any
    result: Any  # None if there is an error
    error: str
    seconds: float


def _keep_to_cores(slot: int, processes: int) -> None:
    """Or each process would start a compiler for every core of the machine."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        first, count = slot * len(cores) // processes, max(len(cores) // processes, AT_HOME)
        os.sched_setaffinity(0, {cores[at % len(cores)] for at in range(first, first + count)})


def _work(work: Callable[[Any], Any], cases: list[Any], slot: int, processes: int, results: Connection) -> None:
    _keep_to_cores(slot, processes)
    for case in cases:
        start = time.perf_counter()
        try:
            result, error = work(case), ""
        except Exception:
            result, error = None, traceback.format_exc()
        results.send(Outcome(case, result, error, time.perf_counter() - start))


def outcomes(work: Callable[[Any], Any], groups: list[list[Any]], processes: int, seconds: float) -> Iterator[Outcome]:
    """Of `work(case)`, as they come, until the time is up. Each group of cases has a process of its own."""
    context = multiprocessing.get_context("fork")  # this process never uses the card, and has done the slow imports
    waiting, processes = list(map(list, groups)), min(processes, len(groups))
    running: dict[Any, tuple[Any, list[Any], int]] = {}
    deadline = time.monotonic() + seconds
    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            while waiting and len(running) < processes:
                (receiver, sender), group = context.Pipe(duplex=False), waiting.pop(0)
                slot = min(set(range(processes)) - {taken for _, _, taken in running.values()})
                process = context.Process(target=_work, args=(work, group, slot, processes, sender))
                process.start()
                sender.close()
                running[receiver] = process, group, slot
            for receiver in wait(list(running), left):
                process, group, _ = running[receiver]
                try:
                    yield receiver.recv()
                    group.pop(0)
                    if group:
                        continue
                except EOFError:
                    pass
                process.join(_SECONDS_TO_EXIT)
                process.kill()
                del running[receiver]
                yield from (
                    Outcome(case, None, f"its process ended with status {process.exitcode}", 0) for case in group
                )
    finally:
        for process, _, _ in running.values():
            process.kill()

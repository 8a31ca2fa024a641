"""Objects that live in processes of their own, so that they work side by side and fail one by one."""

import fcntl
import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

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
    """A lock among processes, which a dying one gives up. It counts the seconds spent waiting for it."""

    def __init__(self, path: str) -> None:
        self.file, self.waited = os.open(path, os.O_CREAT | os.O_RDWR), 0.0

    def take(self) -> None:
        start = time.perf_counter()
        fcntl.flock(self.file, fcntl.LOCK_EX)
        self.waited += time.perf_counter() - start

    def leave(self, *_: object) -> None:
        fcntl.flock(self.file, fcntl.LOCK_UN)

    __enter__, __exit__ = take, leave

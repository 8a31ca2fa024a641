"""Python's `multiprocessing`, with PyTorch's `spawn`. Tensors reach another process as copies."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from minidl.core.launch import SPAWNED_RANK
from minidl.namespaces import missing

__all__ = ["ProcessContext", "ProcessExitedException", "ProcessRaisedException", "spawn", "start_processes"]

_GRACE_SECONDS = 5.0  # between asking a process to end and killing it


class ProcessException(Exception):
    def __init__(self, msg: str, error_index: int, pid: int, *details: Any) -> None:
        super().__init__(msg, error_index, pid, *details)
        self.msg, self.error_index, self.pid = msg, error_index, pid

    def __str__(self) -> str:
        return self.msg


class ProcessRaisedException(ProcessException):
    """A process raised an exception, whose traceback is in the message."""


class ProcessExitedException(ProcessException):
    """A process exited with a failing status, or a signal ended it."""

    def __init__(self, msg: str, error_index: int, pid: int, exit_code: int, signal_name: str | None = None) -> None:
        super().__init__(msg, error_index, pid, exit_code, signal_name)
        self.exit_code, self.signal_name = exit_code, signal_name


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(function: Callable[..., Any], index: int, arguments: Sequence[Any], errors: Connection) -> None:
    os.environ[SPAWNED_RANK] = str(index)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        function(index, *arguments)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)  # the parent has it too, and prints the one traceback
    except Exception:
        errors.send_bytes(traceback.format_exc().encode(errors="replace"))
        sys.exit(1)


class ProcessContext:
    """The processes of one `spawn`."""

    def __init__(self) -> None:
        self.processes: list[Any] = []
        self._errors: dict[Any, int] = {}  # pipes that may yet bring a traceback, with their processes' numbers
        self._running: dict[Any, int] = {}  # and so for sentinels

    def pids(self) -> list[int]:
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Waits for a process to end, and says whether all have. If one fails, it ends the others and raises."""
        ready = wait([*self._errors, *self._running], timeout) if self._running else []
        failures = [self._raised(pipe) for pipe in list(self._errors) if pipe.poll()]
        failures += [self._exited(self._running.pop(item)) for item in ready if item in self._running]
        if failure := next(filter(None, failures), None):
            self._stop(grace_period or 0)
            raise failure
        return not self._running

    def _raised(self, pipe: Connection) -> ProcessException | None:
        index = self._errors.pop(pipe)
        with pipe, suppress(EOFError, OSError):
            message = f"process {index} raised an exception:\n{pipe.recv_bytes().decode()}"
            return ProcessRaisedException(message, index, self.processes[index].pid)
        return None

    def _exited(self, index: int) -> ProcessException | None:
        process = self.processes[index]
        process.join()
        code = process.exitcode
        name = next((known.name for known in signal.Signals if known == -code), None)
        cause = f"exit code {code}" if code > 0 else f"signal {name or -code}"
        return (
            ProcessExitedException(f"process {index} ended with {cause}", index, process.pid, code, name)
            if code
            else None
        )

    def _stop(self, grace_period: float) -> None:
        for seconds, end in ((grace_period, "terminate"), (_GRACE_SECONDS, "kill")):
            deadline = time.monotonic() + seconds
            for process in self.processes:
                process.join(max(deadline - time.monotonic(), 0))
                getattr(process, end)()
        for process in self.processes:
            process.join()
        self._running.clear()
        self._errors.clear()


def start_processes(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Runs `fn(index, *args)` in each of `nprocs` new processes. Process i takes card i, unless it sets another."""
    if not isinstance(nprocs, int) or nprocs < 1:
        raise ValueError(f"spawn: nprocs must be 1 or more, got {nprocs!r}")
    starter: Any = multiprocessing.get_context(start_method)
    context = ProcessContext()
    try:
        for index in range(nprocs):
            errors, far_end = starter.Pipe(duplex=False)
            with far_end:
                process = starter.Process(target=_run, args=(fn, index, args, far_end), daemon=daemon)
                process.start()
            context.processes.append(process)
            context._errors[errors] = context._running[process.sentinel] = index
        while join and not context.join():
            pass
    except BaseException:
        context._stop(0)
        raise
    return None if join else context


spawn = start_processes


def __getattr__(name: str) -> Any:
    if not name.startswith("_") and hasattr(multiprocessing, name):
        return getattr(multiprocessing, name)
    raise missing(__name__, name, __all__)

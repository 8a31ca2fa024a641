"""The ranks of a job that met at a rendezvous. They exchange plain values, and no host tensors."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from minidl.core.errors import DistError
from minidl.core.primitives.collectives import Exchange
from minidl.distributed.mpi import announce_end, by_rank
from minidl.distributed.rendezvous.messages import encode, receive, send

USE_MPI = 'run pip install "minidl[mpi]", and start the job with mpiexec -n N or srun'
_FAREWELL_SECONDS = 2.0


class SocketRanks:
    """Before each exchange the ranks compare what they are about to do, as they do under MPI."""

    def __init__(self, rank: int, size: int, timeout: float, peers: dict[int, socket.socket]) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self._peers, self._pid = peers, os.getpid()
        self._gave_up: str | None = None

    def __repr__(self) -> str:
        return str(self.size)

    def start(self, exchange: Exchange, vector: np.ndarray) -> Callable[[], np.ndarray]:
        raise DistError(f"{exchange.kind}: tensors on the CPU need MPI; move them to the GPU, or {USE_MPI}")

    def gather(self, purpose: str, value: Any) -> list[Any]:
        if os.getpid() != self._pid:
            raise DistError(f"{purpose}: only a rank itself can communicate, not a worker process that it started")
        if self._gave_up:
            raise DistError(self._gave_up)
        own, deadline = encode([purpose, value]), time.monotonic() + self.timeout
        self._gave_up = f"rank {self.rank} was interrupted in {purpose}"  # a message may be cut in two
        try:
            if self.rank:
                problem, reached = self._talk(0, purpose, deadline, own)
                if problem:
                    raise DistError(problem)
            else:
                reached = [[purpose, value], *(self._talk(rank, purpose, deadline) for rank in self._peers)]
                self._tell_all(None, reached, deadline)
        except DistError as error:
            self._gave_up = str(error)
            if not self.rank:
                self._tell_all(self._gave_up, None, time.monotonic() + _FAREWELL_SECONDS)
            raise
        self._gave_up = None
        if any(other != purpose for other, _ in reached):
            found = by_rank(other for other, _ in reached)
            raise DistError(f"all ranks must make the same collective calls, but they have reached these: {found}")
        return [item for _, item in reached]

    def abort(self, reason: str) -> NoReturn:
        """The launcher ends the other ranks when this one fails."""
        announce_end(self.rank, reason)
        os._exit(1)

    def close(self) -> None:
        for connection in self._peers.values():
            connection.close()
        self._gave_up = "the process group has been destroyed"

    def _talk(self, rank: int, purpose: str, deadline: float, message: bytes = b"") -> Any:
        try:
            if message:
                send(self._peers[rank], message, deadline)
            return receive(self._peers[rank], deadline)
        except TimeoutError:
            awaited = f"rank {rank}" if rank else "the others"
            raise DistError(f"rank {self.rank} waited {self.timeout:g} s for {awaited} to reach {purpose}") from None
        except OSError as error:
            raise DistError(f"rank {rank} left the job before {purpose} ({error})") from None

    def _tell_all(self, problem: str | None, reached: Any, deadline: float) -> None:
        message = encode([problem, reached])
        for connection in self._peers.values():
            with suppress(OSError):  # a rank that has gone is missed at the next exchange
                send(connection, message, deadline)

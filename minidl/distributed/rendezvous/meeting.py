"""The first meeting: rank 0 listens until every other rank has connected, and then no longer."""

import socket
import time
from contextlib import ExitStack, suppress
from typing import Any

from minidl.core.errors import DistError
from minidl.distributed.rendezvous.messages import encode, receive, seconds_until, send
from minidl.distributed.rendezvous.places import Place

_GREETING = "minidl rendezvous 1"
_GREETING_SECONDS, _GREETING_BYTES = 2.0, 1024  # a rank greets at once, and tries again if it is turned away
_RETRY_SECONDS = 0.1


def _listen(place: Place, size: int) -> socket.socket:
    try:
        choices = socket.getaddrinfo(place.host, place.port, type=socket.SOCK_STREAM)
        family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=max(size, 128))
    except OSError as error:
        raise DistError(
            f"rank 0 cannot listen on {place} ({error}); give it an address of its own machine, and a free port"
        ) from None


def _greeting(connection: socket.socket, deadline: float) -> tuple[int, int] | None:
    """The caller's rank and world size, or None if it is no rank."""
    with suppress(OSError):
        match receive(connection, min(deadline, time.monotonic() + _GREETING_SECONDS), _GREETING_BYTES):
            case [greeting, int(rank), int(size)] if greeting == _GREETING:
                return rank, size
    return None


def _admit(
    listener: socket.socket, size: int, deadline: float, callers: list[socket.socket]
) -> dict[int, socket.socket]:
    """Adds every rank that calls to `callers`, so that it can be told how the meeting went."""
    peers: dict[int, socket.socket] = {}
    while len(peers) < size - 1:
        try:
            if time.monotonic() > deadline:
                raise TimeoutError
            listener.settimeout(seconds_until(deadline))
            connection, _ = listener.accept()
        except TimeoutError:
            absent = ", ".join(str(rank) for rank in range(1, size) if rank not in peers)
            raise DistError(f"the timeout has passed, and these ranks never joined: {absent}") from None
        if (said := _greeting(connection, deadline)) is None:
            connection.close()
            continue
        callers.append(connection)
        rank, their_size = said
        if their_size != size:
            raise DistError(f"rank 0 has world_size={size}, but rank {rank} has world_size={their_size}")
        if rank in peers or not 0 < rank < size:
            raise DistError(
                f"each rank from 0 to {size - 1} must join once, but another process says it is rank {rank}"
            )
        peers[rank] = connection
    return peers


def _answer(callers: list[socket.socket], problem: str | None) -> None:
    for connection in callers:
        with suppress(OSError):  # a rank that has gone is missed at the next exchange
            send(connection, encode([_GREETING, problem]), time.monotonic() + _GREETING_SECONDS)
        if problem:
            connection.close()


def _host(place: Place, size: int, deadline: float) -> dict[int, socket.socket]:
    callers: list[socket.socket] = []
    try:
        with _listen(place, size) as listener, ExitStack() as published:
            place.publish(listener.getsockname()[1], deadline)
            published.callback(place.withdraw)
            peers = _admit(listener, size, deadline, callers)
    except (DistError, OSError) as error:
        _answer(callers, str(error))
        raise DistError(f"the ranks could not meet at {place}: {error}") from None
    _answer(callers, None)
    return peers


def _call(place: Place, rank: int, size: int, deadline: float) -> tuple[socket.socket, Any]:
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(
            socket.create_connection(place.look_up(deadline), seconds_until(deadline))
        )
        send(connection, encode([_GREETING, rank, size]), deadline)
        match receive(connection, deadline):
            case [greeting, problem] if greeting == _GREETING:
                on_failure.pop_all()
                return connection, problem
        raise ConnectionError("something else is listening there")


def _visit(place: Place, rank: int, size: int, deadline: float) -> socket.socket:
    while True:
        try:
            connection, problem = _call(place, rank, size, deadline)
            break
        except OSError as error:
            if time.monotonic() + _RETRY_SECONDS > deadline:
                raise DistError(
                    f"the timeout has passed, and rank {rank} has not met the others at {place} ({error})"
                ) from None
            time.sleep(_RETRY_SECONDS)
    if problem:
        connection.close()
        raise DistError(f"the ranks could not meet at {place}: {problem}")
    return connection


def meet(place: Place, rank: int, size: int, timeout: float) -> dict[int, socket.socket]:
    """This rank's connections, by the rank at their other end: rank 0 has one to each of the others."""
    deadline = time.monotonic() + timeout
    peers = {0: _visit(place, rank, size, deadline)} if rank else _host(place, size, deadline)
    for connection in peers.values():
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return dict(sorted(peers.items()))

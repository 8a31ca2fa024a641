"""Where rank 0 listens, and how the others learn of it: the meanings of `init_method`."""

import os
import socket
import struct
from itertools import count
from pathlib import Path
from urllib.parse import unquote, urlsplit

from minidl.core.errors import DistError
from minidl.distributed.rendezvous.messages import read, seconds_until, send

_NAME = "init_process_group"


class Place:
    """A host and a port that every rank was given."""

    def __init__(self, host: str, port: int) -> None:
        self.host, self.port = host, port  # rank 0 takes any free port for 0

    def publish(self, port: int, deadline: float) -> None:
        """Rank 0 is listening."""

    def withdraw(self) -> None:
        """Rank 0 listens no more."""

    def look_up(self, deadline: float) -> tuple[str, int]:
        """Raises OSError until rank 0 has published."""
        return self.host, self.port

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class FilePlace(Place):
    """Rank 0 writes its address to a file, and removes it once all have come."""

    def __init__(self, path: Path) -> None:
        super().__init__(os.environ.get("MASTER_ADDR") or "127.0.0.1", 0)
        self.path = path

    def publish(self, port: int, deadline: float) -> None:
        self.path.write_text(f"{self.host} {port}\n")

    def withdraw(self) -> None:
        self.path.unlink(missing_ok=True)

    def look_up(self, deadline: float) -> tuple[str, int]:
        text = self.path.read_text(errors="replace")
        host, _, port = text.removesuffix("\n").partition(" ")
        if not (text.endswith("\n") and port.isdecimal()):
            raise ConnectionError("the file holds no address")
        return host, int(port)

    def __str__(self) -> str:
        return f"{self.host}, through {self.path} (on several machines, set MASTER_ADDR)"


class AgentPlace(Place):
    """torchrun holds MASTER_PORT itself, for a key-value store. So rank 0 leaves its own port in that store."""

    _VALIDATE, _SET, _GET, _CHECK = 0, 1, 3, 5  # the requests of PyTorch's TCPStore
    _MAGIC, _READY = 0x3C85F7CE, b"\0"
    _meetings = count()

    def __init__(self, host: str, store_port: int) -> None:
        super().__init__(host, 0)
        self.store_port = store_port
        self._key = f"/minidl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(self._meetings)}"

    @staticmethod
    def _text(text: str) -> bytes:
        return struct.pack("=Q", len(text)) + text.encode()

    def _ask(self, store: socket.socket, before: bytes, deadline: float) -> None:
        """Makes the requests `before`, and raises unless the key is set after them."""
        check = struct.pack("=BQ", self._CHECK, 1) + self._text(self._key)
        send(store, struct.pack("=BI", self._VALIDATE, self._MAGIC) + before + check, deadline)
        if read(store, 1, deadline) != self._READY:
            raise ConnectionError("torchrun's store does not have rank 0's port")

    def publish(self, port: int, deadline: float) -> None:
        with socket.create_connection((self.host, self.store_port), seconds_until(deadline)) as store:
            self._ask(store, bytes([self._SET]) + self._text(self._key) + self._text(str(port)), deadline)

    def look_up(self, deadline: float) -> tuple[str, int]:
        with socket.create_connection((self.host, self.store_port), seconds_until(deadline)) as store:
            self._ask(store, b"", deadline)
            send(store, bytes([self._GET]) + self._text(self._key), deadline)
            (length,) = struct.unpack("=Q", read(store, 8, deadline))
            return self.host, int(read(store, length, deadline))

    def __str__(self) -> str:
        return f"{self.host}, through torchrun's store on port {self.store_port}"


def _at(host: str, port: str, source: str) -> Place:
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise DistError(f"{_NAME}: {source} must give a host and a port from 1 to 65535, got {host!r} and {port!r}")
    is_agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and port == os.environ.get("MASTER_PORT")
    return (AgentPlace if is_agents else Place)(host, int(port))


def place_of(init_method: str | None) -> Place:
    url = urlsplit(init_method or "env://")
    if url.scheme == "env":
        return _at(os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", ""), "MASTER_ADDR and MASTER_PORT")
    if url.scheme == "tcp":
        return _at(url.hostname or "", url.netloc.rpartition(":")[2], "tcp://")
    if url.scheme == "file" and url.path and not url.netloc:
        return FilePlace(Path(unquote(url.path)))
    raise ValueError(f"{_NAME}: init_method must be 'env://', 'tcp://host:port' or 'file:///path', got {init_method!r}")

"""Plain values over a socket, as JSON after its length. Nothing that arrives is unpickled."""

import base64
import json
import socket
import time
from typing import Any

from minidl.core.errors import type_name

_LENGTH_BYTES, _BLOCK_BYTES = 8, 1 << 16
_MAKERS: dict[str, Any] = {"tuple": tuple, "set": set, "dict": dict, "bytes": base64.b64decode}


def _tagged(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is dict:
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if kind in (list, tuple, set):
        items = list(map(_tagged, value))
        return items if kind is list else {kind.__name__: items}
    raise TypeError(
        f"with no MPI, ranks exchange only None, numbers, str, bytes, and lists, tuples, sets and dicts of them, got "
        f"{type_name(value)}; convert it, as with tolist(), or start the job with mpiexec"
    )


def _untagged(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    return _MAKERS[tag](content)


def encode(value: Any) -> bytes:
    text = json.dumps(_tagged(value)).encode()
    return len(text).to_bytes(_LENGTH_BYTES) + text


def seconds_until(deadline: float) -> float:
    """As a socket's timeout: never 0, which would mean no waiting, and never more than it can hold."""
    return min(max(deadline - time.monotonic(), 1e-3), 1e9)


def send(connection: socket.socket, encoded: bytes, deadline: float) -> None:
    connection.settimeout(seconds_until(deadline))
    connection.sendall(encoded)


def read(connection: socket.socket, count: int, deadline: float) -> bytearray:
    """Memory grows with what arrives, and not with what was announced."""
    content = bytearray()
    while len(content) < count:
        connection.settimeout(seconds_until(deadline))
        block = connection.recv(min(count - len(content), _BLOCK_BYTES))
        if not block:
            raise ConnectionError("the other end has closed")
        content += block
    return content


def receive(connection: socket.socket, deadline: float, most_bytes: float = float("inf")) -> Any:
    """Raises TimeoutError, or another OSError if the connection ends or carries something else."""
    length = int.from_bytes(read(connection, _LENGTH_BYTES, deadline))
    try:
        if length > most_bytes:
            raise ValueError(f"it has {length} bytes")
        return json.loads(read(connection, length, deadline), object_hook=_untagged)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ConnectionError(f"the other end sent no message of minidl's ({error})") from None

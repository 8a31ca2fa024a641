"""Writing a file so that it is whole or untouched, and telling what a file is from its first bytes."""

import errno
import io
import json
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import IO, Literal

from minidl.serialization.structure import CheckpointError

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit

Format = Literal["safetensors", "zip", "legacy", "index"]

_PYTORCH: dict[tuple[bytes, ...], Format] = {
    (b"PK\x03\x04",): "zip",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "legacy",
}
_IMPOSTORS: dict[tuple[bytes, ...], str] = {
    (b"\x1f\x8b",): "it is gzipped; unpack it first",
    (b"version https://git-lfs",): "it is a Git LFS pointer, not the data; run `git lfs pull`",
    (b"<!DOCTYPE", b"<!doctype", b"<html", b"<HTML", b"<?xml"): "it is a web page, probably from a failed download",
}


def write_whole(stream: IO[bytes], data: bytes) -> None:
    """An unbuffered stream may take only part of what it is given, and on Linux never more than 2 GB."""
    if not isinstance(stream, io.RawIOBase):
        stream.write(data)
        return
    rest = memoryview(data)
    while rest:
        written = stream.write(rest)
        if not written:
            raise BlockingIOError(errno.EAGAIN, f"save: the stream did not take the last {len(rest):,} bytes")
        rest = rest[written:]


def is_special(path: Path) -> bool:
    """A pipe or a device, which must not be replaced."""
    return path.exists() and not path.is_file()


def write_atomically(path: Path, write: Callable[[IO[bytes]], None]) -> None:
    """Writes beside `path` and renames, so a crash or a full disk leaves the old file as it was."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        if target.exists() and not os.access(target, os.W_OK):  # renaming would ask only the folder's permission
            raise PermissionError(errno.EACCES, "the file is write-protected")
        with open(temporary, "xb") as file:
            if target.exists():
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, f"save: {error.strerror}; nothing was changed", str(path)) from None
    finally:
        if temporary.exists():
            temporary.unlink()


def format_of(path: Path) -> Format:
    """Safetensors comes first, since it starts with any bytes: the length of its header, and then an opening brace."""
    with open(path, "rb") as file:
        start, size = file.read(512), os.fstat(file.fileno()).st_size
    length, opens = int.from_bytes(start[:8], "little"), start[8:64].lstrip()[:1] == b"{"
    if opens and length <= min(size - 8, MAX_HEADER_BYTES):
        return "safetensors"
    if opens and length <= MAX_HEADER_BYTES:
        raise CheckpointError(f"it is cut short: its header alone claims {length:,} bytes, and the file has {size:,}")
    for signatures, format in _PYTORCH.items():
        if start.startswith(signatures):
            return format
    for signatures, message in _IMPOSTORS.items():
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(signatures):
            raise CheckpointError(message)
    if start[257:262] == b"ustar":
        raise CheckpointError("it is a tar archive; unpack it or, if PyTorch 0.1 wrote it, save it again in PyTorch")
    text = start.decode(json.detect_encoding(start), "replace")
    if re.match(r'\s*\{\s*"', text) or (size and path.suffix.lower() == ".json"):
        return "index"
    if opens:
        raise CheckpointError(f"its header claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    raise CheckpointError(
        f"it is neither safetensors nor from torch.save: it starts with {start[:16]!r}" if size else "it is empty"
    )

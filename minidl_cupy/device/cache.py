"""Checked files in the user's cache folder. Several processes may share it, and it need not be writable."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("MINIDL_CACHE") or platformdirs.user_cache_dir("minidl"))


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(section: str, key: str) -> bytes | None:
    """The entry's payload, or None if it is missing, damaged or was written for another key."""
    try:
        data = (cache_folder() / section / key).read_bytes()
    except OSError:
        return None
    payload = data[_DIGEST_BYTES:]
    return payload if data[:_DIGEST_BYTES] == _digest(key, payload) else None


def write(section: str, key: str, payload: bytes) -> None:
    """Stores an entry atomically. A cache only saves time, so failing to write one is no error."""
    folder = cache_folder() / section
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, key)
            draft.write_bytes(_digest(key, payload) + payload)
            draft.replace(folder / key)

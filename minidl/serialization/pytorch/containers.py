"""The two layouts of a file: a zip archive since PyTorch 1.6, and before that five pickles and then the storages."""

import io
import mmap
import os
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from minidl.serialization.placing import MapLocation
from minidl.serialization.pytorch.allowed import check_globals
from minidl.serialization.pytorch.objects import Builder
from minidl.serialization.pytorch.pickles import Pickle
from minidl.serialization.pytorch.storages import Storages, Stored, stored
from minidl.serialization.structure import CheckpointError

MAX_COMPRESSION = 32  # torch.save compresses nothing, and trained weights shrink by about a tenth
SPARE_BYTES = 2**26  # what a small archive may unpack to all the same
SPARE_PICKLE_BYTES = 2**18

_LEGACY_MAGIC, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
_BLOCK_BYTES = 2**20


def _read(file: IO[bytes], count: int) -> np.ndarray:
    data = np.empty(count, np.uint8)
    for start in range(0, count, _BLOCK_BYTES):
        wanted = min(_BLOCK_BYTES, count - start)
        block = file.read(wanted)
        if len(block) < wanted:
            raise CheckpointError(f"it is cut short: a part of {count:,} bytes ends after {start + len(block):,}")
        data[start : start + wanted] = np.frombuffer(block, np.uint8)
    return data


def _contents(pickle: Pickle, read: Callable[[Stored], np.ndarray], byte_order: str, map_location: MapLocation) -> Any:
    return Builder(pickle, Storages(read, byte_order != sys.byteorder, map_location)).build(pickle.root)


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError, OSError) as error:
        raise CheckpointError(f"it is a zip archive that is damaged or cut short ({str(error)[:200]})") from None


class _Archive:
    def __init__(self, file: IO[bytes]) -> None:
        with _as_damage():
            self._zip = zipfile.ZipFile(file)
        self._entries = {entry.filename: entry for entry in self._zip.infolist()}
        pickles = [name for name in self._entries if name.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            held = ", ".join(repr(name[:60]) for name in list(self._entries)[:3])
            raise CheckpointError(f"it is a zip archive, but not one from torch.save: it holds {held}; unpack it first")
        self._folder = pickles[0].removesuffix("data.pkl")
        if self.has("constants.pkl"):
            raise CheckpointError(
                "it is a TorchScript program, which is code; in PyTorch, save torch.jit.load(path).state_dict()"
            )
        self._check_sizes(os.fstat(file.fileno()).st_size, self._entries[pickles[0]])

    def _check_sizes(self, size: int, pickle: zipfile.ZipInfo) -> None:
        entries = self._entries.values()
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
            raise CheckpointError("it is compressed by another method than deflate; zip it again with `zip -0`")
        packed = sum(entry.compress_size if entry.compress_type else entry.file_size for entry in entries)
        if packed > size:
            raise CheckpointError(f"it is damaged: its entries claim {packed:,} bytes, and the file has {size:,}")
        unpacked, limit = sum(entry.file_size for entry in entries), MAX_COMPRESSION * size
        if unpacked > max(limit, SPARE_BYTES) or pickle.file_size > max(limit, SPARE_PICKLE_BYTES):
            raise CheckpointError(
                f"its {size:,} bytes would unpack to {unpacked:,}, more than {MAX_COMPRESSION} times as many; "
                "if you trust it, zip it again with `zip -0`"
            )

    def has(self, name: str) -> bool:
        return self._folder + name in self._entries

    def read(self, name: str, expected: int | None = None) -> np.ndarray:
        if not self.has(name):
            raise CheckpointError(f"it is damaged: the archive lacks {name!r}")
        entry = self._entries[self._folder + name]
        if expected not in (None, entry.file_size):
            raise CheckpointError(f"it is damaged: {name!r} should have {expected:,} bytes, not {entry.file_size:,}")
        if entry.CRC == 0:  # written under set_crc32_options(False); zipfile checks only a sum that is there
            del entry.CRC
        with _as_damage(), self._zip.open(entry) as file:
            return _read(file, entry.file_size)


def read_zip(path: Path, map_location: MapLocation) -> Any:
    with open(path, "rb") as file:
        archive = _Archive(file)
        pickle = Pickle(io.BytesIO(archive.read("data.pkl").tobytes()))
        check_globals(pickle)
        order = archive.read("byteorder").tobytes().decode("latin-1") if archive.has("byteorder") else "little"
        if order not in ("little", "big"):
            raise CheckpointError(f"it is damaged: its byte order is {order[:20]!r}")
        return _contents(pickle, lambda each: archive.read(f"data/{each.key}", each.nbytes), order, map_location)


def _legacy_offsets(file: IO[bytes], pickle: Pickle, keys: Any) -> dict[str, int]:
    """Each storage is its count of elements, in 8 bytes, and then those elements."""
    storages = {storage.key: storage for storage in map(stored, reversed(pickle.references))}
    if type(keys) is not list or not all(type(key) is str and len(key) < 200 for key in keys):
        raise CheckpointError("it is damaged: it has no list of its storages")
    if sorted(keys) != sorted(storages):
        raise CheckpointError("it is damaged: it lists other storages than it uses")
    offsets, size = {}, os.fstat(file.fileno()).st_size
    for key in keys:
        offsets[key] = file.tell() + 8
        end = offsets[key] + storages[key].nbytes
        if end > size:
            raise CheckpointError(f"it is cut short: a storage ends at byte {end:,}, and the file has {size:,}")
        if int.from_bytes(file.read(8), "little") != storages[key].size:
            raise CheckpointError(f"it is damaged: storage {key!r} has two sizes")
        file.seek(end)
    if any(stored(reference).nbytes != storages[stored(reference).key].nbytes for reference in pickle.references):
        raise CheckpointError("it is damaged: a storage has two sizes")
    return offsets


def read_legacy(path: Path, map_location: MapLocation) -> Any:
    with open(path, "rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:  # whose `read` stops at the file's end
            if Pickle(mapped).root != _LEGACY_MAGIC or Pickle(mapped).root != _LEGACY_VERSION:
                raise CheckpointError("it is a plain pickle, not a file from torch.save, and unpickling can run code")
            Pickle(mapped)  # facts of the machine that wrote it; the data is little-endian on all
            pickle = Pickle(mapped)
            check_globals(pickle)
            keys = Pickle(mapped).root
            file.seek(mapped.tell())
        offsets = _legacy_offsets(file, pickle, keys)

        def read(storage: Stored) -> np.ndarray:
            file.seek(offsets[storage.key])
            return _read(file, storage.nbytes)

        return _contents(pickle, read, "little", map_location)

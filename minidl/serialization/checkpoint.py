"""A checkpoint is a safetensors file whose metadata says how its tensors nest."""

import io
import json
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from minidl.core.registry import current_backend
from minidl.core.spec import MAX_ELEMENTS, MAX_RANK
from minidl.serialization import checksum
from minidl.serialization.files import format_of, is_special, write_atomically
from minidl.serialization.placing import MapLocation, placed
from minidl.serialization.shards import read_shards
from minidl.serialization.structure import CheckpointError, Decoder, Encoder
from minidl.serialization.writer import Writer
from minidl.tensor import Tensor, device

FORMAT_VERSION = 2  # which added whole modules. A file without one has version 1, for older releases to read.
METADATA_KEY = "minidl"
TENSOR_TYPES = ("F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U8", "BOOL")
ARRAY_TYPES = (*TENSOR_TYPES, "U16", "U32", "U64")

File = str | os.PathLike[str] | IO[bytes]


def _is_binary_stream(f: object, method: str) -> bool:
    return hasattr(f, method) and not isinstance(f, io.TextIOBase)


def save(obj: Any, f: File) -> None:
    """Writes nested tensors and plain values to a path, atomically, or to a binary stream."""
    if not isinstance(f, str | os.PathLike) and not _is_binary_stream(f, "write"):
        raise TypeError(f"save: takes (obj, f), where f is a path or a binary stream, got a {type(f).__name__} as f")
    encoder = Encoder()
    contents = encoder.document(obj)
    document = {"version": FORMAT_VERSION if encoder.modules else 1, "has_checksum": True, **contents}
    writer = Writer(encoder.arrays, {METADATA_KEY: json.dumps(document, separators=(",", ":"))})
    if not isinstance(f, str | os.PathLike):
        writer.to_stream(f)
    elif is_special(Path(f)):
        with open(f, "wb") as stream:
            writer.to_stream(stream)
    else:
        write_atomically(Path(f), writer.to_new_file)


def load(
    f: File, map_location: MapLocation = None, *, weights_only: bool | None = None, mmap: bool | None = None
) -> Any:
    """Reads what `save` or `torch.save` wrote. Any other safetensors file, or an index of shards, gives a dict.

    Tensors go where they were saved from (the current backend, for other safetensors files), or where `map_location`
    says: a device, a dict from device to device, or a function of (host tensor, saved device). No file can run code.
    With `weights_only=False`, a whole module from `save` may be of any class that is defined. Tensors never stay mapped
    to a file, so `mmap` changes nothing.
    """
    read = partial(_read_file, map_location=map_location, trusted=weights_only is False)
    if isinstance(f, str | os.PathLike):
        return _load_path(Path(f), repr(os.fspath(f)), read, in_its_folder=True)
    if not _is_binary_stream(f, "read"):
        raise TypeError(f"load: f must be a path or a binary stream, got a {type(f).__name__}")
    import shutil
    import tempfile

    with tempfile.TemporaryDirectory() as folder:  # the library reads metadata from files only
        path = Path(folder, "stream")
        with open(path, "wb") as copy:
            shutil.copyfileobj(f, copy)
        return _load_path(path, "the stream", read, in_its_folder=False)


def _load_path(path: Path, label: str, read: Callable[[Path], Any], in_its_folder: bool) -> Any:
    try:
        if in_its_folder and format_of(path) == "index":
            return read_shards(path, read)
        return read(path)
    except CheckpointError as error:
        raise CheckpointError(f"load: cannot read {label}: {error}") from None


def _read_file(path: Path, map_location: MapLocation, trusted: bool) -> Any:
    format = format_of(path)
    if format == "index":
        raise CheckpointError("it is JSON; for an index of shards, give load its own path")
    if format != "safetensors":
        from minidl.serialization.pytorch.containers import read_legacy, read_zip  # slow to import

        return (read_zip if format == "zip" else read_legacy)(path, map_location)
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            return _Reader(file, map_location).contents(checksum.verify(path), trusted)
    except SafetensorError as error:
        raise CheckpointError(f"it is damaged or cut short ({str(error)[:200]})") from None


def _document(structure: str) -> Any:
    try:
        document = json.loads(structure)
    except (ValueError, RecursionError):
        raise CheckpointError("its structure is not JSON, or is nested too deeply") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise CheckpointError(
            f"it has format version {version}, and this minidl reads {FORMAT_VERSION}; upgrade minidl"
        )
    if version not in (1, FORMAT_VERSION) or "root" not in document:
        raise CheckpointError("its structure has no valid format version, or no root")
    return document


class _Reader:
    """Reads each stored tensor once, however often the structure names it."""

    def __init__(self, file: Any, map_location: MapLocation) -> None:
        self.file, self.map_location, self.names = file, map_location, set(file.keys())
        self.tensors: dict[str, Tensor] = {}

    def contents(self, verified: bool, trusted: bool) -> Any:
        structure = (self.file.metadata() or {}).get(METADATA_KEY)
        if structure is None:
            here = str(device(current_backend().name))
            return {name: self.tensor(name, here) for name in sorted(self.names)}
        document = _document(structure)
        if document.get("has_checksum") and not verified:  # or damage to the checksum's name would switch it off
            raise CheckpointError("it is damaged, or was edited after it was saved: its checksum is gone or has moved")
        return Decoder(self.tensor, self.array, trusted).document(document)

    def array(self, name: str) -> np.ndarray:
        return self._read(name, ARRAY_TYPES)

    def tensor(self, name: str, saved_on: str) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = placed(self._read(name, TENSOR_TYPES), saved_on, self.map_location)
        return self.tensors[name]

    def _read(self, name: str, allowed: tuple[str, ...]) -> np.ndarray:
        if name not in self.names:
            raise CheckpointError(f"its structure names a tensor {name[:80]!r} that it doesn't hold")
        entry = self.file.get_slice(name)
        dtype, shape = entry.get_dtype(), entry.get_shape()
        if dtype not in allowed:
            raise CheckpointError(f"tensor {name[:80]!r} has dtype {dtype}; minidl reads {', '.join(allowed)}")
        # The file's length bounds every shape but an empty one.
        if len(shape) > MAX_RANK or math.prod(filter(None, shape)) > MAX_ELEMENTS:
            raise CheckpointError(f"tensor {name[:80]!r} has more than {MAX_RANK} axes, or an impossible size")
        array = self.file.get_tensor(name)
        return np.asarray(array.view(np.uint8) != 0) if dtype == "BOOL" else array

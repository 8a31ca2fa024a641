"""A state dict in several files, with a JSON index whose `weight_map` gives the file of each tensor."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from minidl.serialization.files import MAX_HEADER_BYTES
from minidl.serialization.structure import CheckpointError


def _weight_map(index: Path) -> dict[str, str]:
    if index.stat().st_size > MAX_HEADER_BYTES:
        raise CheckpointError(f"it is JSON, and an index of shards may take {MAX_HEADER_BYTES:,} bytes")
    try:
        document = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"it is not valid JSON ({str(error)[:200]})") from None
    files = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise CheckpointError("it is JSON, but no index of shards: it has no 'weight_map' from tensors to file names")
    return files


def _shard(index: Path, name: str) -> Path:
    """Links are followed, since the Hub's cache is made of them."""
    # Windows knows every separator, and drives.
    if PureWindowsPath(name).name != name or not name.isprintable() or len(name.encode()) > 255:
        raise CheckpointError(f"a shard must be a file in the index's own folder, got {name[:300]!r}")
    if not (index.parent / name).is_file():
        raise CheckpointError(f"its shard {name!r} is missing from {str(index.parent)!r}")
    return index.parent / name


def read_shards(index: Path, read: Callable[[Path], Any]) -> dict[str, Any]:
    files = _weight_map(index)
    keys: defaultdict[str, list[str]] = defaultdict(list)
    for key, name in files.items():
        keys[name].append(key)
    paths = {name: _shard(index, name) for name in keys}
    state = dict.fromkeys(files)
    for name, path in paths.items():
        try:
            shard = read(path)
        except CheckpointError as error:
            raise CheckpointError(f"in its shard {name!r}: {error}") from None
        for key in keys[name]:
            if not isinstance(shard, Mapping) or key not in shard:
                raise CheckpointError(f"its shard {name!r} lacks the tensor {key[:200]!r}")
            state[key] = shard[key]
    return state

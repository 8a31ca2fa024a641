"""From a list of samples to one batch."""

import copy
import operator
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from minidl import ops
from minidl.tensor import Tensor, from_host
from minidl.utils.data.pinning import arrived


def _mapping_like(model: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    try:
        return type(model)(items)  # type: ignore[call-arg]
    except TypeError:
        return items


def _sequence_like(model: Sequence[Any], items: list[Any]) -> Any:
    """As in PyTorch, a named tuple keeps its type and a plain one becomes a list."""
    return type(model)(*items) if hasattr(model, "_fields") else items


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSU"
    # Another library's tensors, as torchvision's data sets and transforms give them.
    return hasattr(value, "__dlpack__") and hasattr(value, "__array__") and not isinstance(value, Tensor)


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks tensors, arrays and numbers along a new first axis, through any nesting of lists, tuples and dicts."""
    first = batch[0]
    if isinstance(first, Tensor):
        return ops.stack(list(batch))
    if isinstance(first, str | bytes):
        return batch
    if _is_numeric(first) or isinstance(first, int | float):
        arrays = [np.asarray(sample) for sample in batch]
        shapes = {array.shape for array in arrays}
        if len(shapes) > 1:
            raise RuntimeError(f"default_collate: the arrays of a batch must have one shape, got {sorted(shapes)}")
        return arrived(np.array(arrays))
    if isinstance(first, Mapping):
        return _mapping_like(first, {key: default_collate([sample[key] for sample in batch]) for key in first})
    if isinstance(first, Sequence):
        lengths = {len(sample) for sample in batch}
        if len(lengths) > 1:
            raise RuntimeError(f"default_collate: the lists of a batch must have one length, got {sorted(lengths)}")
        return _sequence_like(first, [default_collate(column) for column in zip(*batch, strict=True)])
    raise TypeError(
        f"default_collate: takes tensors, numeric arrays, numbers, strings, dicts and lists, "
        f"got {type(first).__name__}; convert it in the data set, or pass a collate_fn"
    )


def pinned(data: Any) -> Any:
    """A batch with its host tensors pinned. As in PyTorch, an object with a `pin_memory` method pins itself."""
    if hasattr(data, "pin_memory") and not _is_numeric(data):
        return data.pin_memory()
    if not isinstance(data, Mapping | list | tuple):
        return data
    old = list(data.values() if isinstance(data, Mapping) else data)
    new = list(map(pinned, old))
    if all(map(operator.is_, old, new)):
        return data
    if isinstance(data, MutableMapping):
        data = copy.copy(data)
        data.update(zip(list(data), new, strict=True))
        return data
    if isinstance(data, Mapping):
        return _mapping_like(data, dict(zip(data, new, strict=True)))
    return tuple(new) if type(data) is tuple else _sequence_like(data, new)


def default_convert(data: Any) -> Any:
    """Turns the arrays in one sample into tensors."""
    if _is_numeric(data):
        return from_host(np.asarray(data))
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: default_convert(value) for key, value in data.items()})
    if isinstance(data, list | tuple):
        return _sequence_like(data, [default_convert(value) for value in data])
    return data

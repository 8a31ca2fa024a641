"""The storages that a pickle refers to, and tensors on them. Each is read once, and its tensors share its memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.spec import MAX_ELEMENTS, MAX_RANK, Shape, Spec
from minidl.serialization.placing import MapLocation, placed
from minidl.serialization.pytorch.pickles import Global, Reference
from minidl.serialization.structure import CheckpointError
from minidl.tensor import Tensor
from minidl.tensor.layouts import Layout, steps_to
from minidl.tensor.strides import Strides, is_dense, memory_order, unless_row_major
from minidl.tensor.views import ViewChain

_KINDS = ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
STORAGE_DTYPES = {
    f"{module}.{kind}Storage": dtype
    for module in ("torch", "torch.cuda")
    for kind, dtype in zip(_KINDS, dtypes.ALL, strict=True)
}


@dataclass(frozen=True)
class Stored:
    key: str
    dtype: DType
    device: str
    size: int  # in elements
    start: int = 0  # before PyTorch 0.4, a storage could be a part of another

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def are_counts(*values: Any) -> bool:
    return all(type(value) is int and 0 <= value <= MAX_ELEMENTS for value in values)


def stored(reference: Reference) -> Stored:
    match reference.id:
        case ("storage", Global(kind), str(key), str(device), size) | (
            "storage", Global(kind), str(key), str(device), size, None
        ):  # fmt: skip
            start = 0
        case ("storage", Global(kind), str(key), str(device), size, (_, start, _)):
            pass
        case _:
            raise CheckpointError("it refers to something that is no storage")
    if kind not in STORAGE_DTYPES or not are_counts(size, start) or len(key) + len(device) > 200:
        raise CheckpointError(f"storage {key[:80]!r} has no valid name, type or size")
    return Stored(key, STORAGE_DTYPES[kind], device, size, start)


def _check_layout(storage: Stored, offset: int, shape: Shape, strides: Strides) -> None:
    if len(shape) > MAX_RANK or len(strides) != len(shape) or not are_counts(offset, *shape, *strides):
        raise CheckpointError(f"a tensor has more than {MAX_RANK} axes, or no valid sizes and strides")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise CheckpointError(f"a tensor has the impossible size {shape}")
    last = storage.start + offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 not in shape and last >= storage.size:
        raise CheckpointError(
            f"a tensor of shape {shape}, strides {strides} and offset {offset} leaves its storage of {storage.size:,}"
        )


class Storages:
    """`read` gives a storage's bytes, as an array of uint8 that nothing else holds."""

    def __init__(self, read: Callable[[Stored], np.ndarray], swapped: bool, map_location: MapLocation) -> None:
        self._read, self._swapped, self._map_location = read, swapped, map_location
        self._loaded: dict[str, tuple[Stored, Tensor]] = {}

    def tensor(self, storage: Stored, offset: int, shape: Shape, strides: Strides) -> Tensor:
        _check_layout(storage, offset, shape, strides)
        offset = 0 if 0 in shape else offset + storage.start
        if storage.key not in self._loaded:
            # Most storages have one tensor. With its shape, a backend can give them the layout that it likes.
            fills = storage.size > 0 and math.prod(shape) == storage.size and is_dense(shape, strides)
            whole = self._load(storage, shape, strides) if fills else self._load(storage, (storage.size,), (1,))
            self._loaded[storage.key] = storage, whole
        first, whole = self._loaded[storage.key]
        if storage.size == first.size == 0 and storage.dtype is not first.dtype:  # PyTorch allows it
            whole = whole.to(storage.dtype)
        elif (storage.dtype, storage.size) != (first.dtype, first.size):
            raise CheckpointError(f"storage {storage.key!r} has two types or sizes")
        layout = Layout(shape, strides, offset, whole._layout.origin)
        if layout == whole._layout:
            return whole.detach()
        # Not read until it is used, since overlapping windows may be far larger than the file.
        return whole._storage.tensor(ViewChain(steps_to(layout), layout, layout, True), Spec(shape, whole.dtype))

    def _load(self, storage: Stored, shape: Shape, strides: Strides) -> Tensor:
        data = self._read(storage)
        if storage.dtype is dtypes.bool_:
            np.minimum(data, 1, out=data)
        if self._swapped:
            data.view(f"u{storage.dtype.itemsize}").byteswap(inplace=True)
        order = memory_order(strides)
        array = data.view(storage.dtype.numpy).reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        whole = placed(array, storage.device, self._map_location)
        if not isinstance(whole, Tensor) or whole.shape != shape:
            raise TypeError(f"load: map_location must return None or a tensor of the shape that it was given, {shape}")
        whole = whole.detach()
        return (whole if whole._view is None else whole.clone())._restride(unless_row_major(shape, strides))

"""Collections of samples."""

import math
import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np

from minidl import ops
from minidl.tensor import Tensor, from_host
from minidl.utils.data.arguments import draw_seed
from minidl.utils.data.pinning import pinned_rows

Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """Samples by index. A subclass defines `__getitem__` and `__len__`, and may define `__getitems__` for a list."""

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: "Dataset[Sample]") -> "ConcatDataset[Sample]":
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample]):
    """A stream of samples. Every worker runs `__iter__`, so share the stream out with `get_worker_info`."""

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample i is row i of each tensor. A DataLoader takes whole batches from it, on the tensors' own device."""

    def __init__(self, *tensors: Tensor) -> None:
        if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
            given = [type(tensor).__name__ for tensor in tensors]
            raise TypeError(f"TensorDataset: takes one or more tensors, got {given}")
        shapes = [tuple(tensor.shape) for tensor in tensors]
        if not all(shape and shape[:1] == shapes[0][:1] for shape in shapes):
            raise ValueError(f"TensorDataset: the tensors' first axes must have one size, got shapes {shapes}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Sample]):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Dataset[Sample], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Sample:
        return self.dataset[[self.indices[at] for at in index] if isinstance(index, list) else self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Sample]):
    """Several data sets, end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise ValueError("ConcatDataset: takes one or more data sets that can be indexed")
        self.cumulative_sizes = list(accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Sample:
        if not -len(self) <= index < len(self):
            raise IndexError(f"ConcatDataset: index {index} is out of range for {len(self)} samples")
        index = int(index) % len(self)
        part = bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


def random_split(dataset: Any, lengths: Sequence[float], generator: ops.Generator | None = None) -> list[Subset[Any]]:
    """Deals the samples into subsets. `lengths` are counts, or fractions that sum to 1."""
    total, counts = len(dataset), list(lengths)
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * share) for share in lengths]
        for extra in range(total - int(sum(counts))):
            counts[extra % len(counts)] += 1
    if sum(counts) != total or any(length < 0 for length in lengths) or any(count % 1 for count in counts):
        raise ValueError(f"random_split: lengths must be counts that sum to {total} or fractions of 1, got {lengths}")
    order = np.random.default_rng(draw_seed(generator)).permutation(total).tolist()
    return [
        Subset(dataset, order[int(end - count) : int(end)])
        for count, end in zip(counts, accumulate(counts), strict=True)
    ]


def _indexes_like(dataset: Any, kind: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is kind.__getitem__ and not hasattr(dataset, "__getitems__")


def holds_tensors(dataset: Any) -> bool:
    """Whether this is a TensorDataset, or a subset of one, whose indexing no subclass has changed."""
    while _indexes_like(dataset, Subset):
        dataset = dataset.dataset
    return _indexes_like(dataset, TensorDataset)


def _through_subsets(dataset: Any, indices: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    while _indexes_like(dataset, Subset):
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    return dataset, indices


def samples_at(dataset: Any, indices: Sequence[Any]) -> Any:
    dataset, indices = _through_subsets(dataset, indices)
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def rows_at(dataset: Any, indices: Sequence[Any]) -> list[Tensor]:
    """The collated batch of a data set that `holds_tensors`: one gather for each tensor."""
    dataset, indices = _through_subsets(dataset, indices)
    rows, size = np.array([operator.index(index) for index in indices], np.int64), len(dataset)
    outside = rows[(rows < -size) | (rows >= size)]
    if outside.size:
        raise IndexError(f"TensorDataset: index {outside[0]} is out of range for {size} samples")
    placed = {backend: from_host(rows % size, backend) for backend in {tensor._backend for tensor in dataset.tensors}}
    columns = [(tensor, pinned_rows(tensor, rows % size)) for tensor in dataset.tensors]
    return [ops.index_select(tensor, 0, placed[tensor._backend]) if got is None else got for tensor, got in columns]

"""Orders in which to visit a data set. Each can save its place in a pass, and go on from there."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from minidl import ops
from minidl.tensor import Tensor
from minidl.utils.data.arguments import draw_seed, whole_number

Index = TypeVar("Index", covariant=True)


class Sampler(Generic[Index]):
    """Yields indices. A subclass defines `__iter__`, and usually `__len__`."""

    def __init__(self, data_source: Sized | None = None) -> None:
        """Keeps nothing. Subclasses written for PyTorch pass their data up."""

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class ResumableSampler(Sampler[int]):
    """A sampler whose pass follows from one seed, so that its place is two numbers."""

    _seed: int | None = None  # None between passes
    _position = 0
    _resuming = False

    def _new_seed(self) -> int:
        return 0

    def _order(self, seed: int) -> Sequence[int]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[int]:
        if not self._resuming or self._seed is None:
            self._seed, self._position = self._new_seed(), 0
        self._resuming = False
        order = self._order(self._seed)
        for position in range(self._position, len(order)):
            self._position = position + 1
            yield order[position]
        self._seed, self._position = None, 0

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "position": self._position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next pass is the rest of the saved one."""
        position = whole_number(type(self).__name__, "the saved position", state_dict["position"], 0)
        self._seed, self._position, self._resuming = state_dict["seed"], position, True


class SequentialSampler(ResumableSampler):
    """0, 1, 2, ..."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def _order(self, seed: int) -> Sequence[int]:
        return range(len(self))

    def __len__(self) -> int:
        return len(self.data_source)


class _DrawingSampler(ResumableSampler):
    generator: ops.Generator | None

    def _new_seed(self) -> int:
        return draw_seed(self.generator)


class RandomSampler(_DrawingSampler):
    """A new shuffle on each pass. Without replacement, `num_samples` past the data's length starts another shuffle."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: ops.Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = None if num_samples is None else whole_number("RandomSampler", "num_samples", num_samples)
        if len(data_source) == 0:
            raise ValueError("RandomSampler: cannot shuffle a data set with no samples")

    @property
    def num_samples(self) -> int:
        return self._num_samples or len(self.data_source)

    def _order(self, seed: int) -> Sequence[int]:
        random, size = np.random.default_rng(seed), len(self.data_source)
        if self.replacement:
            return random.integers(size, size=len(self)).tolist()
        shuffles = [random.permutation(size) for _ in range(-(-len(self) // size))]
        return np.concatenate(shuffles)[: len(self)].tolist()

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(_DrawingSampler):
    """`indices`, in a new order on each pass."""

    def __init__(self, indices: Sequence[int], generator: ops.Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def _order(self, seed: int) -> Sequence[int]:
        indices = self.indices.tolist() if isinstance(self.indices, Tensor) else self.indices
        return [indices[at] for at in np.random.default_rng(seed).permutation(len(self)).tolist()]

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(_DrawingSampler):
    """`num_samples` indices, each drawn with a chance in proportion to its weight."""

    def __init__(
        self, weights: Any, num_samples: int, replacement: bool = True, generator: ops.Generator | None = None
    ) -> None:
        self.num_samples = whole_number("WeightedRandomSampler", "num_samples", num_samples)
        self.replacement, self.generator = replacement, generator
        self.weights = np.array(weights.tolist() if isinstance(weights, Tensor) else weights, np.float64)
        if self.weights.ndim != 1 or not (np.isfinite(self.weights) & (self.weights >= 0)).all():
            raise ValueError(f"WeightedRandomSampler: weights must be 1-D, finite and not negative, got {self.weights}")
        needed, positive = 1 if replacement else num_samples, np.count_nonzero(self.weights)
        if positive < needed:
            raise ValueError(f"WeightedRandomSampler: needs at least {needed} weights above 0, got {positive}")

    def _order(self, seed: int) -> Sequence[int]:
        chances = self.weights / self.weights.sum()
        return np.random.default_rng(seed).choice(len(chances), len(self), self.replacement, chances).tolist()

    def __len__(self) -> int:
        return self.num_samples


def state_of(sampler: Any) -> Any:
    """The sampler's place, or None if it keeps none."""
    return sampler.state_dict() if hasattr(sampler, "state_dict") else None


class BatchSampler(Sampler[list[int]]):
    """Another sampler's indices, in lists of `batch_size`."""

    _drained = False  # the last batch was short, so `sampler` has ended its pass while this one has not
    _resuming = False

    def __init__(self, sampler: Iterable[int], batch_size: int, drop_last: bool) -> None:
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = whole_number("BatchSampler", "batch_size", batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        indices = iter(() if self._resuming and self._drained else self.sampler)
        self._resuming = False
        while batch := list(islice(indices, self.batch_size)):
            self._drained = len(batch) < self.batch_size
            if not (self._drained and self.drop_last):
                yield batch
        self._drained = False

    def __len__(self) -> int:
        count = len(self.sampler)  # type: ignore[arg-type]
        return count // self.batch_size if self.drop_last else -(-count // self.batch_size)

    def state_dict(self) -> dict[str, Any] | None:
        """None if `sampler` keeps no place."""
        inner = state_of(self.sampler)
        return None if inner is None else {"sampler": inner, "drained": self._drained}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.sampler.load_state_dict(state_dict["sampler"])  # type: ignore[attr-defined]
        self._drained, self._resuming = state_dict["drained"], True

"""Reading the fake tensors and symbolic numbers with which PyTorch describes a node's results."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.spec import Shape

DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.name): dtype for dtype in dtypes.ALL}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def tensors_in(value: Any) -> list[torch.Tensor]:
    items = value if isinstance(value, list | tuple) else (value,)
    return [item for item in items if isinstance(item, torch.Tensor)]


def example(number: Any) -> Any:
    """What a number was when the graph was traced, with no guard on it. None if it depends on a tensor's values."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def _memory_order(fake: torch.Tensor) -> list[int]:
    """The axes, innermost first."""
    return sorted(reversed(range(fake.ndim)), key=lambda axis: example(fake.stride(axis)))


def is_dense(fake: torch.Tensor) -> bool:
    """Whether the elements fill a stretch of memory, once each."""
    shape = tuple(map(example, fake.shape))
    pairs = zip(shape, fake.stride(), dense_strides(fake, shape), strict=True)
    return all(size == 1 or example(stride) == dense for size, stride, dense in pairs)


def dense_strides(fake: torch.Tensor, shape: Shape) -> tuple[int, ...]:
    """The strides of a dense tensor of `shape`, with its axes in the order of `fake`'s."""
    strides, step = [0] * len(shape), 1
    for axis in _memory_order(fake):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


class Symbols:
    """The values of a graph's symbolic sizes in one call."""

    def __init__(self, fakes: Iterable[Any] = (), inputs: Iterable[Any] = ()) -> None:
        self._known: dict[Any, int | None] = {}
        for fake, given in zip(fakes, inputs, strict=True):
            pairs = zip(fake.shape, given.shape, strict=True) if isinstance(fake, torch.Tensor) else [(fake, given)]
            self._known.update({size.node.expr: n for size, n in pairs if isinstance(size, torch.SymInt)})
        self._bound = dict(self._known)

    def value(self, size: Any) -> int | None:
        """None if the inputs don't tell."""
        if not isinstance(size, torch.SymInt):
            return size
        expression = size.node.expr
        if expression not in self._known:
            found = expression.xreplace(self._bound)
            self._known[expression] = None if getattr(found, "free_symbols", None) else int(found)
        return self._known[expression]

    def matches(self, sizes: Sequence[Any], shape: Shape) -> bool:
        if len(sizes) != len(shape):
            return False
        return all(self.value(size) in (None, actual) for size, actual in zip(sizes, shape, strict=True))

    def strides(self, fake: torch.Tensor, shape: Shape) -> tuple[int, ...]:
        strides: Any = tuple(map(self.value, fake.stride()))
        return dense_strides(fake, shape) if None in strides else strides

"""A sparse linear map along one axis: each output is a weighted sum of a few inputs.

Its transpose is a map of the same kind, so the gradient is a gather too, and never a scatter. Taps of weight 0 are
masked and not multiplied, so a NaN reaches only the outputs that depend on it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minidl import ops
from minidl.autograd import Function
from minidl.core import dtypes
from minidl.core.primitives import Gather
from minidl.nn.functional.arguments import table
from minidl.ops.elementary import widened
from minidl.tensor import Tensor, apply
from minidl.tracing import composite

# Which input each tap of each output reads, and with what weight. Both are [taps, outputs].
Taps = tuple[np.ndarray, np.ndarray]


class AxisMap(NamedTuple):
    rule: Callable[..., Taps]  # (inputs, outputs, *settings)
    inputs: int
    outputs: int
    settings: tuple[Any, ...] = ()
    transposed: bool = False


def _transposed_taps(index: np.ndarray, weight: np.ndarray, inputs: int) -> Taps:
    tap, output = np.nonzero(weight)
    order = np.argsort(index[tap, output], kind="stable")
    tap, output = tap[order], output[order]
    source = index[tap, output]
    slot = np.arange(len(source)) - np.searchsorted(source, source)
    shape = (slot.max() + 1, inputs)
    new_index, new_weight = np.zeros(shape, np.int64), np.zeros(shape)
    new_index[slot, source], new_weight[slot, source] = output, weight[tap, output]
    return new_index, new_weight


def _column(mapping: AxisMap, which: int) -> np.ndarray:
    taps = mapping.rule(mapping.inputs, mapping.outputs, *mapping.settings)
    return (_transposed_taps(*taps, mapping.inputs) if mapping.transposed else taps)[which]


def source_index(mapping: AxisMap, like: Tensor) -> Tensor:
    return table(like._backend, dtypes.int64, _column, mapping, 0)


@composite
def _weighted_sum(input: Tensor, axis: int, index: Tensor, weight: Tensor) -> Tensor:
    trailing = (1,) * (input.ndim - axis - 1)
    (read,) = apply(Gather(axis), input, index.reshape(*(1,) * axis, index.numel(), *trailing))
    read, weight = read.unflatten(axis, index.shape), weight.reshape(*weight.shape, *trailing)
    return ops.where(weight != 0, widened(read) * weight, 0).sum(axis).to(input.dtype)


class Resample(Function):
    """(input, axis, mapping)."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, axis: int, mapping: AxisMap) -> Tensor:
        ctx.axis, ctx.mapping = axis, mapping
        weight = table(input._backend, dtypes.compute_dtype(input.dtype), _column, mapping, 1)
        return _weighted_sum(input, axis, source_index(mapping, input), weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        transpose = ctx.mapping._replace(transposed=not ctx.mapping.transposed)
        return Resample.apply(gradient, ctx.axis, transpose), None, None


def resample(input: Tensor, maps: list[AxisMap]) -> Tensor:
    """Applies one map to each of the last axes. Sums stay wide from axis to axis."""
    output = widened(input)
    for axis, mapping in reversed(list(enumerate(maps, input.ndim - len(maps)))):
        output = Resample.apply(output, axis, mapping)
    return output.to(input.dtype)


def repeat_cells(input: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Grows each spatial axis to a multiple of itself, by repeating its cells."""
    lead, old = input.shape[:2], input.shape[2:]
    spaced = input.reshape(*lead, *(part for size in old for part in (size, 1)))
    grown = spaced.expand(*lead, *(part for size, new in zip(old, sizes, strict=True) for part in (size, new // size)))
    return grown.clone().reshape(*lead, *sizes)

"""Sparse linear maps along axes: each output is a weighted sum of a few inputs.

The transpose is a map of the same kind, so the gradient is a gather too, and never a scatter. Taps of weight 0 are
masked and not multiplied, so a NaN reaches only the outputs that depend on it.
"""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from minidl.autograd import Function
from minidl.core import dtypes
from minidl.core.geometry import MAX_SPATIAL_RANK
from minidl.core.primitives import Resample
from minidl.core.primitives.resampling import tap_count, weighted_sum
from minidl.nn.functional.arguments import table
from minidl.tensor import Tensor, apply
from minidl.tracing import composite

# Which input each tap of each output reads, and with what weight. Both are [taps, outputs].
Taps = tuple[np.ndarray, np.ndarray]
Spelled = Callable[[Tensor], Tensor]

MAX_SCALE = 2**22  # of fixed-point weights, so that a sum of bytes stays within int32
# In one pass the axes' taps multiply, and a thread takes them in turn. Past these, a pass for each axis is less work.
MOST_TAPS = 400
MOST_READS = 24  # for each element of the input or the output, whichever is larger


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
def _weighted_sums(input: Tensor, axes: tuple[int, ...], *tables: Tensor) -> Tensor:
    primitive, backend, operands = Resample(axes), input._backend, (input, *tables)
    taps = tap_count([each.shape for each in tables])
    growth = math.prod(index.shape[1] / input.shape[axis] for axis, index in zip(axes, tables[::2], strict=True))
    is_short = len(axes) <= MAX_SPATIAL_RANK and taps <= MOST_TAPS and taps * min(growth, 1) <= MOST_READS
    if is_short and backend.runs_resampling and input.dtype.is_floating_point:
        return apply(primitive, *operands)[0]
    return primitive.compose(partial(apply, backend=backend), [each._spec for each in operands], operands)[0]


def _by_tables(input: Tensor, maps: Mapping[int, AxisMap]) -> Tensor:
    axes, wide = tuple(sorted(maps)), dtypes.compute_dtype(input.dtype)
    pairs = [(source_index(maps[at], input), table(input._backend, wide, _column, maps[at], 1)) for at in axes]
    return _weighted_sums(input, axes, *[each for pair in pairs for each in pair])


class _Resample(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, maps: Mapping[int, AxisMap], spelled: Spelled | None) -> Tensor:
        ctx.transposes = {axis: each._replace(transposed=not each.transposed) for axis, each in maps.items()}
        return spelled(input) if spelled else _by_tables(input, maps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return resample(gradient, ctx.transposes), None, None


def resample(input: Tensor, maps: Mapping[int, AxisMap], spelled: Spelled | None = None) -> Tensor:
    """Applies a map to each of these axes. Sums stay wide from axis to axis.

    `spelled` gives the same result from views and copies, which need no pass of their own. The gradient uses the maps.
    """
    return _Resample.apply(input, maps, spelled)


@lru_cache(maxsize=512)
def _fixed_point(mapping: AxisMap) -> tuple[np.ndarray, int]:
    """The weights as integers over a scale, the largest power of 2 that keeps them in 16 bits, as PyTorch has them."""
    index, weight = _column(mapping, 0), _column(mapping, 1).copy()
    for tap in range(1, len(index)):  # taps that read the same edge cell are rounded as one
        repeats = index[tap] == index[tap - 1]
        weight[tap, repeats] += weight[tap - 1, repeats]
        weight[tap - 1, repeats] = 0
    scale = 1
    while scale < MAX_SCALE and int(0.5 + weight.max() * 2 * scale) < 2**15:
        scale *= 2
    return np.trunc(weight * scale + np.copysign(0.5, weight)), scale


def _fixed_point_weights(mapping: AxisMap) -> np.ndarray:
    return _fixed_point(mapping)[0]


@composite
def _rounded_sum(input: Tensor, axis: int, index: Tensor, weight: Tensor, scale: int) -> Tensor:
    sums = weighted_sum(
        partial(apply, backend=input._backend), axis, input._spec.shape, weight._spec, input, index, weight
    )
    return ((sums + scale // 2) // scale).clamp(0, 255).to(dtypes.uint8)


def resample_bytes(input: Tensor, maps: Mapping[int, AxisMap]) -> Tensor:
    """`resample` for uint8, in integer arithmetic. Each axis rounds and saturates, the last one first."""
    for axis, mapping in sorted(maps.items(), reverse=True):
        weight = table(input._backend, dtypes.int32, _fixed_point_weights, mapping)
        input = _rounded_sum(input, axis, source_index(mapping, input), weight, _fixed_point(mapping)[1])
    return input

"""The N-d geometry of a sliding window, shared by the three convolution passes and by pooling."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from minidl.core.errors import ShapeError
from minidl.core.spec import Shape

Padding = tuple[tuple[int, int], ...]

MAX_SPATIAL_RANK = 3


class Axis(NamedTuple):
    """One spatial axis. Output p and tap r read input p * stride - before + r * dilation."""

    input: int
    kernel: int
    stride: int
    before: int
    after: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def output(self) -> int:
        return (self.input + self.before + self.after - self.span) // self.stride + 1


@dataclass(frozen=True)
class Window:
    """A filter sliding over 1 to 3 axes. Padding is (before, after) per axis; a negative `after` crops."""

    input_size: Shape
    kernel: Shape
    stride: Shape
    padding: Padding
    dilation: Shape

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        fields = zip(self.input_size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple(Axis(size, kernel, stride, *pads, dilation) for size, kernel, stride, pads, dilation in fields)

    @cached_property
    def output_size(self) -> Shape:
        return tuple(axis.output for axis in self.axes)

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def check(self, name: str) -> None:
        if not 1 <= self.rank <= MAX_SPATIAL_RANK:
            raise ShapeError(f"{name}: needs 1 to {MAX_SPATIAL_RANK} spatial axes, got {self.rank}")
        for label, values in (("kernel size", self.kernel), ("stride", self.stride), ("dilation", self.dilation)):
            if min(values) < 1:
                raise ShapeError(f"{name}: {label} must be 1 or more on every axis, got {values}")
        if any(before < 0 for before, _ in self.padding):
            raise ShapeError(f"{name}: padding must not be negative, got {self.padding}")
        if min(self.output_size) < 1:
            padded = tuple(axis.input + axis.before + axis.after for axis in self.axes)
            raise ShapeError(
                f"{name}: kernel {self.kernel} with dilation {self.dilation} needs a padded input of at least "
                f"{tuple(axis.span for axis in self.axes)}, got {padded}"
            )


@dataclass(frozen=True)
class ConvGeometry:
    """One convolution, whichever pass is run on it. Its shapes are in PyTorch's axis order."""

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    window: Window

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Every convolution looks its program up by it."""
        return hash((self.batch, self.in_channels, self.out_channels, self.groups, self.window))

    @property
    def group_in_channels(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_out_channels(self) -> int:
        return self.out_channels // self.groups

    @property
    def input_shape(self) -> Shape:
        return (self.batch, self.in_channels, *self.window.input_size)

    @property
    def weight_shape(self) -> Shape:
        return (self.out_channels, self.group_in_channels, *self.window.kernel)

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.out_channels, *self.window.output_size)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output_shape) * self.group_in_channels * self.window.taps


def integer(name: str, label: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: {label} takes integers, got {value!r}") from None


def _spread(name: str, label: str, value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else (value,)
    if len(values) not in (1, rank):
        raise ShapeError(f"{name}: {label} takes one value, or one for each of {rank} spatial axes, got {value!r}")
    return values * rank if len(values) == 1 else values


def per_axis(name: str, label: str, value: int | Sequence[int], rank: int) -> Shape:
    """Spreads an argument given as one integer, or one per axis, over `rank` axes."""
    return tuple(integer(name, label, item) for item in _spread(name, label, value, rank))


def padding_pairs(name: str, padding: Any, kernel: Shape, stride: Shape, dilation: Shape) -> Padding:
    """Reads "same", "valid", an integer, or per axis an integer or a (before, after) pair."""
    if isinstance(padding, str):
        if padding == "valid":
            return ((0, 0),) * len(kernel)
        if padding != "same":
            raise ShapeError(f"{name}: padding given by name must be 'same' or 'valid', got {padding!r}")
        if any(step != 1 for step in stride):
            raise ShapeError(f"{name}: padding='same' needs stride 1, got stride {stride}")
        totals = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
        return tuple((total // 2, total - total // 2) for total in totals)
    pairs = []
    for item in _spread(name, "padding", padding, len(kernel)):
        pair = tuple(item) if isinstance(item, Sequence) else (item, item)
        if len(pair) != 2:
            raise ShapeError(f"{name}: an axis's padding is an integer or a (before, after) pair, got {item!r}")
        before, after = (integer(name, "padding", side) for side in pair)
        if min(before, after) < 0:
            raise ShapeError(f"{name}: padding must not be negative, got {padding!r}")
        pairs.append((before, after))
    return tuple(pairs)


def conv_geometry(
    name: str,
    input_shape: Shape,
    weight_shape: Shape,
    stride: int | Sequence[int] = 1,
    padding: Any = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> ConvGeometry:
    """Checks a caller's arguments and returns their geometry. Messages quote the shapes as they were given."""
    rank = len(weight_shape) - 2
    if not 1 <= rank <= MAX_SPATIAL_RANK or len(input_shape) != len(weight_shape):
        raise ShapeError(
            f"{name}: input and weight need the same number of axes, 3 to {MAX_SPATIAL_RANK + 2}, "
            f"got input {input_shape} and weight {weight_shape}"
        )
    if min(*input_shape, *weight_shape) < 0:
        raise ShapeError(f"{name}: sizes must not be negative, got input {input_shape} and weight {weight_shape}")
    channel, spatial = (-1, slice(1, -1)) if channels_last else (1, slice(2, None))
    groups = integer(name, "groups", groups)
    if groups < 1 or weight_shape[0] % groups:
        raise ShapeError(
            f"{name}: groups must be a positive divisor of the {weight_shape[0]} output channels "
            f"of weight {weight_shape}, got groups={groups}"
        )
    if input_shape[channel] != weight_shape[channel] * groups:
        raise ShapeError(
            f"{name}: weight {weight_shape} with groups={groups} needs {weight_shape[channel] * groups} "
            f"input channels, got input {input_shape}"
        )
    kernel = weight_shape[spatial]
    strides, dilations = per_axis(name, "stride", stride, rank), per_axis(name, "dilation", dilation, rank)
    window = Window(
        input_shape[spatial], kernel, strides, padding_pairs(name, padding, kernel, strides, dilations), dilations
    )
    window.check(name)
    return ConvGeometry(input_shape[0], input_shape[channel], weight_shape[0], groups, window)

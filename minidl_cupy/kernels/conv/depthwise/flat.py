"""The 2-D problem that the fast depthwise kernels see, in which the input gradient is one more forward pass."""

from typing import Any, NamedTuple

from minidl.core.geometry import Axis
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.tuning.problem import INPUT, OUTPUT, Problem

# Rows, and a pixel's bytes, are multiplied by small numbers in 32 bits.
_MAX_EXTENT = 1 << 26


class Slide(NamedTuple):
    """Result y and tap r meet source x where x * up = y * down + r - padding."""

    source: int
    result: int
    taps: int
    down: int
    up: int
    padding: int


class Flat(NamedTuple):
    """For the weight gradient, the source is the input and the result is the output's gradient."""

    problem: Problem
    batch: int
    channels: int
    y: Slide
    x: Slide

    @property
    def flips_filter(self) -> bool:
        return self.problem.conv_pass == "input_grad"

    @property
    def is_weight_grad(self) -> bool:
        return self.problem.conv_pass == "weight_grad"

    @property
    def taps(self) -> int:
        return self.y.taps * self.x.taps

    @property
    def source_images(self) -> tuple[Any, ...]:
        return (OUTPUT if self.flips_filter else INPUT, self.y.source, self.x.source)

    @property
    def gradient_images(self) -> tuple[Any, ...]:
        return (OUTPUT, self.y.result, self.x.result)


class Patches(NamedTuple):
    """`batch` images, each cut into `down` x `across` patches of `rows` x `columns`."""

    batch: int
    down: int
    across: int
    rows: int
    columns: int

    @property
    def total(self) -> int:
        return self.batch * self.down * self.across

    @property
    def arguments(self) -> tuple[Any, ...]:
        return (self.across, self.down, self.rows, self.columns, self.total)


def even_share(size: int, limit: int) -> int:
    """The size of the fewest equal parts of at most `limit`."""
    return ceil_div(size, ceil_div(size, limit))


def cut(batch: int, height: int, width: int, rows: int, columns: int) -> Patches:
    return Patches(batch, ceil_div(height, rows), ceil_div(width, columns), rows, columns)


def _slide(axis: Axis, transposed: bool) -> Slide:
    if transposed:
        return Slide(axis.output, axis.input, axis.kernel, 1, axis.stride, axis.kernel - 1 - axis.before)
    return Slide(axis.input, axis.output, axis.kernel, axis.stride, 1, axis.before)


def flatten(problem: Problem) -> Flat | None:
    """None for what only the direct kernels serve. A batch of 1-D signals becomes the rows of one image."""
    geometry = problem.geometry
    batch, axes = geometry.batch, geometry.window.axes
    if len(axes) == 1:
        batch, axes = 1, (Axis(batch, 1, 1, 0, 0, 1), *axes)
    if len(axes) != 2 or geometry.group_out_channels != 1 or problem.dtype.itemsize > 4:
        return None
    if any(
        axis.span != axis.kernel or axis.stride > min(2, axis.kernel) or axis.before >= axis.kernel for axis in axes
    ):
        return None
    if max(geometry.in_channels, axes[1].input, axes[1].output) > _MAX_EXTENT:
        return None
    y, x = (_slide(axis, problem.conv_pass == "input_grad") for axis in axes)
    return Flat(problem, batch, geometry.in_channels, y, x)

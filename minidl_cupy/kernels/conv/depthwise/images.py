"""The 2-D pass that the fast depthwise kernels see, in which dgrad is one more fprop: the host's side of images.cuh."""

from typing import NamedTuple

from minidl.core.geometry import Axis
from minidl_cupy.device.kernel import Fields, ceil_div
from minidl_cupy.kernels.conv.sizing import as_images
from minidl_cupy.tuning.problem import OUTPUT, Problem

_MAX_EXTENT = 1 << 26  # rows, and a pixel's bytes, are multiplied by small numbers in 32 bits


class ImageAxis(NamedTuple):
    """Result y and tap r meet source x where x * up = y * down + r - padding."""

    source: int
    result: int
    taps: int
    down: int
    up: int
    padding: int


class Tiling(NamedTuple):
    """Images that are each cut into `down` x `across` tiles of `rows` x `columns` pixels."""

    down: int
    across: int
    rows: int
    columns: int
    tiles: int  # in all


class ImagePass:
    """In wgrad, the source is the input and the result is the output's gradient."""

    def __init__(self, problem: Problem, batch: int, axes: tuple[Axis, ...]) -> None:
        self.problem, self.batch, self.channels = problem, batch, problem.geometry.in_channels
        self.is_dgrad, self.is_wgrad = problem.conv_pass == "input_grad", problem.conv_pass == "weight_grad"
        self.y, self.x = y, x = [self._axis(axis) for axis in axes]
        self.taps, self.itemsize, self.nbytes = y.taps * x.taps, problem.dtype.itemsize, problem.nbytes
        self.source = Fields(data=problem.operands[0], height=y.source, width=x.source)
        self.gradient = Fields(data=OUTPUT, height=y.result, width=x.result)

    def _axis(self, axis: Axis) -> ImageAxis:
        if self.is_dgrad:
            return ImageAxis(axis.output, axis.input, axis.kernel, 1, axis.stride, axis.kernel - 1 - axis.before)
        return ImageAxis(axis.input, axis.output, axis.kernel, axis.stride, 1, axis.before)

    def tiling(self, height: int, rows: int, columns: int) -> Tiling:
        down, across = ceil_div(height, rows), ceil_div(self.x.result, columns)
        return Tiling(down, across, rows, columns, self.batch * down * across)


def image_pass(problem: Problem) -> ImagePass | None:
    """None for what only the direct kernels serve."""
    geometry, (batch, axes) = problem.geometry, as_images(problem.geometry)
    if len(axes) != 2 or geometry.group_out_channels != 1 or problem.dtype.itemsize > 4:
        return None
    if any(a.span != a.kernel or a.stride > min(2, a.kernel) or a.before >= a.kernel for a in axes):
        return None
    fits = max(geometry.in_channels, axes[1].input, axes[1].output) <= _MAX_EXTENT
    return ImagePass(problem, batch, axes) if fits else None

"""The forward pass and the input gradient as one computation: result pixels that gather source pixels through taps."""

import math
from typing import NamedTuple

from minidl.core.geometry import Axis
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.tuning.problem import Problem

UNIT_AXIS = Axis(1, 1, 1, 0, 0, 1)


def three_axes(problem: Problem) -> tuple[Axis, ...]:
    """Depth, height and width, whatever the rank."""
    return (UNIT_AXIS, UNIT_AXIS, *problem.geometry.window.axes)[-3:]


class AxisPhase(NamedTuple):
    """The result positions of one axis that share their taps. With no taps the phase is dead, and they are zero."""

    first_position: int
    taps: tuple[tuple[int, int], ...]  # (the filter's tap, the source position that point 0 reads through it)


class WalkAxis(NamedTuple):
    """One axis of a pass, as `WalkAxis` in implicit_gemm/matrices.cuh reads and explains it."""

    source_size: int
    result_size: int
    kernel: int
    before: int
    dilation: int
    source_step: int
    result_step: int
    tap_step: int
    tap_distance: int
    points: int
    phases: int
    most_taps: int
    fewer_taps: int

    @property
    def in_bounds(self) -> bool:
        """Whether every tap of every point, overhanging points included, reads inside the source."""
        reach = (self.kernel - 1) * self.dilation
        if self.tap_distance > 0:
            return self.before == 0 and (self.points - 1) * self.source_step + reach < self.source_size
        last = self.points * self.result_step - 1 + self.before
        return self.before - reach > -self.result_step and last // self.result_step < self.source_size

    @property
    def is_centred(self) -> bool:
        """Whether the result has the source's size, and each point's middle tap reads the pixel in its own place."""
        keeps_size = self.source_size == self.result_size and self.source_step == self.result_step == 1
        return keeps_size and self.kernel % 2 == 1 and self.before == self.kernel // 2 * self.dilation

    def phase(self, first_position: int) -> AxisPhase:
        if self.tap_distance > 0:
            return AxisPhase(0, tuple((tap, tap * self.dilation - self.before) for tap in range(self.kernel)))
        reads = (
            (tap, divmod(first_position + self.before - tap * self.dilation, self.result_step))
            for tap in range(self.kernel)
        )
        return AxisPhase(first_position, tuple((tap, position) for tap, (position, missed) in reads if not missed))


def forward_walk(axis: Axis) -> WalkAxis:
    sizes = (axis.input, axis.output, axis.kernel, axis.before, axis.dilation)
    counts = (axis.output, 1, axis.kernel, axis.kernel)
    return WalkAxis(*sizes, axis.stride, 1, 1, axis.dilation, *counts)


def input_grad_walk(axis: Axis) -> WalkAxis:
    shared = math.gcd(axis.stride, axis.dilation)
    tap_step = axis.stride // shared
    most_taps = ceil_div(axis.kernel, tap_step)
    sizes = (axis.output, axis.input, axis.kernel, axis.before, axis.dilation)
    counts = (ceil_div(axis.input, axis.stride), min(axis.stride, axis.input), most_taps, most_taps - 1)
    return WalkAxis(*sizes, 1, axis.stride, tap_step, -axis.dilation // shared, *counts)


class Walk(NamedTuple):
    """A pass's axes, outermost first, and one group's channels. The weight gradient reads as the forward pass does."""

    axes: tuple[WalkAxis, ...]
    source_channels: int
    result_channels: int

    @property
    def points_per_sample(self) -> int:
        return math.prod(axis.points for axis in self.axes)

    @property
    def phase_count(self) -> int:
        return math.prod(axis.phases for axis in self.axes)

    @property
    def is_strided(self) -> bool:
        """Whether the points skip some of the result's pixels."""
        return any(axis.result_step > 1 for axis in self.axes)

    @property
    def most_taps(self) -> int:
        """Of any one phase."""
        return math.prod(axis.most_taps for axis in self.axes)

    @property
    def in_bounds(self) -> bool:
        return all(axis.in_bounds for axis in self.axes)


def walk_of(problem: Problem) -> Walk:
    """A 1-D problem gets a leading axis of size 1, so that it needs no kernels of its own."""
    geometry = problem.geometry
    axes = geometry.window.axes if geometry.window.rank > 1 else (UNIT_AXIS, *geometry.window.axes)
    if problem.conv_pass == "input_grad":
        return Walk(tuple(map(input_grad_walk, axes)), geometry.group_out_channels, geometry.group_in_channels)
    return Walk(tuple(map(forward_walk, axes)), geometry.group_in_channels, geometry.group_out_channels)

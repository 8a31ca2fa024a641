"""A pass as a walk over points, each of which sums over some taps. Tuples have the order x, y, z, sample."""

import itertools
import math
from typing import NamedTuple

from minidl.core.geometry import Axis
from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.kernels.conv.sizing import as_images
from minidl_cupy.kernels.conv.walk import UNIT_AXIS, forward_walk, input_grad_walk
from minidl_cupy.tuning.problem import Problem

_HEADER = header("kernels/conv/narrow/fprop_dgrad.cuh")
_REUSED_HEIGHTS = (2, 3, 5)
_MAX_STRIDE = 64
_MAX_WIDTH = 1 << 26  # TMA counts a row's words in 32 bits

Ints = tuple[int, ...]


class Tap(NamedTuple):
    offset: Ints  # in the source, from a point's first pixel
    filter_tap: int


class Phase(NamedTuple):
    offset: Ints  # in the result
    taps: tuple[Tap, ...]


class Reach(NamedTuple):
    """Point p reads, of a tensor of `size` pixels, `span` pixels from p * step + origin on."""

    size: Ints
    step: Ints = (1, 1, 1, 1)
    origin: Ints = (0, 0, 0, 0)
    span: Ints = (1, 1, 1, 1)


class Walk(NamedTuple):
    """A tap of a phase stands for `reuse` taps that read successive rows, and lie `reuse_taps` apart in the weight."""

    points: Ints
    source: Reach
    result_size: Ints
    result_step: Ints
    phases: tuple[Phase, ...]
    reuse: int
    reuse_taps: int

    @property
    def taps(self) -> list[Tap]:
        return [tap for phase in self.phases for tap in phase.taps]


def _reads(axis: Axis, transposed: bool) -> list[list[tuple[int, int]]]:
    """For each phase of an axis, its (source offset, tap) pairs by rising offset."""
    walk = input_grad_walk(axis) if transposed else forward_walk(axis)
    return [sorted((offset, tap) for tap, offset in walk.phase(first).taps) for first in range(walk.result_step)]


def walk_of(problem: Problem) -> Walk | None:
    """None if the kernels' tables or coordinates cannot hold it."""
    batch, axes = as_images(problem.geometry)  # a stack needs rows, so the samples of a 1-D layer serve as those
    axes = (*(*axes[::-1], UNIT_AXIS)[:3], UNIT_AXIS._replace(input=batch))
    (across, down), transposed = axes[:2], problem.conv_pass == "input_grad"
    reuse = down.kernel if down.stride == down.dilation == 1 and down.kernel in _REUSED_HEIGHTS else 1
    strides, ones = tuple(axis.stride for axis in axes), (1, 1, 1, 1)
    phase_count = math.prod(strides) if transposed else 1
    if problem.geometry.window.taps > _HEADER.MAX_TAPS * reuse or phase_count > _HEADER.MAX_PHASES:
        return None
    if max(strides) > _MAX_STRIDE or across.input + across.before + abs(across.after) > _MAX_WIDTH:
        return None

    reads = [_reads(axis, transposed) for axis in axes]
    offsets = [[offset for phase in phases for offset, _ in phase] for phases in reads]
    origin = tuple(map(min, offsets))
    span = tuple(max(along) - min(along) + 1 for along in offsets)
    reads[1] = [phase[::reuse] for phase in reads[1]]
    phases = []
    for chosen in itertools.product(*map(enumerate, reads[::-1])):
        phase_offset, pairs = zip(*chosen[::-1], strict=True)
        taps = []
        for _, (z, deep), (y, row), (x, column) in itertools.product(*pairs[::-1]):
            filter_tap = (deep * down.kernel + row) * across.kernel + column
            taps.append(Tap((x - origin[0], y - origin[1], z - origin[2]), filter_tap))
        phases.append(Phase(phase_offset[:3], tuple(taps)))

    inputs, outputs = tuple(axis.input for axis in axes), tuple(axis.output for axis in axes)
    if transposed:
        points = tuple(map(ceil_div, inputs, strides))
        return Walk(points, Reach(outputs, ones, origin, span), inputs, strides, tuple(phases), reuse, -across.kernel)
    return Walk(outputs, Reach(inputs, strides, origin, span), outputs, ones, tuple(phases), reuse, across.kernel)

"""A pass as a walk over cells, each of which sums over some taps. Tuples have the order x, y, z, sample."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from minidl.core.geometry import Axis, ConvGeometry
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.kernels.conv.walk import forward_walk, input_grad_walk
from minidl_cupy.tuning.problem import Problem

MAX_TAPS = 64
MAX_PHASES = 16
_REUSED_HEIGHTS = (2, 3, 5)
_MAX_MERGED_GROUPS = 16
_MAX_STRIDE = 64
_MAX_WIDTH = 1 << 26  # TMA counts a row's words in 32 bits

Place = tuple[int, ...]


class Tap(NamedTuple):
    offset: Place  # in the source, from a cell's first pixel
    number: int  # in the weight


class Phase(NamedTuple):
    offset: Place  # in the result
    taps: tuple[Tap, ...]


class Reach(NamedTuple):
    """Cell c reads, of a tensor of `size` pixels, `span` pixels from c * step + origin on."""

    size: Place
    step: Place = (1, 1, 1, 1)
    origin: Place = (0, 0, 0, 0)
    span: Place = (1, 1, 1, 1)


class Walk(NamedTuple):
    """A tap of a phase stands for `reuse` taps that read successive rows, and lie `reuse_taps` apart in the weight."""

    cells: Place
    source: Reach
    result_size: Place
    result_step: Place
    phases: tuple[Phase, ...]
    reuse: int
    reuse_taps: int

    @property
    def taps(self) -> list[Tap]:
        return [tap for phase in self.phases for tap in phase.taps]


def _plain_axis(size: int) -> Axis:
    return Axis(size, 1, 1, 0, 0, 1)


def _four_axes(geometry: ConvGeometry) -> tuple[Axis, ...]:
    """A strip needs rows, so the samples of a 1-D layer serve as those."""
    axes, batch, unit = geometry.window.axes[::-1], _plain_axis(geometry.batch), _plain_axis(1)
    return (*axes, batch, unit, unit) if len(axes) == 1 else (*(*axes, unit)[:3], batch)


def _reads(axis: Axis, transposed: bool) -> list[list[tuple[int, int]]]:
    """For each phase of an axis, its (source offset, tap) pairs by rising offset."""
    walk = input_grad_walk(axis) if transposed else forward_walk(axis)
    return [sorted((offset, tap) for tap, offset in walk.phase(first).taps) for first in range(walk.result_step)]


def walk_of(problem: Problem) -> Walk | None:
    """None if the kernels' tables or coordinates cannot hold it."""
    axes, transposed = _four_axes(problem.geometry), problem.conv_pass == "input_grad"
    across, down = axes[:2]
    reuse = down.kernel if down.stride == down.dilation == 1 and down.kernel in _REUSED_HEIGHTS else 1
    strides, ones = tuple(axis.stride for axis in axes), (1, 1, 1, 1)
    if problem.geometry.window.taps > MAX_TAPS * reuse or (transposed and math.prod(strides) > MAX_PHASES):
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
            number = (deep * down.kernel + row) * across.kernel + column
            taps.append(Tap((x - origin[0], y - origin[1], z - origin[2]), number))
        phases.append(Phase(phase_offset[:3], tuple(taps)))

    inputs, outputs = tuple(axis.input for axis in axes), tuple(axis.output for axis in axes)
    if transposed:
        cells = tuple(map(ceil_div, inputs, strides))
        return Walk(cells, Reach(outputs, ones, origin, span), inputs, strides, tuple(phases), reuse, -across.kernel)
    return Walk(outputs, Reach(inputs, strides, origin, span), outputs, ones, tuple(phases), reuse, across.kernel)


class Share(NamedTuple):
    """How the channels are dealt out. A bundle is one group or several merged; a piece is a warp's result channels."""

    merged: int  # groups in a bundle
    bundle_sources: int
    piece_channels: int
    bundle_pieces: int
    block_pieces: int
    slices: int  # blocks that it takes to cover the channels

    @property
    def block_sources(self) -> int:
        return ceil_div(self.block_pieces, self.bundle_pieces) * self.bundle_sources

    @property
    def block_results(self) -> int:
        return self.block_pieces * self.piece_channels

    @property
    def bundle_slices(self) -> int:
        return ceil_div(self.bundle_pieces, self.block_pieces)


def shares(groups: int, sources: int, results: int, source_unit: int, piece: int, max_pieces: int) -> Iterator[Share]:
    """The ways to deal out groups of `sources` by `results` channels. A bundle's sources are whole `source_unit`s."""
    for merged in range(1, _MAX_MERGED_GROUPS + 1):
        if (
            groups % merged == 0
            and merged * sources % source_unit == 0
            and (groups == 1 or merged * results % piece == 0)
        ):
            break
    else:
        return
    bundles, bundle_pieces = groups // merged, ceil_div(merged * results, piece)
    for block_pieces in range(1, min(max_pieces, bundles * bundle_pieces) + 1):
        if block_pieces % bundle_pieces == 0 or (merged == 1 and bundle_pieces % block_pieces == 0):
            slices = ceil_div(bundles * bundle_pieces, block_pieces)
            if block_pieces - bundle_pieces < ceil_div(bundles * bundle_pieces, slices):  # else fewer would do as well
                yield Share(merged, merged * sources, piece, bundle_pieces, block_pieces, slices)

"""How TMA walks an image as one run of pixels, and how taps share a run."""

import math
from typing import NamedTuple

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Divisor, Pointer, TensorMap, ceil_div, divisor
from minidl_cupy.kernels.conv.walk import AxisPhase, WalkAxis, walk_of
from minidl_cupy.tuning.plan import MAX_COUNT
from minidl_cupy.tuning.problem import Problem

ROW_BYTES = 128
BOX_BYTES = 64 * ROW_BYTES
MAX_STAGES = 16
MAX_TAPS = MAX_PHASES = 64
MAX_RUN_PIXELS = 1024
CLUSTERS = (2, 4, 8)

# The limits of an im2col map, by its count of spatial axes.
_CORNER_LIMITS = {1: 1 << 15, 2: 1 << 7, 3: 1 << 4}
_MAX_STEP = 8


class RunAxis(NamedTuple):
    """Cell j of the axis loads position `first + j * step`, plus a run's offset."""

    walk: WalkAxis
    phases: tuple[AxisPhase, ...]
    first: int
    step: int
    cells: int
    shared: bool  # whether taps a whole number of cells apart read the same run

    def place(self, position: int) -> tuple[int, int]:
        """For the tap through which cell 0 reads `position`: the cell of its run it starts at, and the run's offset."""
        return divmod(position - self.first, self.step) if self.shared else (0, position - self.first)


def run_axis(walk: WalkAxis, shared: bool) -> RunAxis:
    phases = tuple(map(walk.phase, range(walk.phases.value)))
    positions = [position for phase in phases for _, position in phase.taps]
    step = walk.source_step if walk.cells.value > 1 else 1
    axis = RunAxis(walk, phases, min(positions, default=0), step, walk.cells.value, shared)
    cells = axis.cells
    for shift, offset in map(axis.place, positions):
        # A tap reads `shift` cells past the last one. The row may still be shorter than that, if those cells and the
        # next row's first ones, which are read in their place, are all padding.
        start, needed = axis.first + offset, axis.cells + shift
        cells = max(cells, min(needed, max(ceil_div(walk.source_size - start, step), needed - ceil_div(-start, step))))
    return axis._replace(cells=cells)


class Runs(NamedTuple):
    """A pass's axes, innermost first. Taps share runs along the first `halo` of them."""

    axes: tuple[RunAxis, ...]
    halo: int
    batch: int

    @property
    def cells(self) -> int:
        return self.batch * math.prod(axis.cells for axis in self.axes)

    @property
    def grid(self) -> tuple[Divisor, ...]:
        return tuple(divisor(axis.cells) for axis in self.axes)

    def pitch(self, axis_index: int) -> int:
        """The rows of a run between neighbours along an axis."""
        return math.prod(axis.cells for axis in self.axes[:axis_index])

    def of_result(self) -> "Runs":
        """The same cells over the result's image. Those that overhang it load zeros."""
        axes = (
            a._replace(walk=a.walk._replace(source_size=a.walk.result_size), phases=(), first=0, step=1)
            for a in self.axes
        )
        return self._replace(axes=tuple(axes))

    @property
    def corners(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        upper = (axis.first + axis.step * (axis.cells - 1) + 1 - axis.walk.source_size for axis in self.axes)
        return tuple(axis.first for axis in self.axes), tuple(upper)

    @property
    def within_limits(self) -> bool:
        limit = _CORNER_LIMITS[len(self.axes)]
        offsets = [axis.place(position)[1] for axis in self.axes for phase in axis.phases for _, position in phase.taps]
        return (
            all(-limit <= corner < limit for corners in self.corners for corner in corners)
            and max(offsets, default=0) < 2 * limit
            and all(axis.step <= _MAX_STEP for axis in self.axes)
            and self.cells <= MAX_COUNT
        )

    def source(self, problem: Problem, buffer: Pointer, pixels: int) -> tuple[object, ...]:
        """The kernels' `PixelSource`: runs of `pixels` pixels from a buffer."""
        steps = tuple(axis.step for axis in self.axes)
        box = (ROW_BYTES // problem.dtype.itemsize, pixels)
        tensor_map = dense_map(problem, buffer, problem.shape_of(buffer), box, (1, *steps, 1), self.corners)
        return tensor_map, self.corners[0], steps, pixels * ROW_BYTES


def dense_map(
    problem: Problem,
    buffer: Pointer,
    shape: tuple[int, ...],
    box: tuple[int, ...],
    steps: tuple[int, ...],
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None = None,
) -> TensorMap:
    sizes, itemsize = shape[::-1], problem.dtype.itemsize
    strides = tuple(itemsize * math.prod(sizes[:axis]) for axis in range(1, len(sizes)))
    return TensorMap(buffer, problem.dtype, sizes, strides, box, steps, ROW_BYTES, corners, round_to_tf32=itemsize == 4)


def runs_of(problem: Problem, halo: int) -> Runs | None:
    """None where TMA's limits, or the kernels' tables, rule it out."""
    walk, window = walk_of(problem), problem.geometry.window
    if window.taps > MAX_TAPS or walk.phase_count > MAX_PHASES:
        return None
    axes = tuple(run_axis(axis, index < halo) for index, axis in enumerate(walk.axes[::-1][: window.rank]))
    runs = Runs(axes, halo, problem.geometry.batch)
    return runs if runs.within_limits else None


def usable_sms(gpu: DeviceProperties, cluster: int) -> int:
    """How many blocks surely run at once. A cluster lies within one of the card's uneven groups of SMs."""
    return gpu.sm_count if cluster <= 2 else gpu.sm_count * 7 // 8


def row_cost(problem: Problem, channels: int) -> float:
    """What TMA takes for a row, in whole rows. Pixels that straddle sectors or lines take longer."""
    pixel_bytes = channels * problem.dtype.itemsize
    return 2.4 if pixel_bytes % 32 else 1.3 if pixel_bytes % 64 else 1.0


def three(values: tuple[int, ...]) -> tuple[int, ...]:
    """The kernels' tables have room for three axes."""
    return (*values, 0, 0)[:3]

"""How TMA walks a batch as one row of points, and how taps share a box of them."""

import math
from typing import NamedTuple

from minidl.core.spec import Shape
from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Pointer, TensorMap, box_lengths, ceil_div
from minidl_cupy.kernels.conv.walk import AxisPhase, WalkAxis, walk_of
from minidl_cupy.tuning.cost import Cost, CostModel
from minidl_cupy.tuning.plan import MAX_COUNT
from minidl_cupy.tuning.problem import WEIGHT, Problem

IM2COL = header("kernels/conv/im2col.cuh")
ROW_BYTES: int = IM2COL.ROW_BYTES
MAX_BOX_POINTS = 1024
CLUSTERS = (2, 4, 8)

# The limits of an im2col map, by its count of spatial axes.
_CORNER_LIMITS = {1: 1 << 15, 2: 1 << 7, 3: 1 << 4}
_MAX_STEP = 8

Corners = tuple[Shape, Shape]  # the lower and the upper
Map = TensorMap | bytes  # one for an empty box is left blank


class Im2colAxis(NamedTuple):
    """Point j of the axis loads position `first + j * step`, plus a box's offset."""

    walk: WalkAxis
    phases: tuple[AxisPhase, ...]
    first: int
    step: int
    points: int
    shared: bool  # whether taps a whole number of points apart read the same box

    def place(self, position: int) -> tuple[int, int]:
        """For the tap through which point 0 reads `position`: where in its box it starts, and the box's offset."""
        return divmod(position - self.first, self.step) if self.shared else (0, position - self.first)

    @property
    def inside_share(self) -> float:
        """Of the points that its boxes load, those that are not padding."""
        starts = {self.first + self.place(position)[1] for phase in self.phases for _, position in phase.taps}

        def below(limit: int, start: int) -> int:
            return min(max(ceil_div(limit - start, self.step), 0), self.points)

        inside = sum(below(self.walk.source_size, start) - below(0, start) for start in starts)
        return inside / (len(starts) * self.points) if starts else 1


def im2col_axis(walk: WalkAxis, shared: bool) -> Im2colAxis:
    phases = tuple(map(walk.phase, range(walk.phases)))
    positions = [position for phase in phases for _, position in phase.taps]
    step = walk.source_step if walk.points > 1 else 1
    axis = Im2colAxis(walk, phases, min(positions, default=0), step, walk.points, shared)
    points = axis.points
    for shift, offset in map(axis.place, positions):
        # A tap reads `shift` points past the last one. The row may still be shorter than that, if those points and the
        # next row's first ones, which are read in their place, are all padding.
        start, needed = axis.first + offset, axis.points + shift
        enough = max(ceil_div(walk.source_size - start, step), needed - ceil_div(-start, step))
        points = max(points, min(needed, enough))
    return axis._replace(points=points)


def _flat_index(coordinates: Shape, sizes: list[int]) -> int:
    return sum(coordinate * math.prod(sizes[:axis]) for axis, coordinate in enumerate(coordinates))


class Im2col(NamedTuple):
    """A pass's axes, innermost first. Taps share boxes along the first `halo` of them."""

    axes: tuple[Im2colAxis, ...]
    halo: int
    batch: int

    @property
    def points(self) -> int:
        return self.batch * math.prod(axis.points for axis in self.axes)

    @property
    def outside_share(self) -> float:
        """Of the rows of its boxes, those that are padding. TMA is slow to write their zeros."""
        return 1 - math.prod(axis.inside_share for axis in self.axes)

    @property
    def grid(self) -> Fields:
        return Fields(sizes=[axis.points for axis in self.axes])

    def rows_to(self, shifts: Shape) -> int:
        """The rows of a box from a point to the one that lies so far on along each axis."""
        return _flat_index(shifts, [axis.points for axis in self.axes])

    def tap_number(self, taps: Shape) -> int:
        return _flat_index(taps, [axis.walk.kernel for axis in self.axes])

    def of_result(self) -> "Im2col":
        """The same points over the result's image. Those that overhang it load zeros."""
        axes = (
            a._replace(walk=a.walk._replace(source_size=a.walk.result_size), phases=(), first=0, step=1)
            for a in self.axes
        )
        return self._replace(axes=tuple(axes))

    @property
    def corners(self) -> Corners:
        upper = (axis.first + axis.step * (axis.points - 1) + 1 - axis.walk.source_size for axis in self.axes)
        return tuple(axis.first for axis in self.axes), tuple(upper)

    @property
    def within_limits(self) -> bool:
        limit = _CORNER_LIMITS[len(self.axes)]
        offsets = [axis.place(position)[1] for axis in self.axes for phase in axis.phases for _, position in phase.taps]
        return (
            all(-limit <= corner < limit for corners in self.corners for corner in corners)
            and max(offsets, default=0) < 2 * limit
            and all(axis.step <= _MAX_STEP for axis in self.axes)
            and self.points <= MAX_COUNT
        )

    def maps(self, problem: Problem, buffer: Pointer, points: int, channels: int, chunk: int) -> tuple[Fields, Map]:
        """An `Im2colSource` for the whole chunks of so many channels, and the map for the rest of them."""
        steps, pitch = tuple(axis.step for axis in self.axes), chunk * problem.dtype.itemsize
        whole, last = (
            dense_map(problem, buffer, problem.shape_of(buffer), (width, points), self.corners, steps, pitch)
            for width in box_lengths(channels, chunk)
        )
        return Fields(map=whole, first=self.corners[0], step=steps, box_points=points), last


def dense_map(
    problem: Problem,
    buffer: Pointer,
    shape: Shape,
    box: Shape,
    corners: Corners | None = None,
    steps: Shape = (1, 1),
    pitch: int = ROW_BYTES,
) -> Map:
    """`steps` are those of the axes between the first and the last. The box's rows land `pitch` bytes apart."""
    sizes, dtype = shape[::-1], problem.dtype
    strides = tuple(dtype.itemsize * math.prod(sizes[:axis]) for axis in range(1, len(sizes)))
    rounds = dtype.itemsize == 4
    return TensorMap(buffer, dtype, sizes, strides, box, (1, *steps, 1), pitch, corners, rounds) if all(box) else b""


def filter_map(problem: Problem, results: int, sources: int, pitch: int = ROW_BYTES) -> Map:
    """For boxes of so many channels of the result and of the source, in one tap."""
    geometry = problem.geometry
    shape = (geometry.groups, geometry.group_out_channels, geometry.window.taps, geometry.group_in_channels)
    box = (results, 1, sources, 1) if problem.conv_pass == "input_grad" else (sources, 1, results, 1)
    return dense_map(problem, WEIGHT, shape, box, pitch=pitch)


def im2col_of(problem: Problem, halo: int) -> Im2col | None:
    """None where TMA's limits, or the kernels' tables, rule it out."""
    walk, window = walk_of(problem), problem.geometry.window
    if window.taps > IM2COL.IM2COL_TAPS or walk.phase_count > IM2COL.IM2COL_PHASES:
        return None
    axes = tuple(im2col_axis(axis, index < halo) for index, axis in enumerate(walk.axes[::-1][: window.rank]))
    im2col = Im2col(axes, halo, problem.geometry.batch)
    return im2col if im2col.within_limits else None


def usable_sms(gpu: DeviceProperties, cluster: int) -> int:
    """How many blocks surely run at once. A cluster lies within one of the card's uneven GPCs."""
    return gpu.sm_count if cluster <= 2 else gpu.sm_count * 7 // 8


def loaded(cost: CostModel, amount: float, pixel_bytes: int) -> Cost | float:
    """An amount of loading by TMA, which counts for more where pixels straddle sectors or lines."""
    if pixel_bytes % 64 == 0:
        return amount
    return cost(straddled_sector=amount) if pixel_bytes % 32 else cost(straddled_line=amount)

"""A problem at stride 1 as one stack of strips: the host's side of rows.cuh and drain.cuh."""

from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, ceil_div
from minidl_cupy.kernels.conv.sizing import MAX_GRID_Y
from minidl_cupy.kernels.conv.split_k import split_count
from minidl_cupy.kernels.conv.walk import UNIT_AXIS
from minidl_cupy.tuning.plan import MAX_COUNT
from minidl_cupy.tuning.problem import OUTPUT, WEIGHT, WORKSPACE, Epilogue, Problem

_HEADER = header("kernels/conv/strips/rows.cuh")
_MOST_WAVES = 4


class StripAxis(NamedTuple):
    """Result i and tap r meet source i + r - padding."""

    source: int
    result: int
    taps: int
    padding: int

    @property
    def pitch(self) -> int:
        """Neighbours share the padding between them."""
        return max(self.source + self.padding, self.result + self.taps - 1 - self.padding)


class Cut(NamedTuple):
    """Strips of so many source columns, whose rows are shared out among `parts` blocks."""

    columns: int
    rows: int
    parts: int
    block_rows: int


class Stack(NamedTuple):
    """In wgrad, the source is the input and the result is the output's gradient."""

    problem: Problem
    z: StripAxis
    y: StripAxis
    x: StripAxis

    @property
    def is_wgrad(self) -> bool:
        return self.problem.conv_pass == "weight_grad"

    @property
    def is_dgrad(self) -> bool:
        return self.problem.conv_pass == "input_grad"

    @property
    def channels(self) -> tuple[int, int]:
        """The source's and the result's."""
        both = self.problem.geometry.in_channels, self.problem.geometry.out_channels
        return both[::-1] if self.is_dgrad else both

    @property
    def width(self) -> int:
        return self.problem.geometry.batch * self.z.result * self.x.pitch

    @property
    def grid_planes(self) -> int:
        return self.z.taps if self.is_wgrad else 1

    @property
    def window(self) -> Scope:
        has_depth = self.problem.geometry.window.rank == 3
        return _HEADER.Window(self.z.taps, self.y.taps, self.x.taps, has_depth, self.is_dgrad)

    def cuts(self, columns: int, channel_tiles: int, resident_blocks: int) -> Iterator[Cut]:
        """One for each number of waves, until the last wave is nearly full."""
        rows = (ceil_div(self.width, columns - self.x.taps + 1) - 1) * self.y.pitch + self.y.result
        part_blocks = channel_tiles * self.grid_planes
        for waves in range(1, _MOST_WAVES + 1):
            parts = min(max(waves * resident_blocks // part_blocks, 1), MAX_GRID_Y)
            block_rows = ceil_div(rows, split_count(self.problem, parts) if self.is_wgrad else parts)
            yield Cut(columns, rows, ceil_div(rows, block_rows), block_rows)
            if parts * part_blocks >= 0.9 * waves * resident_blocks:
                return

    def params(self, cut: Cut, epilogue: Epilogue) -> Fields:
        (problem, z, y, x), (sources, results) = self, self.channels
        source = Fields(depth=z.source, height=y.source, width=x.source, channels=sources)
        source.update(front=z.padding, top=y.padding, left=x.padding, columns=cut.columns)
        result = Fields(depth=z.result, height=y.result, width=x.result, channels=results)
        result.update(front=0, top=0, left=0, columns=cut.columns - x.taps + 1)
        stack = Fields(pitch=x.pitch, height=y.pitch, depth=z.result, samples=problem.geometry.batch)
        stack.update(rows=cut.rows, block_rows=cut.block_rows, source=source, result=result)
        if self.is_wgrad:
            return Fields(input=problem.operands[0], gradient=OUTPUT, workspace=WORKSPACE, stack=stack)
        return Fields(layer=Fields(source=problem.operands[0], weight=WEIGHT, stack=stack, epilogue=epilogue.params))


def stack_of(problem: Problem, gpu: DeviceProperties) -> Stack | None:
    """None if no kernel on strips serves the problem."""
    axes = (UNIT_AXIS, UNIT_AXIS, *problem.geometry.window.axes)[-3:]
    if not gpu.has.cp_async or problem.dtype.itemsize != 2 or problem.splits or axes[1].kernel == 1:
        return None
    if any(axis.stride > 1 or axis.span != axis.kernel or axis.before >= axis.kernel for axis in axes):
        return None
    if problem.conv_pass == "input_grad":
        stack = Stack(problem, *(StripAxis(a.output, a.input, a.kernel, a.kernel - 1 - a.before) for a in axes))
    else:
        stack = Stack(problem, *(StripAxis(a.input, a.output, a.kernel, a.before) for a in axes))
    return stack if max(stack.width * stack.y.pitch, *stack.channels) <= MAX_COUNT // 2 else None

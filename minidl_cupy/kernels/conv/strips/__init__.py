"""A problem at stride 1 as one stack of strips: the host's side of rows.cuh and drain.cuh."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, ceil_div, round_up
from minidl_cupy.kernels.conv.sizing import MAX_GRID_Y, statistics_bytes
from minidl_cupy.kernels.conv.split_k import partial_bytes, split_count, with_split_k
from minidl_cupy.kernels.conv.walk import three_axes
from minidl_cupy.kernels.kit.split_k import reduction_cost
from minidl_cupy.tuning.cost import Cost, CostModel
from minidl_cupy.tuning.plan import MAX_COUNT, Plan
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
    """Strips of so many source columns and `rows` in all, of which each block has `block_rows`."""

    columns: int
    rows: int
    block_rows: int
    grid: tuple[int, int, int]  # tiles of channels, parts of the stack, and in wgrad the filter's planes
    resident: int  # blocks in an SM

    def sm_blocks(self, gpu: DeviceProperties) -> int:
        return ceil_div(math.prod(self.grid), gpu.sm_count)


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
    def window(self) -> Scope:
        has_depth = self.problem.geometry.window.rank == 3
        return _HEADER.Window(self.z.taps, self.y.taps, self.x.taps, has_depth, self.is_dgrad)

    def cuts(self, gpu: DeviceProperties, columns: int, channel_tiles: int, resident: int) -> Iterator[Cut]:
        """One for each number of waves, until the last wave is nearly full."""
        rows = (ceil_div(self.width, columns - self.x.taps + 1) - 1) * self.y.pitch + self.y.result
        planes, wave = self.z.taps if self.is_wgrad else 1, resident * gpu.sm_count
        for blocks in range(wave, (_MOST_WAVES + 1) * wave, wave):
            parts = min(max(blocks // (channel_tiles * planes), 1), MAX_GRID_Y)
            block_rows = ceil_div(rows, split_count(self.problem, parts) if self.is_wgrad else parts)
            yield Cut(columns, rows, block_rows, (channel_tiles, ceil_div(rows, block_rows), planes), resident)
            if parts * channel_tiles * planes >= 0.9 * blocks:
                return

    def memory_cost(self, cost: CostModel, cut: Cut) -> Cost:
        """Blocks that share a pixel do not keep in step, so what they share of it moves more than once."""
        problem, share = self.problem, 1 - 1 / cut.grid[0]
        written = 0 if self.is_wgrad else problem.size_of(problem.result) * problem.dtype.itemsize
        pixel_bytes = min(self.channels) * problem.dtype.itemsize
        alignment = math.gcd(pixel_bytes, round_up(ceil_div(pixel_bytes, cut.grid[0]), 16))
        overlap = (self.y.taps - 1) / cut.block_rows * problem.size_of(problem.operands[0]) * problem.dtype.itemsize
        amounts = {"memory": problem.nbytes, "written": written, "overlap": overlap}
        amounts["strip_edge"] = problem.nbytes * (self.x.taps - 1) / cut.columns
        amounts |= {f"shared_{unit}": written * share * (alignment % unit > 0) for unit in (32, 64, 128)}
        return cost(**{name: cost.streaming(nbytes) for name, nbytes in amounts.items()})

    def total_cycles(self, gpu: DeviceProperties, cut: Cut, cost: Cost) -> float:
        reduction = reduction_cost(cut.grid[1] * partial_bytes(self.problem), gpu).cycles if self.is_wgrad else 0
        return float(cost.cycles + reduction)

    def plan(self, gpu: DeviceProperties, name: str, kernel: Kernel, cut: Cut, cost: Cost, epilogue: Epilogue) -> Plan:
        operation = kernel.operation
        scratch_bytes = operation.THREADS * statistics_bytes(epilogue, 8)
        shared_bytes = gpu.room_for_only(cut.resident, max(operation.SHARED_BYTES, scratch_bytes))
        launch = Launch(kernel, cut.grid, operation.THREADS, self._params(cut, epilogue), shared_bytes)
        if self.is_wgrad:
            return with_split_k(self.problem, gpu, Plan(name, (launch,), cost), cut.grid[1], overhangs=True)
        return Plan(name, (launch,), cost, statistics_slots=cut.grid[1])

    def _params(self, cut: Cut, epilogue: Epilogue) -> Fields:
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
    axes = three_axes(problem)
    if not gpu.has.cp_async or problem.dtype.itemsize != 2 or problem.splits or axes[1].kernel == 1:
        return None
    if any(axis.stride > 1 or axis.span != axis.kernel or not 0 <= axis.before < axis.kernel for axis in axes):
        return None
    if problem.conv_pass == "input_grad":
        stack = Stack(problem, *(StripAxis(a.output, a.input, a.kernel, a.kernel - 1 - a.before) for a in axes))
    else:
        stack = Stack(problem, *(StripAxis(a.input, a.output, a.kernel, a.before) for a in axes))
    return stack if max(stack.width * stack.y.pitch, *stack.channels) <= MAX_COUNT // 2 else None

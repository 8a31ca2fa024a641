"""Plans for stacked.cuh: the forward pass and the input gradient of small images."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from minidl.core.geometry import Axis
from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, ceil_div, round_up
from minidl_cupy.kernels.conv.walk import Walk, WalkAxis, forward_walk, input_grad_walk, three_axes
from minidl_cupy.kernels.matmul.block_mma import MAX_PITCH_BYTES, taps_share_loads
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import MAX_COUNT, Plan
from minidl_cupy.tuning.problem import WEIGHT, Epilogue, Problem

_HEADER = header("kernels/conv/implicit_gemm/stacked.cuh")
_STACK, _CHANNELS, _K_BYTES = _HEADER.STACK, _HEADER.PANE_CHANNELS, _HEADER.K_STEP_BYTES
_MOST_TAPS, _LONGEST_SIDE = 16, 16  # of the filter, and of a pane
_LEAST_WARP_PIXELS, _MOST_WARP_PIXELS = 6, 32
_STACKS = (1, 2, 4)
_SPARE_REGISTERS = 215  # for accumulators, fragments and the loaders' rows
_OFFERED = 2


class _Side(NamedTuple):
    axis: Scope  # a `PaneAxis`
    panes: int
    products: int  # pairs of a result and a tap that have an MMA


class _Tile(NamedTuple):
    y: _Side
    x: _Side
    stacks: int
    mma: Scope  # a `PaneMma`

    def slots(self, problem: Problem) -> int:
        return ceil_div(_images(problem), self.stacks * _STACK) * self.y.panes * self.x.panes

    def work_tiles(self, problem: Problem, walk: Walk) -> int:
        return self.slots(problem) * problem.geometry.groups * ceil_div(walk.result_channels, _CHANNELS)


def _images(problem: Problem) -> int:
    return problem.geometry.batch * three_axes(problem)[0].input


def _suits(problem: Problem, gpu: DeviceProperties, walk: Walk) -> bool:
    z, y, x = three_axes(problem)
    has_card = taps_share_loads(gpu, problem.dtype)
    is_plain = problem.conv_pass != "weight_grad" and z.stride == 1 and z.input == z.output and not problem.is_empty
    has_channels = all(n >= _CHANNELS and not n % 8 for n in (walk.source_channels, walk.result_channels))
    # Indices reach past the last image, by a tile's worth for each block.
    images = _images(problem) + z.span + (gpu.sm_count + 1) * max(_STACKS) * _STACK
    fits = images * max(y.input * x.input, y.output * x.output) <= MAX_COUNT
    fits = fits and problem.size_of(WEIGHT) * problem.dtype.itemsize <= MAX_PITCH_BYTES
    return has_card and is_plain and has_channels and fits and 1 < y.kernel * x.kernel <= _MOST_TAPS


def _sources_of(axis: WalkAxis, result: int) -> list[int]:
    """Those that its taps read, in the padding too."""
    point, position = divmod(result, axis.result_step)
    return [point * axis.source_step + source for _, source in axis.phase(position).taps]


@lru_cache(maxsize=1024)
def _sides(axis: Axis, dgrad: bool) -> list[_Side]:
    """The ways to cut an axis into panes. Only one pane, or two that mirror each other, can leave the padding out."""
    walked = input_grad_walk(axis) if dgrad else forward_walk(axis)
    source_size, size = walked.source_size, walked.result_size
    is_symmetric = (axis.output - 1) * axis.stride + axis.span - axis.input == 2 * axis.before
    sides = {}
    for panes in sorted({1, min(size, 2), ceil_div(size, _LONGEST_SIDE // 2), ceil_div(size, _LONGEST_SIDE // 4)}):
        is_mirrored = panes == 2 and is_symmetric
        has_edge = panes == 1 or is_mirrored
        results = round_up(ceil_div(size, panes), 1 if has_edge else walked.result_step)
        if results > _LONGEST_SIDE or results in sides:
            continue
        read = [[s for s in _sources_of(walked, r) if not has_edge or 0 <= s < source_size] for r in range(results)]
        if all(read):
            first, last = min(map(min, read)), max(map(max, read))
            window = dgrad, axis.kernel, axis.stride, axis.dilation, axis.before
            scope = _HEADER.PaneAxis(*window, results, first, last + 1 - first, is_mirrored)
            sides[results] = _Side(scope, ceil_div(size, results), sum(map(len, read)))
    return list(sides.values())


def _tiles(problem: Problem, gpu: DeviceProperties) -> Iterator[_Tile]:
    """Those that fit a card, and have fewer MMAs than a GEMM has, unless that one would need phases."""
    (z, *axes), dgrad = three_axes(problem), problem.conv_pass == "input_grad"
    in_a_gemm, has_phases = math.prod(a.kernel * a.output for a in axes), dgrad and all(a.stride > 1 for a in axes)
    ys, xs = (_sides(axis, dgrad) for axis in axes)
    for y, x, stacks in itertools.product(ys, xs, _STACKS if z.kernel == 1 else [1]):
        saves = y.products * y.panes * x.products * x.panes < in_a_gemm
        is_filled = stacks * _STACK < 2 * _images(problem) and (stacks == 1 or y.panes * x.panes == 1)
        is_sized = 2 * _LEAST_WARP_PIXELS <= stacks * y.axis.RESULTS * x.axis.RESULTS <= 2 * _MOST_WARP_PIXELS
        if not (is_filled and is_sized and (saves or has_phases)):
            continue
        mma = _HEADER.PaneMma(problem.dtype, dgrad, y.axis, x.axis, stacks)
        copies = mma.BYTES // (16 * mma.THREADS)
        registers = 4 * (mma.WARP_PIXELS + mma.TAPS + x.axis.SOURCES) + copies
        fits = registers <= _SPARE_REGISTERS and gpu.shared_bytes >= 2 * mma.BYTES and copies < _HEADER.GATHERERS
        if fits and mma.ROWS > 1 and mma.WARP_PIXELS <= _MOST_WARP_PIXELS:
            yield _Tile(y, x, stacks, mma)


def _stages(gpu: DeviceProperties, tile: _Tile) -> int:
    return min(gpu.shared_bytes // tile.mma.BYTES, 3)


def _cost(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, walk: Walk, tile: _Tile) -> Cost:
    """By the weights of the interleaved loop, so that the two compare alike on every card."""
    cost, mma = CostModel("interleaved", gpu), tile.mma
    rows, filter_rows = mma.BYTES // _K_BYTES, mma.TAPS * _CHANNELS
    products = tile.stacks * tile.y.products * tile.x.products * _STACK * _CHANNELS
    read_rows = 2 * filter_rows + mma.SOURCE_PIXELS * _STACK * _CHANNELS // mma.MMA_M
    issuing = cost(mma=products, read_row=read_rows, stacked_row=rows)
    port = cost(l2_row=rows, stacked_piece=rows - filter_rows * (problem.conv_pass == "input_grad"))
    streaming = cost(l2_streaming=cost.streaming(mma.BYTES * gpu.sm_count))
    k_tile = longest(issuing, longest(port, streaming, sharpness=math.inf))
    k_tile = longest(k_tile, cost(stacked_latency=1) / (_stages(gpu, tile) - 1))
    area = 2 * mma.WARP_PIXELS * _STACK * _CHANNELS
    ends = cost(stacked_tile=1, stacked_element=area, operation=area * epilogue.operations)
    ends += cost(statistic=area * epilogue.gathers_statistics)
    k_tiles = three_axes(problem)[0].kernel * ceil_div(walk.source_channels, mma.TILE_K)
    busy = ceil_div(tile.work_tiles(problem, walk), gpu.sm_count) * (k_tiles * k_tile + ends)
    return cost(launch=1, stacked_start=1) + longest(busy, cost(memory=cost.streaming(problem.moved_bytes)))


def _plan(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, walk: Walk, tile: _Tile, cost: Cost) -> Plan:
    geometry, n_tiles = problem.geometry, ceil_div(walk.result_channels, _CHANNELS)
    z, direction = three_axes(problem)[0], -1 if problem.conv_pass == "input_grad" else 1
    y, x = (
        Fields(panes=side.panes, sources=axis.source_size, results=axis.result_size)
        for side, axis in zip((tile.y, tile.x), walk.axes[-2:], strict=True)
    )
    tiles, stages = tile.work_tiles(problem, walk), _stages(gpu, tile)
    blocks = min(tiles, gpu.sm_count)
    params = Fields(source=problem.operands[0], filter=WEIGHT, images=_images(problem), epilogue=epilogue.params)
    params.update(depth=z.input, planes=z.kernel, plane_step=direction * z.dilation, front=-direction * z.before)
    params.update(source_channels=walk.source_channels, result_channels=walk.result_channels, y=y, x=x)
    params.update(n_tiles=n_tiles, groups=geometry.groups, scheduler=Fields(work_tiles=tiles, blocks=blocks))
    shape = tile.y.axis, tile.x.axis, tile.stacks, stages
    operation = _HEADER.StackedFpropDgrad(problem.dtype, problem.conv_pass == "input_grad", *shape, epilogue.type)
    kernel = Kernel(f"conv_{problem.conv_pass}_stacked", operation, waits_itself=True)
    launch = Launch(kernel, (blocks,), operation.THREADS, params, stages * operation.STAGE_BYTES)
    name = f"mma:stacked-{tile.stacks * _STACK}x{tile.y.axis.RESULTS}x{tile.x.axis.RESULTS}"
    return Plan(name, (launch,), cost, statistics_slots=tile.slots(problem))


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, walk: Walk) -> Iterator[Plan]:
    if _suits(problem, gpu, walk):
        costs = {tile: _cost(problem, gpu, epilogue, walk, tile) for tile in _tiles(problem, gpu)}
        for tile in sorted(costs, key=lambda tile: costs[tile].cycles)[:_OFFERED]:
            yield _plan(problem, gpu, epilogue, walk, tile, costs[tile])

"""Plans for direct.cuh, which serves every problem with one input channel in a group."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from minidl.core.dtypes import compute_dtype
from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import WARP, Fields, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.depthwise.thread_map import ThreadMap, map_threads
from minidl_cupy.kernels.conv.sizing import MAX_GRID_Y, even_part, statistics_bytes
from minidl_cupy.kernels.conv.split_k import split_count, with_split_k
from minidl_cupy.kernels.conv.walk import three_axes
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, WORKSPACE, Epilogue, Problem

_HEADER = header("kernels/conv/depthwise/direct.cuh")
_THREADS, _BLOCKS_PER_SM = _HEADER.DIRECT_THREADS, 2
_STAGED_BYTES = 48 << 10
_MAX_TAPS = 7
_MAX_EXTENT = 1 << 26  # columns past a row's end are multiplied by the stride in 32 bits
# Registers of a thread: for its pixels and their stretch, and in wgrad for its patch of the filter.
_TILE_REGISTERS, _PATCH_REGISTERS = 72, 40


class Tile(NamedTuple):
    """DirectShape, and how a row of the result is cut."""

    width: int
    share: int
    columns: int
    taps: int
    down: int
    spacing: int
    across: int

    @property
    def stretch(self) -> int:
        return (self.columns - 1) * self.down + self.taps

    @property
    def name(self) -> str:
        return f"depthwise:direct-{self.width}x{self.columns}"

    @property
    def shape(self) -> Scope:
        return _HEADER.DirectShape(*self[:5])

    @property
    def row_instructions(self) -> float:
        return 15 + self.stretch * (5 + self.width / self.share) + self.taps * (3 + self.columns * self.width)


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    if problem.conv_pass != "weight_grad":
        yield from (_fprop_dgrad(problem, gpu, epilogue, tile) for tile in _tiles(problem, epilogue))
    elif (problem.splits or 1) <= MAX_GRID_Y:
        yield from (_wgrad(problem, gpu, tile) for tile in _tiles(problem, epilogue))


def _number_bytes(problem: Problem) -> int:
    return compute_dtype(problem.dtype).itemsize


def _rounds(problem: Problem, share: int) -> int:
    """An input's gradient sums over all its output channels, `share` at a time."""
    return problem.geometry.group_out_channels // share if problem.conv_pass == "input_grad" else 1


def _thread_filter_bytes(problem: Problem, width: int, share: int) -> int:
    return _rounds(problem, share) * problem.geometry.window.taps * width * _number_bytes(problem)


def _vector(problem: Problem) -> tuple[int, int]:
    """The most output channels for a thread, and how many of them share an input channel."""
    multiplier = problem.geometry.group_out_channels
    for width in (4, 2) if _number_bytes(problem) == 4 else (2,):
        share = min(width, multiplier)
        fits = problem.conv_pass == "weight_grad" or _thread_filter_bytes(problem, width, share) <= _STAGED_BYTES
        if fits and problem.geometry.out_channels % width == max(width, multiplier) % share == 0:
            return width, share
    return 1, 1


def _tiles(problem: Problem, epilogue: Epilogue) -> Iterator[Tile]:
    axis, (width, share), is_dgrad = three_axes(problem)[-1], _vector(problem), problem.conv_pass == "input_grad"
    common = math.gcd(axis.stride, axis.dilation)
    down, spacing, extent, reach = axis.stride // common, axis.dilation // common, axis.output, axis.kernel
    if is_dgrad:  # one phase is a convolution of stride 1, with some of the taps
        down, spacing, extent, reach = 1, spacing * axis.stride, axis.input, ceil_div(axis.kernel, down)
    taps, words = even_part(reach, _MAX_TAPS), width * _number_bytes(problem) // 4
    yield Tile(width, share, 1, taps, 1, 1, extent)
    if (
        2 * spacing > extent
        or max(axis.input + axis.before + abs(axis.after), axis.stride, axis.dilation) > _MAX_EXTENT
    ):
        return
    spare = 4 if problem.conv_pass == "weight_grad" or epilogue.is_fused else 0  # vectors that those need besides
    for columns in (4, 7) if down <= 2 else ():
        tile = Tile(width, share, columns, taps, down, spacing, ceil_div(extent, spacing * columns) * spacing)
        if words * (columns + tile.stretch + spare) <= _TILE_REGISTERS:
            yield tile


def _params(problem: Problem, threads: ThreadMap, tile: Tile, rows: int) -> Fields:
    """Those that both kernels have."""
    axes = []
    for axis in three_axes(problem):
        common = math.gcd(axis.stride, axis.dilation)
        axes.append(Fields(input=axis.input, output=axis.output, stride=axis.stride, dilation=axis.dilation))
        axes[-1].update(taps=axis.kernel, before=axis.before)
        axes[-1].update(tap_step=axis.stride // common, output_step=axis.dilation // common)
    params = Fields(axes=axes, multiplier=problem.geometry.group_out_channels, taps=problem.geometry.window.taps)
    tiling = Fields(across=tile.across, spacing=tile.spacing, tiles=rows * tile.across)
    return Fields(params, tiling=tiling, threads=threads)


def _cost(problem: Problem, gpu: DeviceProperties, thread_instructions: float, dependent_loads: float) -> Cost:
    cost = CostModel("depthwise_direct", gpu)
    issue, latency = cost(instruction=thread_instructions / (WARP * gpu.sm_count)), cost(load_latency=dependent_loads)
    return cost(launch=1) + longest(cost(memory=cost.streaming(problem.nbytes)), issue, latency, sharpness=3)


def _fprop_dgrad(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, tile: Tile) -> Plan:
    source, is_dgrad = problem.operands[0], problem.conv_pass == "input_grad"
    *outer, _, channels = problem.shape_of(problem.result)
    rows, stored = math.prod(outer), tile.width // tile.share if is_dgrad else tile.width
    threads = map_threads(channels, stored, problem.dtype.itemsize, _THREADS)
    filter_bytes = _thread_filter_bytes(problem, tile.width, tile.share)
    if staged := min(threads.columns, _STAGED_BYTES // filter_bytes):  # the threads whose filters fit
        threads = threads._replace(columns=staged, rows=_THREADS // staged)
    wave = max(_BLOCKS_PER_SM * gpu.sm_count // threads.channel_tiles, 1)
    blocks = even_part(ceil_div(rows * tile.across, threads.rows), wave)
    operation = _HEADER.DirectFpropDgrad(problem.dtype, tile.shape, is_dgrad, staged > 0, epilogue.type)
    rounds = _rounds(problem, tile.share)
    params = Fields(_params(problem, threads, tile, rows), source=source, weight=WEIGHT, epilogue=epilogue.params)
    params.update(source_channels=problem.shape_of(source)[-1], rounds=rounds)
    statistics = threads.threads * statistics_bytes(epilogue, stored, _number_bytes(problem))
    kernel, shared_bytes = Kernel("conv_depthwise_direct", operation), max(staged * filter_bytes, statistics)
    launch = Launch(kernel, (threads.channel_tiles, blocks), threads.threads, params, shared_bytes)
    z, y, x = (axis.kernel / (axis.stride if is_dgrad else 1) for axis in three_axes(problem))
    tile_rows = rounds * z * y * math.ceil(x / tile.taps)
    ending = tile.columns * (10 + stored * (2 + epilogue.operations))
    instructions = rows * tile.across * channels / stored * (150 + ending + tile_rows * tile.row_instructions)
    tiles = ceil_div(rows * tile.across, blocks * threads.rows)  # of one thread
    waves = ceil_div(threads.channel_tiles * blocks, _BLOCKS_PER_SM * gpu.sm_count)
    cost = _cost(problem, gpu, instructions, waves * tiles * (1 + tile_rows))
    return Plan(tile.name, (launch,), cost, statistics_slots=blocks)


def _wgrad(problem: Problem, gpu: DeviceProperties, tile: Tile) -> Plan:
    (*outer, _, channels), (z, y, x) = problem.shape_of(OUTPUT), three_axes(problem)
    rows, row_bytes = math.prod(outer), tile.taps * tile.width * _number_bytes(problem)
    patch_rows = even_part(y.kernel, min(4 * _PATCH_REGISTERS // row_bytes, _MAX_TAPS))
    down, across = ceil_div(y.kernel, patch_rows), ceil_div(x.kernel, tile.taps)
    threads, patches = map_threads(channels, tile.width, problem.dtype.itemsize, _THREADS), z.kernel * down * across
    wave = _BLOCKS_PER_SM * gpu.sm_count
    splits = min(ceil_div(rows * tile.across, threads.rows), wave // (threads.channel_tiles * patches))
    splits = split_count(problem, splits)
    params = Fields(_params(problem, threads, tile, rows), input=INPUT, gradient=OUTPUT, workspace=WORKSPACE)
    params.update(in_channels=problem.geometry.in_channels, patches=patches, patches_down=down, patches_across=across)
    kernel = Kernel("conv_depthwise_direct_weight_grad", _HEADER.DirectWgrad(problem.dtype, tile.shape, patch_rows))
    grid = (threads.channel_tiles, splits, min(patches, MAX_GRID_Y))
    launch = Launch(kernel, grid, threads.threads, params, threads.threads * patch_rows * row_bytes)
    per_tile = 100 + tile.columns * (5 + tile.width) + patch_rows * tile.row_instructions
    instructions = rows * tile.across * channels / tile.width * patches * per_tile
    tiles = ceil_div(rows * tile.across, splits * threads.rows) * ceil_div(
        threads.channel_tiles * splits * patches, wave
    )
    cost = _cost(problem, gpu, instructions, tiles * patch_rows)
    return with_split_k(problem, gpu, Plan(tile.name, (launch,), cost), splits)

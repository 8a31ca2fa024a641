"""Plans for wgrad_shifted.cuh."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from minidl.core.spec import Shape
from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer, ceil_div
from minidl_cupy.kernels.conv.hopper.wgrad import HALO_SLACK_BYTES, modest_stages
from minidl_cupy.kernels.conv.im2col import Map, dense_map, loaded
from minidl_cupy.kernels.conv.split_k import partial_bytes, split_count, with_split_k
from minidl_cupy.kernels.conv.walk import three_axes
from minidl_cupy.kernels.kit.scheduler import k_splits_of
from minidl_cupy.kernels.kit.split_k import reduction_cost
from minidl_cupy.kernels.kit.wgmma import wgmma_cycles
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import MAX_COUNT, Plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WORKSPACE, Problem

_HEADER = header("kernels/conv/hopper/wgrad_shifted.cuh")
_COLUMNS, _STAGES_AT = _HEADER.PATCH_COLUMNS, _HEADER.ShiftedStorage.size
_CHUNKS, _MOST_CHANNELS = (16, 32, 64), 128
_MOST_SIDE, _MOST_AREA = 192, 192 * 160  # of a tile; a larger one would spill
_MOST_ROWS = (6, 9, 12, 18)
_OFFERED = 3


class Tile(NamedTuple):
    out_chunk: int
    in_chunk: int
    rows: int


class Cover(NamedTuple):
    """How one tile covers the problem."""

    tile: Tile
    m: int
    n: int
    boxes: tuple[Shape, Shape]  # the gradient's and the input's: channels, columns, rows
    grid: Fields  # a TileGrid
    patches: Shape  # across and down an image, and a batch's images
    splits: int

    @property
    def blocks(self) -> int:
        return math.prod(self.grid.values()) * self.splits

    @property
    def block_patches(self) -> int:
        return ceil_div(math.prod(self.patches), self.splits)


def _covers(problem: Problem, gpu: DeviceProperties) -> Iterator[Cover]:
    geometry, (z, y, x) = problem.geometry, three_axes(problem)
    outs, ins, height = geometry.group_out_channels, geometry.group_in_channels, y.output + y.kernel - 1
    chunks = ([size for size in _CHUNKS if size == _CHUNKS[0] or size < 2 * count] for count in (outs, ins))
    heights = dict.fromkeys(ceil_div(height, ceil_div(height, most)) for most in _MOST_ROWS)
    for tile in itertools.starmap(Tile, itertools.product(*chunks, heights)):
        m, n = ceil_div(y.kernel * tile.out_chunk, _HEADER.WGMMA_M) * _HEADER.WGMMA_M, x.kernel * tile.in_chunk
        gradient = min(outs, tile.out_chunk), _COLUMNS, tile.rows + y.kernel - 1
        source = min(ins, tile.in_chunk), _COLUMNS + x.kernel - 1, tile.rows
        grid = Fields(n_tiles=ceil_div(ins, tile.in_chunk), m_tiles=ceil_div(outs, tile.out_chunk))
        grid.update(batches=geometry.groups * z.kernel)
        patches = ceil_div(x.output, _COLUMNS), ceil_div(height, tile.rows), geometry.batch * z.output
        splits = split_count(problem, min(gpu.sm_count // math.prod(grid.values()), math.prod(patches)))
        if max(m, n) <= _MOST_SIDE and m * n <= _MOST_AREA and math.prod(patches) <= MAX_COUNT:
            yield Cover(tile, m, n, (gradient, source), grid, patches, splits)


def _cost(problem: Problem, gpu: DeviceProperties, cover: Cover) -> Cost:
    """A patch takes the longer of its MMAs and its loads. Memory bounds the whole."""
    cost, geometry, itemsize = CostModel("hopper_shifted", gpu), problem.geometry, problem.dtype.itemsize
    mmas = cost(mma=cover.m / 64 * cover.tile.rows * wgmma_cycles(cover.n))
    loads = cost(patch=1)
    channels = (geometry.group_out_channels, geometry.out_channels), (geometry.group_in_channels, geometry.in_channels)
    for (width, *sides), (in_group, in_pixel) in zip(cover.boxes, channels, strict=True):
        rows = math.prod(sides)
        loads += cost(loaded_row=rows, loaded_byte=loaded(cost, rows * width * itemsize, in_group * itemsize))
        loads += cost(shared_line=rows * (width < min(in_pixel, 64)))  # other blocks load the rest of it
    waves = ceil_div(cover.blocks, gpu.sm_count)
    busy = waves * cover.block_patches * longest(mmas, loads, sharpness=4)
    ends = cost(launch=1, first_patch=loads, last_patch=mmas, stored_square=waves * cover.m * cover.n / 64**2)
    return ends + longest(busy, cost(memory=cost.streaming(problem.moved_bytes)), sharpness=4)


def _map(problem: Problem, buffer: Pointer, box: Shape, chunk: int) -> Map:
    batch, *sides, channels = problem.shape_of(buffer)
    shape = (batch, *(1, *sides)[-3:], channels)
    return dense_map(problem, buffer, shape, (*box, 1, 1), steps=(1, 1, 1), pitch=chunk * problem.dtype.itemsize)


def _plan(problem: Problem, gpu: DeviceProperties, cover: Cover, cost: Cost) -> Plan:
    geometry, tile, (z, y, x), (across, down, _) = problem.geometry, cover.tile, three_axes(problem), cover.patches
    operation = _HEADER.ShiftedWgrad(problem.dtype, y.kernel, x.kernel, *tile)
    stages = min(modest_stages(gpu, operation.STAGE_BYTES), max(cover.block_patches, 2))
    params = Fields(
        gradient=_map(problem, OUTPUT, cover.boxes[0], tile.out_chunk),
        input=_map(problem, INPUT, cover.boxes[1], tile.in_chunk),
        box_bytes=sum(map(math.prod, cover.boxes)) * problem.dtype.itemsize,
        k_splits=k_splits_of(math.prod(cover.patches), cover.splits),
        stages=Fields(offset=_STAGES_AT, stage_bytes=operation.STAGE_BYTES, stages=stages),
    )
    params.update(in_channels=geometry.group_in_channels, out_channels=geometry.group_out_channels)
    params.update(left=x.before, top=y.before, front=z.before, across=across, down=down, depth=z.output)
    params.update(workspace=WORKSPACE, planes=z.kernel, grid=cover.grid)
    shared_bytes = gpu.room_for_only(1, _STAGES_AT + stages * operation.STAGE_BYTES + HALO_SLACK_BYTES)
    kernel = Kernel("conv_weight_grad_shifted", operation, waits_itself=True)
    launch = Launch(kernel, (cover.blocks,), operation.THREADS, params, shared_bytes)
    name = f"wgmma:shifted-{tile.out_chunk}x{tile.in_chunk}x{tile.rows}"
    return with_split_k(problem, gpu, Plan(name, (launch,), cost), cover.splits, overhangs=True)


def plans(problem: Problem, gpu: DeviceProperties) -> Iterator[Plan]:
    geometry, axes = problem.geometry, three_axes(problem)
    is_narrow = max(geometry.group_in_channels, geometry.group_out_channels) <= _MOST_CHANNELS
    is_dense = all(axis.stride == 1 and axis.span == axis.kernel for axis in axes)
    if problem.dtype.itemsize == 2 and is_narrow and is_dense and axes[1].kernel > 1:
        costed = [(cover, _cost(problem, gpu, cover)) for cover in _covers(problem, gpu)]
        costed.sort(key=lambda each: (each[1] + reduction_cost(each[0].splits * partial_bytes(problem), gpu)).cycles)
        yield from (_plan(problem, gpu, *each) for each in costed[:_OFFERED])

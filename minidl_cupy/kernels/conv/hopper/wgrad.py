"""Plans for wgrad.cuh and wgrad_tf32.cuh."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer, ceil_div, round_up
from minidl_cupy.kernels.conv.im2col import (
    CLUSTERS,
    MAX_BOX_POINTS,
    ROW_BYTES,
    Im2col,
    im2col_of,
    loaded,
    usable_sms,
)
from minidl_cupy.kernels.conv.split_k import is_whole, repair_of, split_count, with_split_k
from minidl_cupy.kernels.kit.scheduler import k_splits_of
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, WORKSPACE, Problem

_HEADER, _TF32_HEADER = header("kernels/conv/hopper/wgrad.cuh"), header("kernels/conv/hopper/wgrad_tf32.cuh")
_STAGES_AT = _HEADER.WgradStorage.size
HALO_SLACK_BYTES = 4096  # compute-sanitizer takes three overlapping panels for three that follow each other
_LEAST_STAGES = 3
_SPARED_BYTES = 39 << 10  # for blocks of the reduction that follows, and of the sweeps that a step runs meanwhile
_SWIZZLE_BYTES = 8 * ROW_BYTES  # after which its pattern repeats
_LEAST_SPLIT_POINTS = 256  # fewer would cost more to add than they save


class Tile(NamedTuple):
    """Of the weight. Its rows are M in 16 bits, and N in TF32."""

    rows: int  # output channels
    columns: int  # input channels of one tap or several
    k: int
    halo: int = 0  # the channels of a box that adjacent taps share, if they do

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}x{self.k}" + "-halo" * bool(self.halo)

    @property
    def box_taps(self) -> int:
        return _HEADER.HALO_TAPS if self.halo else 1

    def chunk(self, problem: Problem) -> int:
        """The channels of an input box."""
        return self.halo or ROW_BYTES // problem.dtype.itemsize


_TILES = {  # by the size of an element
    2: (
        *(Tile(rows, columns, 64) for rows in (64, 128) for columns in (64, 128, 192, 256)),
        Tile(64, 64, 128),
        Tile(64, 192, 128, halo=64),
        Tile(64, 576, 128, halo=64),
        Tile(64, 288, 128, halo=32),
        Tile(64, 96, 128, halo=32),
    ),
    4: tuple(Tile(*shape, 32) for shape in ((64, 128), (64, 256), (64, 384), (128, 128), (128, 256), (256, 128))),
}


class Cover(NamedTuple):
    """How one tile shape covers the weight, and what a K tile loads."""

    tile: Tile
    im2col: Im2col
    tap_groups: list[Fields]
    chunks: int
    grid: Fields  # a TileGrid
    box_points: int
    stage_bytes: int

    @property
    def tiles(self) -> int:
        return math.prod(self.grid.values())

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.im2col.points, self.tile.k)


def _tap_groups(im2col: Im2col, tile: Tile) -> Iterator[Fields]:
    width, *others = (axis.walk.kernel for axis in im2col.axes)
    for first in itertools.product(range(0, width, tile.box_taps), *map(range, others)):
        offset = [tap * axis.walk.dilation for tap, axis in zip(first, im2col.axes, strict=True)]
        yield Fields(offset=offset, first_tap=im2col.tap_number(first), taps=min(tile.box_taps, width - first[0]))


def _cover(problem: Problem, gpu: DeviceProperties, im2col: Im2col, tile: Tile) -> Cover | None:
    """None if the tile is needlessly large, or three stages don't fit."""
    geometry, chunk, itemsize = problem.geometry, tile.chunk(problem), problem.dtype.itemsize
    own_boxes = tile.columns // (chunk * tile.box_taps)
    box_points = round_up(tile.k + (tile.box_taps - 1) * im2col.axes[0].walk.dilation, 8)
    stage_bytes = round_up((tile.rows * tile.k + own_boxes * chunk * box_points) * itemsize, _SWIZZLE_BYTES)
    tap_groups, chunks = list(_tap_groups(im2col, tile)), ceil_div(geometry.group_in_channels, chunk)
    boxes, least = len(tap_groups) * chunks, _TILES[problem.dtype.itemsize][0]
    too_wide = tile.columns > least.columns and own_boxes > boxes
    too_tall = tile.rows > least.rows and tile.rows >= 2 * geometry.group_out_channels
    too_fine = chunk * itemsize < ROW_BYTES and chunks % 2 == 0  # whole rows would waste no more
    fits = box_points <= MAX_BOX_POINTS and _STAGES_AT + _LEAST_STAGES * stage_bytes <= gpu.shared_bytes
    if too_wide or too_tall or too_fine or not fits:
        return None
    m_tiles = ceil_div(geometry.group_out_channels, tile.rows)
    grid = Fields(n_tiles=ceil_div(boxes, own_boxes), m_tiles=m_tiles, batches=geometry.groups)
    return Cover(tile, im2col, tap_groups, chunks, grid, box_points, stage_bytes)


def modest_stages(gpu: DeviceProperties, stage_bytes: int) -> int:
    return min(max((gpu.shared_bytes - _SPARED_BYTES - _STAGES_AT) // stage_bytes, _LEAST_STAGES), _HEADER.MAX_STAGES)


def _loads(problem: Problem, cost: CostModel, cover: Cover) -> tuple[Cost, Cost | float]:
    """Of an average K tile: its cost to TMA, and its bytes."""
    geometry, itemsize, (n_tiles, m_tiles, _) = problem.geometry, problem.dtype.itemsize, cover.grid.values()
    input_rows, points = cover.box_points * len(cover.tap_groups) * cover.chunks / n_tiles, cover.tile.k / m_tiles
    rows = input_rows + points * ceil_div(geometry.group_out_channels * itemsize, ROW_BYTES)
    elements = input_rows * geometry.group_in_channels / cover.chunks + points * geometry.group_out_channels
    nbytes = loaded(cost, elements * itemsize, geometry.group_in_channels * itemsize)
    return cost(loaded_byte=nbytes, loaded_row=rows, outside_row=input_rows * cover.im2col.outside_share), nbytes


def _share_in_long_runs(cover: Cover) -> float:
    """Of the input's points, those in runs of padding that outlast the stages, so that no other K tile hides them."""
    points, share = 1, 0.0
    for axis in cover.im2col.axes:
        points, outside = points * axis.points, 1 - axis.inside_share
        share += outside * (outside * points > _LEAST_STAGES * cover.tile.k)
    return min(share, 1)


def _cost(problem: Problem, gpu: DeviceProperties, cover: Cover, splits: int, cluster: int) -> Cost:
    """A K tile takes the longest of its MMAs, its loads and its latency. L2 and memory bound the whole."""
    cost, tile, itemsize = CostModel("hopper_wgrad", gpu), cover.tile, problem.dtype.itemsize
    squares, is_lone = tile.rows * tile.columns / 64**2, tile.rows == 64 and tile.columns <= 256  # one warpgroup
    mmas = cost(mma=squares * tile.k * itemsize, lone_k_tile=is_lone)
    loads, loaded_bytes = _loads(problem, cost, cover)
    if itemsize == 4:
        mmas += cost(transposed_byte=cover.stage_bytes, transposed_row=tile.rows)
    k_tile = longest(mmas, loads, cost(k_tile=1))
    share, input_rows = (
        _share_in_long_runs(cover),
        cover.box_points * tile.columns / tile.chunk(problem) / tile.box_taps,
    )
    k_tile = (1 - share) * k_tile + share * longest(mmas, cost(outside_run=input_rows))
    if cluster > 2:  # such clusters crowd into a few GPCs, whose SMs share a path to L2
        k_tile = longest(k_tile, cost(crowded_byte=loaded_bytes))
    ending = cost(wave=1, staged_column=tile.columns)
    ending += cost(stored_square=squares / cluster, cluster_square=squares * (cluster > 1))
    waves = ceil_div(cover.tiles * splits, gpu.sm_count)
    l2 = cost(l2_byte=loaded_bytes) * (cover.tiles * cover.k_tiles / gpu.sm_count)
    moving = cost.streaming(problem.moved_bytes)
    memory = cost(memory=moving, short_pipeline=moving / modest_stages(gpu, cover.stage_bytes))
    streaming = longest(waves * ceil_div(cover.k_tiles, splits) * k_tile, l2, memory, sharpness=3)
    return cost(launch=1) + streaming + waves * ending


def _plan(problem: Problem, gpu: DeviceProperties, cover: Cover, suffix: str, partials: int, cluster: int = 1) -> Plan:
    geometry, tile, im2col = problem.geometry, cover.tile, cover.im2col
    splits, whole = partials * cluster, is_whole(problem, partials)
    # A halo's padding points overhang the output. If no reduction follows, the repair falls to this kernel.
    repair_type, repair = repair_of(problem, overhangs=whole and tile.halo > 0)
    if problem.dtype.itemsize == 4:
        operation = _TF32_HEADER.WgradTf32(len(im2col.axes), TILE_M=tile.columns, TILE_N=tile.rows, CLUSTER=cluster)
    else:
        operation = _HEADER.Wgrad(problem.dtype, len(im2col.axes), *tile, CLUSTER=cluster, Repair=repair_type)
    useful_stages = max(2, ceil_div(cover.k_tiles, splits))
    stages = min(modest_stages(gpu, cover.stage_bytes), useful_stages)
    chunk, itemsize = tile.chunk(problem), problem.dtype.itemsize
    params = Fields(
        k_splits=k_splits_of(cover.k_tiles, splits),
        leading_bytes=(im2col.axes[0].walk.dilation if tile.halo else cover.box_points) * chunk * itemsize,
        stages=Fields(offset=_STAGES_AT, stage_bytes=cover.stage_bytes, stages=stages),
    )
    gradient = im2col.of_result().maps(problem, OUTPUT, tile.k, geometry.group_out_channels, ROW_BYTES // itemsize)
    source = im2col.maps(problem, INPUT, cover.box_points, geometry.group_in_channels, chunk)
    (params["output_grad"], params["last_output_grad"]), (params["input"], params["last_input"]) = gradient, source
    params.update(workspace=Pointer(None) if whole else WORKSPACE, weight_grad=WEIGHT, repair=repair)
    params.update(in_channels=geometry.group_in_channels, out_channels=geometry.group_out_channels)
    params.update(taps=geometry.window.taps, tap_groups=cover.tap_groups, chunks=cover.chunks)
    params.update(input_boxes=len(cover.tap_groups) * cover.chunks, points=im2col.grid, grid=cover.grid)
    stages_bytes = stages * cover.stage_bytes + HALO_SLACK_BYTES * bool(tile.halo)
    shared_bytes = min(_STAGES_AT + max(stages_bytes, operation.STAGING_BYTES), gpu.shared_bytes)
    kernel = Kernel("conv_weight_grad_wgmma", operation, waits_itself=True, cluster=cluster)
    launch = Launch(kernel, (cover.tiles * splits,), operation.THREADS, params, shared_bytes)
    plan = Plan(f"wgmma:{tile.name}{suffix}", (launch,), _cost(problem, gpu, cover, splits, cluster))
    return plan if whole else with_split_k(problem, gpu, plan, partials, overhangs=tile.halo > 0)


def _ways_to_split(problem: Problem, gpu: DeviceProperties, cover: Cover) -> Iterator[Plan]:
    """Into the workspace, by one wave of blocks or by two if they fill the card better; or within a cluster."""
    most = cover.im2col.points // _LEAST_SPLIT_POINTS
    one, two = (split_count(problem, min(waves * gpu.sm_count // cover.tiles, most)) for waves in (1, 2))
    yield _plan(problem, gpu, cover, "", partials=one)
    if two > 2.2 * one:
        yield _plan(problem, gpu, cover, "-twice", partials=two)
    largest = min(cover.k_tiles, (cover.tile.halo or 64) // 8)  # each block of a cluster stores whole rows of a panel
    for cluster in CLUSTERS if problem.splits is None else ():
        if cluster <= largest and cover.tiles * cluster <= usable_sms(gpu, cluster):
            yield _plan(problem, gpu, cover, f"-split{cluster}", partials=1, cluster=cluster)


def plans(problem: Problem, gpu: DeviceProperties) -> Iterator[Plan]:
    for halo in (False, True):
        im2col = im2col_of(problem, halo)
        if not im2col or not im2col.of_result().within_limits:
            continue
        if halo and (im2col.axes[0].walk.kernel == 1 or im2col.axes[0].walk.source_step > 1):
            continue
        for tile in _TILES[problem.dtype.itemsize]:
            if bool(tile.halo) == halo and (cover := _cover(problem, gpu, im2col, tile)):
                yield from _ways_to_split(problem, gpu, cover)

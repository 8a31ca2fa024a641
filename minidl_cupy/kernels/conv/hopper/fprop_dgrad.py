"""Plans for fprop_dgrad.cuh: the forward pass and the input gradient."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, box_lengths, ceil_div, round_up
from minidl_cupy.kernels.conv.hopper.taps import TapTable, tap_table
from minidl_cupy.kernels.conv.im2col import (
    CLUSTERS,
    MAX_BOX_POINTS,
    ROW_BYTES,
    filter_map,
    im2col_of,
    loaded,
    usable_sms,
)
from minidl_cupy.kernels.conv.walk import Walk, walk_of
from minidl_cupy.kernels.kit.scheduler import persistent_blocks, rotating_phases
from minidl_cupy.kernels.kit.wgmma import wgmma_cycles
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem

_HEADER = header("kernels/conv/hopper/fprop_dgrad.cuh")
_MOST_LIGHT_OPERATIONS = 12  # a longer epilogue that also loads would spill beside the largest tiles
_K_STEP_BYTES, _MAX_STAGES, _STAGES_AT = _HEADER.K_STEP_BYTES, _HEADER.MAX_STAGES, _HEADER.FpropDgradStorage.size


class Tile(NamedTuple):
    warpgroup_m: int  # channels
    n: int  # points
    cooperative: bool = False  # or else ping-pong
    splits: int = 1  # of K, among a cluster's blocks

    @property
    def m(self) -> int:
        return self.warpgroup_m * (1 + self.cooperative)

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}" + (f"-split{self.splits}" if self.splits > 1 else "-turns" * (not self.cooperative))


TILES = (
    *(Tile(64, n) for n in (32, 64, 96, 128, 160, 192, 256)),
    *(Tile(128, n) for n in (128, 160, 192)),
    *(Tile(m, n, cooperative=True) for m in (64, 128) for n in (128, 192)),
    *(Tile(m, n, splits=splits) for m, n in ((64, 32), (64, 64), (64, 128), (128, 128)) for splits in CLUSTERS),
)


class Schedule(NamedTuple):
    """How one tile shape covers the problem, and how it divides shared memory."""

    tile: Tile
    chunks: int
    m_tiles: int
    work_tiles: int  # (N tile, phase) pairs, of one of the epilogue's samples
    blocks: int  # that share those work tiles of one M tile
    box_points: int
    box_stages: int
    filter_stages: int
    stationary: bool


def _schedule(
    problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, walk: Walk, table: TapTable, tile: Tile
) -> Schedule | None:
    taps, phases = len(table.taps), len(table.phases)
    chunks = ceil_div(walk.source_channels * problem.dtype.itemsize, ROW_BYTES)
    m_tiles = ceil_div(walk.result_channels, tile.m)
    teams = m_tiles * problem.geometry.groups * epilogue.samples
    work_tiles = ceil_div(table.im2col.points // epilogue.samples, tile.n) * phases
    blocks = persistent_blocks(work_tiles, max(1, gpu.sm_count // teams), phases)
    if tile.splits > 1 and (tile.splits > chunks or work_tiles * teams * tile.splits > usable_sms(gpu, tile.splits)):
        return None
    if tile.n == 32 and work_tiles > blocks:  # so small a tile only serves to reach more SMs
        return None
    box_points = round_up(tile.n + table.halo_rows, 8)
    box_bytes, filter_bytes, room = box_points * ROW_BYTES, tile.m * ROW_BYTES, gpu.shared_bytes - _STAGES_AT
    filter_stages, least_boxes = chunks * taps, 2 if taps >= 4 * table.boxes else 3
    stationary = filter_stages <= _MAX_STAGES and filter_stages * filter_bytes + least_boxes * box_bytes <= room
    stationary = stationary and tile.splits == 1
    if not stationary:  # both pipelines reach about equally far ahead
        box_stages = max(2, int(room / (box_bytes + filter_bytes * taps / table.boxes) + 0.3))
        filter_stages = min((room - box_stages * box_bytes) // filter_bytes, _MAX_STAGES)
    box_stages = min((room - filter_stages * filter_bytes) // box_bytes, _MAX_STAGES)
    if box_points > MAX_BOX_POINTS or (filter_stages < 3 and not stationary):
        return None
    return Schedule(tile, chunks, m_tiles, work_tiles, blocks, box_points, box_stages, filter_stages, stationary)


def _is_tf32_dgrad(problem: Problem) -> bool:
    """Whether the filter passes through registers."""
    return problem.dtype.itemsize == 4 and problem.conv_pass == "input_grad"


def _multiplied_bytes(problem: Problem, walk: Walk, tile: Tile) -> int:
    """A pixel's source channels, filled up to whole K steps or whole chunks: with zeros, or with the next group's."""
    whole_chunks = _is_tf32_dgrad(problem) or tile.splits > 1
    return round_up(walk.source_channels * problem.dtype.itemsize, ROW_BYTES if whole_chunks else _K_STEP_BYTES)


def _cost(
    problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, walk: Walk, table: TapTable, plan: Schedule
) -> Cost:
    """A tap takes the longest of its MMAs, its loads and its loop's latency. L2 and memory bound the whole."""
    cost, tile, chunks = CostModel("hopper_fprop_dgrad", gpu), plan.tile, plan.chunks
    pixel_bytes, taps = walk.source_channels * problem.dtype.itemsize, len(table.taps) / len(table.phases)
    teams, boxes = plan.m_tiles * problem.geometry.groups * epilogue.samples, chunks * table.boxes / len(table.taps)
    waves = ceil_div(teams * plan.blocks, gpu.sm_count)
    rounds = ceil_div(plan.work_tiles, plan.blocks) * waves
    mmas = cost(mma=ceil_div(pixel_bytes, _K_STEP_BYTES) * tile.m / 64 * wgmma_cycles(tile.n))
    if _is_tf32_dgrad(problem):
        mmas = longest(mmas, chunks * cost(tf32_dgrad_tap=1, tf32_dgrad_fragment=tile.warpgroup_m // 32 * tile.n))
    rows, short = boxes * plan.box_points, (-pixel_bytes % ROW_BYTES) / (chunks * ROW_BYTES)
    box_rows = loaded(cost, rows * (1 - short / 2), pixel_bytes)
    filter_rows = 0 if plan.stationary else chunks * walk.result_channels / plan.m_tiles
    loads = cost(box_row=box_rows, outside_row=rows * table.outside_share, filter_row=filter_rows)
    tap = longest(mmas, loads, cost(tap=chunks, box=boxes), sharpness=8)
    tap *= ceil_div(chunks, tile.splits) / chunks
    main_loop, stores = tap * taps + cost(tile=1), cost(stored_byte=tile.m * tile.n * problem.dtype.itemsize)
    # A fused epilogue has few warps. It also spends its instructions on the channels by which the tiles overhang.
    stores += tile.warpgroup_m * tile.n * epilogue.cost(cost)
    idle = tile.warpgroup_m * tile.n * (1 - walk.result_channels / (plan.m_tiles * tile.m))
    idling = cost(idle_operation=idle * epilogue.operations, idle_statistic=idle * epilogue.gathers_statistics)
    each_round = main_loop + stores + idling
    if not tile.cooperative:  # one warpgroup stores while the other multiplies
        each_round = longest(main_loop, each_round / 2, sharpness=math.inf)
    busy = (rounds - 1) * each_round + tap * walk.most_taps
    # L2 serves a filter's rows faster, since all blocks ask for them at once.
    l2 = cost(l2_box_row=box_rows, l2_filter_row=filter_rows) * (taps * plan.work_tiles * teams / gpu.sm_count)
    streaming = cost.streaming(problem.moved_bytes)
    memory = cost(memory=streaming, short_pipeline=streaming / plan.box_stages)
    ending = cost(last_stores=stores / tile.splits) if tile.cooperative else cost(lone_stores=stores / tile.splits)
    ending += cost(first_row=tile.m + plan.box_points)
    if tile.splits > 1:
        ending += cost(cluster_block=tile.splits, cluster_accumulator=tile.m * tile.n)
    return cost(launch=1, later_wave=waves - 1) + longest(busy, l2, memory, sharpness=3) + ending


def _filter_maps(problem: Problem, walk: Walk, box_m: int, k: int) -> Fields:
    """For a chunk of `k` source channels."""
    whole, last_m = (filter_map(problem, m, k) for m in box_lengths(walk.result_channels, box_m))
    return Fields(whole=whole, last_m=last_m)


def _plan(
    problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, walk: Walk, table: TapTable, schedule: Schedule
) -> Plan:
    geometry, im2col, tile, phases = problem.geometry, table.im2col, schedule.tile, len(table.phases)
    dgrad, chunk = problem.conv_pass == "input_grad", ROW_BYTES // problem.dtype.itemsize
    channels = _multiplied_bytes(problem, walk, tile) // problem.dtype.itemsize
    whole, short = box_lengths(channels, chunk)
    last_k_steps = (short or chunk) * problem.dtype.itemsize // _K_STEP_BYTES
    operation = _HEADER.FpropDgrad(problem.dtype, len(im2col.axes), dgrad, *tile, last_k_steps, epilogue.type)
    source, short_source = im2col.maps(problem, problem.operands[0], schedule.box_points, channels, chunk)
    box_bytes, filter_bytes = schedule.box_points * ROW_BYTES, tile.m * ROW_BYTES
    filters_at = _STAGES_AT + schedule.box_stages * box_bytes
    params = Fields(
        source=source,
        short_source=short_source,
        filter=_filter_maps(problem, walk, operation.BOX_M, whole),
        short_filter=_filter_maps(problem, walk, operation.BOX_M, short),
        points=im2col.grid,
        result_size=[axis.walk.result_size for axis in im2col.axes],
        result_step=[axis.walk.result_step for axis in im2col.axes],
        box_stages=Fields(offset=_STAGES_AT, stage_bytes=box_bytes, stages=schedule.box_stages),
        filter_stages=Fields(offset=filters_at, stage_bytes=filter_bytes, stages=schedule.filter_stages),
        rotation=rotating_phases(schedule.work_tiles, schedule.blocks, phases),
        scheduler=schedule,
    )
    params.update(source_channels=walk.source_channels, result_channels=walk.result_channels)
    params.update(chunks=schedule.chunks, stationary=schedule.stationary, m_tiles=schedule.m_tiles)
    params.update(taps=table.taps, filter_taps=len(table.taps), phases=table.phases)
    params.update(groups=geometry.groups, epilogue=epilogue.params, samples=epilogue.samples)
    params.update(sample_images=geometry.batch // epilogue.samples, sample_points=im2col.points // epilogue.samples)
    kernel = Kernel(f"conv_{problem.conv_pass}_wgmma", operation, waits_itself=True, cluster=tile.splits)
    slots = schedule.blocks * tile.splits * epilogue.samples
    shared_bytes = filters_at + schedule.filter_stages * filter_bytes
    launch = Launch(kernel, (schedule.m_tiles * geometry.groups * slots,), operation.THREADS, params, shared_bytes)
    name = f"wgmma:{tile.name}" + (f"-halo{im2col.halo}" if im2col.halo else "")
    return Plan(name, (launch,), _cost(problem, gpu, epilogue, walk, table, schedule), statistics_slots=slots)


def _tiles(problem: Problem, epilogue: Epilogue, walk: Walk) -> Iterator[Tile]:
    itemsize, grouped = problem.dtype.itemsize, problem.geometry.groups > 1
    most_accumulators = 160 if epilogue.gathers_statistics or _is_tf32_dgrad(problem) else 192
    most_accumulators -= 32 * (epilogue.fetches and epilogue.operations > _MOST_LIGHT_OPERATIONS)
    for tile in TILES:
        # A last MMA that overhangs the group's channels would take in the next group's.
        overhangs = grouped and _multiplied_bytes(problem, walk, tile) > walk.source_channels * itemsize
        spills = tile.warpgroup_m * tile.n // 128 > most_accumulators or (itemsize == 4 and tile.name == "256x192")
        if tile.m < max(2 * walk.result_channels, 65) and not overhangs and not spills:
            yield tile


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    walk, fewest_boxes = walk_of(problem), math.inf
    tiles = list(_tiles(problem, epilogue, walk))
    for halo in range(problem.geometry.window.rank + 1):
        im2col = im2col_of(problem, halo)
        if im2col and (table := tap_table(im2col)) and table.boxes < fewest_boxes:
            fewest_boxes = table.boxes
            for schedule in filter(None, [_schedule(problem, gpu, epilogue, walk, table, tile) for tile in tiles]):
                yield _plan(problem, gpu, epilogue, walk, table, schedule)

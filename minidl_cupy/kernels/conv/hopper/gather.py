"""Plans for hopper/gather.cuh: the forward pass and the input gradient."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Kernel, Launch, ceil_div, divisor, include, instantiate, round_up
from minidl_cupy.kernels.conv.hopper.runs import (
    BOX_BYTES,
    CLUSTERS,
    MAX_RUN_PIXELS,
    MAX_STAGES,
    MAX_TAPS,
    ROW_BYTES,
    Runs,
    dense_map,
    row_cost,
    runs_of,
    usable_sms,
)
from minidl_cupy.kernels.conv.hopper.taps import TapTable, tap_table
from minidl_cupy.kernels.conv.walk import Walk, walk_of
from minidl_cupy.tuning.plan import CYCLES_PER_US, LAUNCH_US, Plan, longest, memory_us
from minidl_cupy.tuning.problem import WEIGHT, Epilogue, Problem

_SLICE_BYTES = 32  # of each row, in one product
_RINGS_AT = 19 << 10  # past the staging tiles, the pixel tables and the barriers

# The estimate's terms, fitted to measurements. L2 serves a filter's rows faster, since all blocks ask for them at once.
_TAP_CYCLES, _RUN_CYCLES, _TURNED_TAP_CYCLES, _TILE_CYCLES = 256, 40, 155, 885
_RUN_ROW_CYCLES, _FILTER_ROW_CYCLES, _L2_RUN_ROW_CYCLES, _L2_FILTER_ROW_CYCLES = 0.7, 3.3, 2.8, 0.63
_STORED_BYTE_CYCLES, _CLUSTER_RANK_CYCLES, _SHARED_SUM_CYCLES = 0.038, 127, 0.27
_SHORT_RING_OVERHEAD = 0.2  # on memory's time, over the count of stages


class Tile(NamedTuple):
    blocks: int  # of 64 channels, in each warpgroup
    cells: int
    team: int
    splits: int = 1  # of the source channels, among a cluster's blocks

    @property
    def channels(self) -> int:
        return 64 * self.blocks * self.team

    @property
    def name(self) -> str:
        return f"{self.channels}x{self.cells}" + (
            f"-split{self.splits}" if self.splits > 1 else "-turns" * (self.team == 1)
        )


TILES = (
    *(Tile(1, cells, 1) for cells in (32, 64, 128, 192, 256)),
    *(Tile(2, cells, 1) for cells in (128, 160, 192)),
    *(Tile(blocks, cells, 2) for blocks in (1, 2) for cells in (128, 192)),
    *(Tile(*shape, 1, splits) for shape in ((1, 32), (1, 64), (1, 128), (2, 128)) for splits in CLUSTERS),
)


class Schedule(NamedTuple):
    """How one tile shape covers the problem, and how it divides shared memory."""

    chunks: int
    channel_tiles: int
    items: int  # (cell tile, phase) pairs
    walkers: int  # blocks that share the items of one channel tile
    run_pixels: int
    run_stages: int
    filter_stages: int
    resident: bool


def _schedule(
    problem: Problem, gpu: DeviceProperties, walk: Walk, runs: Runs, table: TapTable, tile: Tile
) -> Schedule | None:
    chunks = ceil_div(walk.source_channels * problem.dtype.itemsize, ROW_BYTES)
    channel_tiles = ceil_div(walk.result_channels, tile.channels)
    items = ceil_div(runs.cells, tile.cells) * table.phases
    walkers = min(items, max(1, gpu.sm_count // (channel_tiles * problem.geometry.groups)))
    while walkers < items and math.gcd(walkers, table.phases) not in (1, table.phases):
        walkers -= 1  # see `_tiles_in_a_wave`
    blocks = items * channel_tiles * problem.geometry.groups * tile.splits
    if tile.splits > 1 and (tile.splits > chunks or blocks > usable_sms(gpu, tile.splits)):
        return None
    if tile.cells == 32 and items > walkers:  # so small a tile only serves to reach more SMs
        return None
    run_pixels = round_up(tile.cells + table.halo_rows, 8)
    run_bytes, filter_bytes, room = run_pixels * ROW_BYTES, tile.channels * ROW_BYTES, gpu.shared_bytes - _RINGS_AT
    filter_stages = chunks * table.taps
    least_runs = 2 if table.taps >= 4 * table.runs else 3
    resident = filter_stages <= MAX_STAGES and filter_stages * filter_bytes + least_runs * run_bytes <= room
    resident = resident and tile.splits == 1
    if not resident:  # both rings reach about equally far ahead
        run_stages = max(2, int(room / (run_bytes + filter_bytes * table.taps / table.runs) + 0.3))
        filter_stages = min((room - run_stages * run_bytes) // filter_bytes, MAX_STAGES)
    run_stages = min((room - filter_stages * filter_bytes) // run_bytes, MAX_STAGES)
    if run_pixels > MAX_RUN_PIXELS or (filter_stages < 3 and not resident):
        return None
    return Schedule(chunks, channel_tiles, items, walkers, run_pixels, run_stages, filter_stages, resident)


def _tiles_in_a_wave(schedule: Schedule, table: TapTable) -> int:
    """After how many tiles the phases rotate. They need not, if a block meets them all in turn as it is."""
    return schedule.items if schedule.walkers % table.phases else schedule.walkers // table.phases


def _is_turned(problem: Problem) -> bool:
    """Whether the filter passes through registers."""
    return problem.dtype.itemsize == 4 and problem.conv_pass == "input_grad"


def _multiplied_bytes(problem: Problem, walk: Walk, tile: Tile) -> int:
    """A pixel's source channels, filled up to whole slices or whole chunks: with zeros, or with the next group's."""
    whole_chunks = _is_turned(problem) or tile.splits > 1
    return round_up(walk.source_channels * problem.dtype.itemsize, ROW_BYTES if whole_chunks else _SLICE_BYTES)


def _estimate_us(
    problem: Problem, gpu: DeviceProperties, walk: Walk, table: TapTable, tile: Tile, plan: Schedule
) -> float:
    """A tap takes the longest of its products, its loads and its loop's latency. L2 and memory bound the whole."""
    itemsize, runs_per_tap = problem.dtype.itemsize, table.runs / table.taps
    columns = plan.channel_tiles * problem.geometry.groups
    rounds = ceil_div(plan.items, plan.walkers) * ceil_div(columns * plan.walkers, gpu.sm_count)
    slices = ceil_div(walk.source_channels * itemsize, _SLICE_BYTES)
    products = slices * tile.channels / 64 * max(tile.cells / 2, 16 + tile.cells / 4)
    if _is_turned(problem):
        products = longest(products, plan.chunks * (_TURNED_TAP_CYCLES + 2 * tile.blocks * tile.cells))
    run_rows = plan.chunks * runs_per_tap * plan.run_pixels * row_cost(problem, walk.source_channels)
    filter_rows = 0 if plan.resident else plan.chunks * tile.channels
    loads = _RUN_ROW_CYCLES * run_rows + _FILTER_ROW_CYCLES * filter_rows
    latency = plan.chunks * (_TAP_CYCLES + _RUN_CYCLES * runs_per_tap)
    tap = max(products, loads, latency) * ceil_div(plan.chunks, tile.splits) / plan.chunks
    multiplying = tap * table.taps / table.phases + _TILE_CYCLES
    stores = _STORED_BYTE_CYCLES * tile.channels * tile.cells * itemsize
    each_round = multiplying + stores if tile.team == 2 else max(multiplying, (multiplying + stores) / 2)
    busy = (rounds - 1) * each_round + tap * walk.most_taps
    l2 = (_L2_RUN_ROW_CYCLES * run_rows + _L2_FILTER_ROW_CYCLES * filter_rows) * table.taps / table.phases
    l2 *= plan.items * columns / gpu.sm_count
    memory = memory_us(problem.moved_bytes, gpu) * CYCLES_PER_US * (1 + _SHORT_RING_OVERHEAD / plan.run_stages)
    ending = stores / tile.splits
    if tile.splits > 1:
        ending += _CLUSTER_RANK_CYCLES * tile.splits + _SHARED_SUM_CYCLES * tile.channels * tile.cells
    return LAUNCH_US + (longest(busy, l2, memory, sharpness=3) + ending) / CYCLES_PER_US


def _plan(
    problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, walk: Walk, runs: Runs, table: TapTable, tile: Tile
) -> Plan | None:
    schedule = _schedule(problem, gpu, walk, runs, table, tile)
    if schedule is None:
        return None
    geometry, itemsize = problem.geometry, problem.dtype.itemsize
    transposed = problem.conv_pass == "input_grad"
    outer, inner = (
        (walk.source_channels, walk.result_channels) if transposed else (walk.result_channels, walk.source_channels)
    )
    filter_shape, filter_box = (
        (geometry.groups, outer, geometry.window.taps, inner),
        (ROW_BYTES // itemsize, 1, ROW_BYTES // itemsize if transposed else 64, 1),
    )
    run_bytes, filter_bytes = schedule.run_pixels * ROW_BYTES, tile.channels // 64 * BOX_BYTES
    filters_at = _RINGS_AT + schedule.run_stages * run_bytes
    arguments = (
        runs.source(problem, problem.operands[0], schedule.run_pixels),
        dense_map(problem, WEIGHT, filter_shape, filter_box, (1, 1, 1, 1)),
        runs.grid,
        tuple(axis.walk.result_size for axis in runs.axes),
        tuple(axis.walk.result_step for axis in runs.axes),
        geometry.batch,
        *(walk.source_channels, walk.result_channels, schedule.chunks, table.taps, schedule.resident),
        (_RINGS_AT, run_bytes, schedule.run_stages),
        (filters_at, filter_bytes, schedule.filter_stages),
        *map(divisor, (schedule.channel_tiles, geometry.groups, table.phases, _tiles_in_a_wave(schedule, table))),
        *(schedule.items, schedule.walkers),
        table.packed,
        epilogue.arguments,
    )
    last_bytes = _multiplied_bytes(problem, walk, tile) - (schedule.chunks - 1) * ROW_BYTES
    variant = (len(runs.axes), transposed, *tile, last_bytes // _SLICE_BYTES)
    operation = instantiate("HopperGather", problem.dtype, *variant, epilogue.type)
    prelude = include("kernels/conv/hopper/gather.cuh") + epilogue.prelude
    kernel = Kernel(f"conv_{problem.conv_pass}_wgmma", prelude, operation, waits_itself=True, cluster=tile.splits)
    grid = (schedule.channel_tiles * geometry.groups * schedule.walkers * tile.splits,)
    launch = Launch(kernel, grid, 384, arguments, filters_at + schedule.filter_stages * filter_bytes)
    name = f"wgmma:{tile.name}" + (f"-halo{runs.halo}" if runs.halo else "")
    estimate_us = _estimate_us(problem, gpu, walk, table, tile, schedule)
    return Plan(name, (launch,), estimate_us, statistics_slots=schedule.walkers * tile.splits)


def _tiles(problem: Problem, epilogue: Epilogue, walk: Walk) -> Iterator[Tile]:
    itemsize, turned, grouped = problem.dtype.itemsize, _is_turned(problem), problem.geometry.groups > 1
    most_sums = 160 if epilogue.gathers_statistics or turned else 192
    for tile in TILES:
        # A last product that overhangs the group's channels would take in the next group's.
        overhangs = grouped and _multiplied_bytes(problem, walk, tile) > walk.source_channels * itemsize
        spills = tile.blocks * tile.cells // 2 > most_sums or (itemsize == 4 and tile == Tile(2, 192, 2))
        if tile.channels < max(2 * walk.result_channels, 65) and not overhangs and not spills:
            yield tile


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    walk = walk_of(problem)
    tiles = list(_tiles(problem, epilogue, walk))
    fewest_runs = MAX_TAPS + 1
    for halo in range(problem.geometry.window.rank + 1):
        runs = runs_of(problem, halo)
        table = runs and tap_table(runs)
        if runs and table and table.runs < fewest_runs:
            fewest_runs = table.runs
            yield from filter(None, (_plan(problem, gpu, epilogue, walk, runs, table, tile) for tile in tiles))

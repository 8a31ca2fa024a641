"""Plans for hopper/gather.cuh: the forward pass and the input gradient."""

import itertools
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.conv.families.hopper.runs import (
    BOX_BYTES,
    MAX_PHASES,
    MAX_RUN_PIXELS,
    MAX_STAGES,
    MAX_TAPS,
    ROW_BYTES,
    Runs,
    dense_map,
    row_cost,
    runs_of,
    three,
)
from minidl_cupy.conv.plan import CYCLES_PER_US, LAUNCH_US, Plan, longest, memory_us
from minidl_cupy.conv.problem import WEIGHT, WORKSPACE, Epilogue, Problem
from minidl_cupy.conv.walk import Walk, walk_of
from minidl_cupy.runtime.device import DeviceFacts
from minidl_cupy.runtime.kernel import Kernel, Launch, ceil_div, divisor, include, instantiate, round_up

_RINGS_AT = 19 << 10  # past the staging tiles, the pixel tables and the barriers
_TAP, _TAP_RANGE = struct.Struct("H2B4H"), struct.Struct("6H")

# The estimate's terms, fitted to measurements. L2 serves a filter's rows faster, since all blocks ask for them at once.
_PRODUCT_OVERHEAD, _MEMORY_OVERHEAD = 1.04, 1.16
_TAP_CYCLES, _RUN_CYCLES, _TILE_CYCLES = 210, 240, 900
_ROW_CYCLES, _L2_RUN_ROW_CYCLES, _L2_FILTER_ROW_CYCLES = 1.96, 3.2, 1.1
_STORED_BYTE_CYCLES = 0.04


class Tile(NamedTuple):
    blocks: int  # of 64 channels, in each warpgroup
    cells: int
    team: int

    @property
    def channels(self) -> int:
        return 64 * self.blocks * self.team

    @property
    def name(self) -> str:
        return f"{self.channels}x{self.cells}" + "-turns" * (self.team == 1)


_TILES = (
    *(Tile(1, cells, 1) for cells in (64, 128, 192, 256)),
    *(Tile(2, cells, 1) for cells in (128, 160, 192)),
    *(Tile(1, cells, 2) for cells in (64, 128, 192, 256)),
    Tile(2, 128, 2),
    Tile(2, 192, 2),
)


class TapTable(NamedTuple):
    """The kernel's `taps` and `ranges`, and what they amount to."""

    packed: bytes
    taps: int
    runs: int
    phases: int
    halo_rows: int


def tap_table(runs: Runs) -> TapTable | None:
    kernel = [axis.walk.kernel for axis in runs.axes]
    taps: list[tuple[int, ...]] = []
    ranges = []
    for phase in itertools.product(*(axis.phases for axis in runs.axes)):
        by_run: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        for reads in itertools.product(*(axis_phase.taps for axis_phase in phase)):
            shifts, offsets = zip(
                *(axis.place(at) for axis, (_, at) in zip(runs.axes, reads, strict=True)), strict=True
            )
            filter_tap = sum(tap * math.prod(kernel[:index]) for index, (tap, _) in enumerate(reads))
            by_run.setdefault(offsets, []).append(
                (filter_tap, sum(shift * runs.pitch(i) for i, shift in enumerate(shifts)))
            )
        first_tap = len(taps)
        for offsets, sharers in by_run.items():
            taps += [
                (row, at == 0, at == len(sharers) - 1, *three(offsets), tap) for at, (tap, row) in enumerate(sharers)
            ]
        ranges.append((first_tap, len(taps), len(by_run), *three(tuple(axis_phase.first_cell for axis_phase in phase))))
    halo_rows = max((tap[0] for tap in taps), default=MAX_RUN_PIXELS)
    if halo_rows >= MAX_RUN_PIXELS:
        return None
    packed = b"".join(_TAP.pack(*tap) for tap in taps).ljust(MAX_TAPS * _TAP.size, b"\0")
    packed += b"".join(_TAP_RANGE.pack(*entry) for entry in ranges).ljust(MAX_PHASES * _TAP_RANGE.size, b"\0")
    return TapTable(packed, len(taps), sum(entry[2] for entry in ranges), len(ranges), halo_rows)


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
    problem: Problem, facts: DeviceFacts, walk: Walk, runs: Runs, table: TapTable, tile: Tile
) -> Schedule | None:
    chunks = ceil_div(walk.source_channels * problem.dtype.itemsize, ROW_BYTES)
    channel_tiles = ceil_div(walk.result_channels, tile.channels)
    items = ceil_div(runs.cells, tile.cells) * table.phases
    walkers = min(items, max(1, facts.sm_count // (channel_tiles * problem.geometry.groups)))
    run_pixels = round_up(tile.cells + table.halo_rows, 8)
    run_bytes, filter_bytes, room = run_pixels * ROW_BYTES, tile.channels * ROW_BYTES, facts.shared_bytes - _RINGS_AT
    filter_stages = chunks * table.taps
    least_runs = 2 if table.taps >= 4 * table.runs else 3
    resident = filter_stages <= MAX_STAGES and filter_stages * filter_bytes + least_runs * run_bytes <= room
    if not resident:  # both rings reach about equally far ahead
        run_stages = max(2, int(room / (run_bytes + filter_bytes * table.taps / table.runs) + 0.3))
        filter_stages = min((room - run_stages * run_bytes) // filter_bytes, MAX_STAGES)
    run_stages = min((room - filter_stages * filter_bytes) // run_bytes, MAX_STAGES)
    if run_pixels > MAX_RUN_PIXELS or (filter_stages < 3 and not resident):
        return None
    return Schedule(chunks, channel_tiles, items, walkers, run_pixels, run_stages, filter_stages, resident)


def _estimate_us(
    problem: Problem, facts: DeviceFacts, walk: Walk, table: TapTable, tile: Tile, plan: Schedule
) -> float:
    """A tap takes the longest of its products, its loads and its loop's latency. L2 and memory bound the whole."""
    itemsize, runs_per_tap = problem.dtype.itemsize, table.runs / table.taps
    columns = plan.channel_tiles * problem.geometry.groups
    rounds = ceil_div(plan.items, plan.walkers) * ceil_div(columns * plan.walkers, facts.sm_count)
    slices = ceil_div(walk.source_channels * itemsize, 32)
    products = slices * tile.channels / 64 * max(tile.cells / 2, 16 + tile.cells / 4) * _PRODUCT_OVERHEAD
    run_rows = plan.chunks * runs_per_tap * plan.run_pixels * row_cost(problem, walk.source_channels)
    filter_rows = 0 if plan.resident else plan.chunks * tile.channels
    tap = max(
        products, _ROW_CYCLES * (run_rows + filter_rows), plan.chunks * (_TAP_CYCLES + _RUN_CYCLES * runs_per_tap)
    )
    multiplying = tap * table.taps / table.phases + _TILE_CYCLES
    stores = _STORED_BYTE_CYCLES * min(tile.channels, walk.result_channels) * tile.cells * itemsize
    each_round = multiplying + stores if tile.team == 2 else max(multiplying, (multiplying + stores) / 2)
    busy = (rounds - 1) * each_round + tap * walk.most_taps
    l2 = (_L2_RUN_ROW_CYCLES * run_rows + _L2_FILTER_ROW_CYCLES * filter_rows) * table.taps / table.phases
    l2 *= plan.items * columns / facts.sm_count
    memory = _MEMORY_OVERHEAD * memory_us(problem.moved_bytes, facts) * CYCLES_PER_US
    return LAUNCH_US + (longest(busy, l2, memory) + stores) / CYCLES_PER_US


def _transposing_launch(problem: Problem) -> Launch:
    geometry = problem.geometry
    channels = (geometry.group_out_channels, geometry.group_in_channels)
    counts = (ceil_div(channels[1], 32), ceil_div(channels[0], 32), geometry.window.taps)
    kernel = Kernel("conv_transpose_filter", include("conv/hopper/transpose_filter.cuh"), "TransposeFilter")
    return Launch(
        kernel, (math.prod(counts) * geometry.groups,), 256, (WEIGHT, WORKSPACE, *channels, *map(divisor, counts))
    )


def _plan(
    problem: Problem, facts: DeviceFacts, epilogue: Epilogue, walk: Walk, runs: Runs, table: TapTable, tile: Tile
) -> Plan | None:
    schedule = _schedule(problem, facts, walk, runs, table, tile)
    if schedule is None:
        return None
    geometry, itemsize = problem.geometry, problem.dtype.itemsize
    repacked = problem.conv_pass == "input_grad" and itemsize == 4
    transposed = problem.conv_pass == "input_grad" and not repacked
    outer, inner = (
        (walk.source_channels, walk.result_channels) if transposed else (walk.result_channels, walk.source_channels)
    )
    filter_shape, filter_box = (geometry.groups, outer, geometry.window.taps, inner), (ROW_BYTES // itemsize, 1, 64, 1)
    run_bytes, filter_bytes = schedule.run_pixels * ROW_BYTES, tile.channels // 64 * BOX_BYTES
    filters_at = _RINGS_AT + schedule.run_stages * run_bytes
    arguments = (
        runs.source(problem, problem.operands[0], schedule.run_pixels),
        dense_map(problem, WORKSPACE if repacked else WEIGHT, filter_shape, filter_box, (1, 1, 1, 1)),
        runs.grid,
        tuple(axis.walk.result_size for axis in runs.axes),
        tuple(axis.walk.result_step for axis in runs.axes),
        geometry.batch,
        *(walk.source_channels, walk.result_channels, schedule.chunks, table.taps, schedule.resident),
        (_RINGS_AT, run_bytes, schedule.run_stages),
        (filters_at, filter_bytes, schedule.filter_stages),
        *map(
            divisor, (schedule.channel_tiles, geometry.groups, table.phases, max(1, schedule.walkers // table.phases))
        ),
        *(schedule.items, schedule.walkers),
        table.packed,
        epilogue.arguments,
    )
    operation = instantiate("HopperGather", problem.dtype, len(runs.axes), transposed, *tile, epilogue.type)
    prelude = include("conv/hopper/gather.cuh") + epilogue.prelude
    kernel = Kernel(f"conv_{problem.conv_pass}_wgmma", prelude, operation, waits_itself=True)
    grid = (schedule.channel_tiles * geometry.groups * schedule.walkers,)
    launch = Launch(kernel, grid, 384, arguments, filters_at + schedule.filter_stages * filter_bytes)
    name = f"wgmma:{tile.name}" + (f"-halo{runs.halo}" if runs.halo else "")
    plan = Plan(
        name, (launch,), _estimate_us(problem, facts, walk, table, tile, schedule), statistics_slots=schedule.walkers
    )
    if not repacked:
        return plan
    nbytes = problem.size_of(WEIGHT) * itemsize
    estimate = plan.estimate_us + LAUNCH_US + memory_us(2 * nbytes, facts)
    return plan._replace(launches=(_transposing_launch(problem), launch), estimate_us=estimate, workspace_bytes=nbytes)


def plans(problem: Problem, facts: DeviceFacts, epilogue: Epilogue) -> Iterator[Plan]:
    walk, itemsize = walk_of(problem), problem.dtype.itemsize
    if problem.geometry.groups > 1 and walk.source_channels * itemsize % 32:
        return  # a product's last slice would take in the next group's channels
    if itemsize == 4 and walk.phase_count > 1:
        return  # repacking the filter would make a strided input gradient two launches
    most_sums = 160 if epilogue.gathers_statistics else 192
    tiles = [
        t for t in _TILES if t.channels < max(2 * walk.result_channels, 65) and t.blocks * t.cells // 2 <= most_sums
    ]
    tiles = [tile for tile in tiles if itemsize == 2 or tile != Tile(2, 192, 2)]  # it would spill
    fewest_runs = MAX_TAPS + 1
    for halo in range(problem.geometry.window.rank + 1):
        runs = runs_of(problem, halo)
        table = runs and tap_table(runs)
        if runs and table and table.runs < fewest_runs:
            fewest_runs = table.runs
            yield from filter(None, (_plan(problem, facts, epilogue, walk, runs, table, tile) for tile in tiles))

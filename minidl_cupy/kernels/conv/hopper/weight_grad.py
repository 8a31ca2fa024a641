"""Plans for hopper/weight_grad.cuh and hopper/weight_grad_tf32.cuh."""

import itertools
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Kernel, Launch, Pointer, ceil_div, divisor, include, instantiate, round_up
from minidl_cupy.kernels.conv.exact_weight_grad import exact_weight_grad
from minidl_cupy.kernels.conv.hopper.runs import (
    CLUSTERS,
    MAX_RUN_PIXELS,
    MAX_STAGES,
    MAX_TAPS,
    ROW_BYTES,
    Runs,
    row_cost,
    runs_of,
    three,
    usable_sms,
)
from minidl_cupy.kernels.conv.split_k import split_count, with_split_sum
from minidl_cupy.tuning.plan import CYCLES_PER_US, LAUNCH_US, Plan, longest, memory_us
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, WORKSPACE, Problem

_RING_AT = 1024  # past the barriers
_PATCH = struct.Struct("5H")
_HALO_SLACK_BYTES = 4096  # compute-sanitizer takes three overlapping blocks for three that follow each other
_LEAST_SPLIT_CELLS = 256  # fewer would cost more to add than they save

# The estimate's terms, fitted to measurements. A block is 64 x 64 sums.
_PRODUCT_CYCLES, _LOADED_BYTE_CYCLES, _L2_BYTE_CYCLES, _STEP_CYCLES = 0.89, 0.0117, 0.0136, 145
_TURNED_BYTE_CYCLES, _TURNED_ROW_CYCLES, _CROWDED_BYTE_CYCLES = 0.0058, 2.3, 0.0152
_STAGED_COLUMN_CYCLES, _STORED_BLOCK_CYCLES, _SHARED_BLOCK_CYCLES, _MEMORY_OVERHEAD = 3.1, 300, 870, 0.94


class Tile(NamedTuple):
    rows: int  # output channels
    columns: int  # input channels of one tap or several
    step_cells: int
    halo: bool = False  # whether its blocks of 64 columns are adjacent taps, which share a run

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}x{self.step_cells}" + "-halo" * self.halo

    @property
    def patch_taps(self) -> int:
        return self.columns // 64 if self.halo else 1


_TILES = {  # by the size of an element
    2: (
        *(Tile(rows, columns, 64) for rows in (64, 128) for columns in (64, 128, 192, 256)),
        Tile(64, 64, 128),
        Tile(64, 192, 128, halo=True),
    ),
    4: tuple(Tile(*shape, 32) for shape in ((64, 128), (64, 256), (64, 384), (128, 128), (128, 256), (256, 128))),
}


class Cover(NamedTuple):
    """How one tile shape covers the weight, and what a step of its sum loads."""

    tile: Tile
    runs: Runs
    patches: list[bytes]
    chunks: int
    tile_counts: tuple[int, int, int]  # across, down, and of groups
    run_pixels: int
    stage_bytes: int

    @property
    def tiles(self) -> int:
        return math.prod(self.tile_counts)

    @property
    def steps(self) -> int:
        return ceil_div(self.runs.cells, self.tile.step_cells)


def _patches(runs: Runs, tile: Tile) -> list[bytes]:
    """Cuts the filter into the kernel's `Patch`es."""
    kernel = [axis.walk.kernel for axis in runs.axes]
    patches = []
    for corner in itertools.product(range(0, kernel[0], tile.patch_taps), *map(range, kernel[1:])):
        offsets = tuple(tap * axis.walk.dilation for tap, axis in zip(corner, runs.axes, strict=True))
        first_tap = sum(tap * math.prod(kernel[:index]) for index, tap in enumerate(corner))
        patches.append(_PATCH.pack(*three(offsets), first_tap, min(tile.patch_taps, kernel[0] - corner[0])))
    return patches


def _cover(problem: Problem, gpu: DeviceProperties, runs: Runs, tile: Tile) -> Cover | None:
    """None if the tile is needlessly large, or three stages don't fit."""
    geometry, depth = problem.geometry, ROW_BYTES // problem.dtype.itemsize
    input_runs = 1 if tile.halo else tile.columns // depth
    run_pixels = round_up(tile.step_cells + (tile.patch_taps - 1) * runs.axes[0].walk.dilation, 8)
    stage_bytes = (tile.rows // depth * tile.step_cells + input_runs * run_pixels) * ROW_BYTES
    patches, chunks = _patches(runs, tile), ceil_div(geometry.group_in_channels, depth)
    units, least = len(patches) * chunks, _TILES[problem.dtype.itemsize][0]
    too_wide = tile.columns > least.columns and input_runs > units
    too_tall = tile.rows > least.rows and tile.rows >= 2 * geometry.group_out_channels
    if too_wide or too_tall or run_pixels > MAX_RUN_PIXELS or _RING_AT + 3 * stage_bytes > gpu.shared_bytes:
        return None
    counts = (ceil_div(units, input_runs), ceil_div(geometry.group_out_channels, tile.rows), geometry.groups)
    return Cover(tile, runs, patches, chunks, counts, run_pixels, stage_bytes)


def _estimate_us(problem: Problem, gpu: DeviceProperties, cover: Cover, splits: int, cluster: int) -> float:
    """A step takes the longest of its products, its loads and its latency. L2 and memory bound the whole."""
    tile, itemsize = cover.tile, problem.dtype.itemsize
    blocks = tile.rows * tile.columns / 64**2
    products = blocks * tile.step_cells * itemsize * _PRODUCT_CYCLES
    if itemsize == 4:
        products += _TURNED_BYTE_CYCLES * cover.stage_bytes + _TURNED_ROW_CYCLES * tile.rows
    loaded_bytes = cover.stage_bytes * row_cost(problem, problem.geometry.group_in_channels) ** 0.7
    step = longest(products, _LOADED_BYTE_CYCLES * loaded_bytes, _STEP_CYCLES)
    ending = _STAGED_COLUMN_CYCLES * tile.columns + _STORED_BLOCK_CYCLES * blocks / cluster
    if cluster > 2:  # such clusters crowd into a few groups of SMs, which share a path to L2
        step = longest(step, _CROWDED_BYTE_CYCLES * loaded_bytes)
    if cluster > 1:
        ending += _SHARED_BLOCK_CYCLES * blocks
    waves = ceil_div(cover.tiles * splits, gpu.sm_count)
    l2 = _L2_BYTE_CYCLES * loaded_bytes * cover.tiles * cover.steps / gpu.sm_count
    memory = _MEMORY_OVERHEAD * memory_us(problem.moved_bytes, gpu) * CYCLES_PER_US
    cycles = longest(waves * ceil_div(cover.steps, splits) * step, l2, memory, sharpness=3) + waves * ending
    return LAUNCH_US + cycles / CYCLES_PER_US


def _kernel(problem: Problem, cover: Cover, cluster: int, repairs: bool) -> tuple[Kernel, int]:
    """With its count of threads."""
    (rows, columns, step_cells, halo), rank = cover.tile, len(cover.runs.axes)
    if problem.dtype.itemsize == 4:
        header, threads = "weight_grad_tf32", 384
        operation = instantiate("HopperWeightGradTf32", rank, rows, columns // 128, cluster)
    else:
        header, threads = "weight_grad", 2 * rows + 32
        shape = (rows // 64, columns // 64, step_cells, halo)
        operation = instantiate("HopperWeightGrad", problem.dtype, rank, *shape, cluster, repairs)
    prelude = include(f"kernels/conv/hopper/{header}.cuh")
    return Kernel("conv_weight_grad_wgmma", prelude, operation, waits_itself=True, cluster=cluster), threads


def _plan(
    problem: Problem, gpu: DeviceProperties, cover: Cover, suffix: str, partials: int = 1, cluster: int = 1
) -> Plan:
    geometry, tile, runs = problem.geometry, cover.tile, cover.runs
    splits, whole = partials * cluster, partials == 1 and problem.splits is None
    repairs = whole and tile.halo  # a halo's padding cells overhang the output, and no second pass follows
    stages = min((gpu.shared_bytes - _RING_AT) // cover.stage_bytes, MAX_STAGES, max(2, ceil_div(cover.steps, splits)))
    arguments = (
        runs.of_result().source(problem, OUTPUT, tile.step_cells),
        runs.source(problem, INPUT, cover.run_pixels),
        runs.grid,
        *(Pointer(None) if whole else WORKSPACE, WEIGHT),
        *(geometry.group_in_channels, geometry.group_out_channels, geometry.window.taps),
        *(*divmod(cover.steps, splits), len(cover.patches) * cover.chunks),
        (runs.axes[0].walk.dilation if tile.halo else cover.run_pixels) * ROW_BYTES,
        (_RING_AT, cover.stage_bytes, stages),
        *map(divisor, (cover.chunks, *cover.tile_counts)),
        b"".join(cover.patches).ljust(MAX_TAPS * _PATCH.size, b"\0"),
        exact_weight_grad(problem) if repairs else (),
    )
    kernel, threads = _kernel(problem, cover, cluster, repairs)
    sums_bytes = tile.rows * (tile.columns + 8) * 4  # they take the ring's place, in padded rows
    ring_bytes = stages * cover.stage_bytes + _HALO_SLACK_BYTES * tile.halo
    shared_bytes = min(_RING_AT + max(ring_bytes, sums_bytes), gpu.shared_bytes)
    launch = Launch(kernel, (cover.tiles * splits,), threads, arguments, shared_bytes)
    plan = Plan(f"wgmma:{tile.name}{suffix}", (launch,), _estimate_us(problem, gpu, cover, splits, cluster))
    return plan if whole else with_split_sum(problem, gpu, plan, partials, overhangs=tile.halo)


def _ways_to_split(problem: Problem, gpu: DeviceProperties, cover: Cover) -> Iterator[Plan]:
    """Into partials, by one wave of blocks or by two if they fill the card better; or within a cluster."""
    most = cover.runs.cells // _LEAST_SPLIT_CELLS
    one, two = (split_count(problem, min(waves * gpu.sm_count // cover.tiles, most)) for waves in (1, 2))
    yield _plan(problem, gpu, cover, "", partials=one)
    if two > 2.2 * one:
        yield _plan(problem, gpu, cover, "-twice", partials=two)
    for cluster in CLUSTERS if problem.splits is None else ():
        if cluster <= cover.steps and cover.tiles * cluster <= usable_sms(gpu, cluster):
            yield _plan(problem, gpu, cover, f"-split{cluster}", cluster=cluster)


def plans(problem: Problem, gpu: DeviceProperties) -> Iterator[Plan]:
    for halo in (False, True):
        runs = runs_of(problem, halo)
        if not runs or not runs.of_result().within_limits:
            continue
        if halo and (runs.axes[0].walk.kernel == 1 or runs.axes[0].walk.source_step > 1):
            continue
        for tile in _TILES[problem.dtype.itemsize]:
            if tile.halo == halo and (cover := _cover(problem, gpu, runs, tile)):
                yield from _ways_to_split(problem, gpu, cover)

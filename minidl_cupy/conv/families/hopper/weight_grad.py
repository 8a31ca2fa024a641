"""Plans for hopper/weight_grad.cuh."""

import itertools
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.conv.families.hopper.runs import (
    MAX_RUN_PIXELS,
    MAX_STAGES,
    MAX_TAPS,
    ROW_BYTES,
    Runs,
    row_cost,
    runs_of,
    three,
)
from minidl_cupy.conv.plan import CYCLES_PER_US, LAUNCH_US, Plan, longest, memory_us
from minidl_cupy.conv.problem import INPUT, OUTPUT, WEIGHT, WORKSPACE, Problem
from minidl_cupy.conv.split_sum import split_count, with_split_sum
from minidl_cupy.runtime.device import DeviceFacts
from minidl_cupy.runtime.kernel import Kernel, Launch, Pointer, ceil_div, divisor, include, instantiate, round_up

_RING_AT = 1024  # past the barriers
_PATCH = struct.Struct("6H")

# The estimate's terms, fitted to measurements.
_PRODUCT_CYCLES, _LOADED_BYTE_CYCLES, _STEP_CYCLES, _STORED_BLOCK_CYCLES = 0.9, 0.0185, 620, 920
_MEMORY_OVERHEAD, _OVERLAPPED_US = 1.06, 0.5


class Tile(NamedTuple):
    warpgroups: int
    blocks: int  # of 64 input channels
    halo: int  # 0: a run for each block; 1: the blocks share a run; 2: so do the warpgroups, a filter row each
    step_cells: int

    @property
    def gradient_runs(self) -> int:
        return 1 if self.halo == 2 else self.warpgroups

    @property
    def input_runs(self) -> int:
        return 1 if self.halo else self.blocks

    @property
    def patch(self) -> tuple[int, int, int]:
        """The taps that a run serves along each axis, innermost first."""
        return self.blocks if self.halo else 1, self.warpgroups if self.halo == 2 else 1, 1

    @property
    def name(self) -> str:
        columns = 64 * self.blocks * self.patch[1]
        return f"wgmma:{64 * self.gradient_runs}x{columns}x{self.step_cells}" + (
            f"-halo{self.halo}" if self.halo else ""
        )


_TILES = (
    *(Tile(warpgroups, blocks, 0, 64) for warpgroups in (1, 2) for blocks in (1, 2, 3, 4)),
    Tile(1, 3, 1, 128),
    Tile(3, 3, 2, 128),
)


def _patches(runs: Runs, tile: Tile) -> list[bytes]:
    """Cuts the filter into the kernel's `Patch`es."""
    kernel = [axis.walk.kernel for axis in runs.axes]
    patches = []
    for corner in itertools.product(*(range(0, size, step) for size, step in zip(kernel, tile.patch, strict=False))):
        offsets = tuple(tap * axis.walk.dilation for tap, axis in zip(corner, runs.axes, strict=True))
        first_tap = sum(tap * math.prod(kernel[:index]) for index, tap in enumerate(corner))
        columns, rows, *_ = (
            *(min(step, size - tap) for tap, size, step in zip(corner, kernel, tile.patch, strict=False)),
            1,
        )
        patches.append(_PATCH.pack(*three(offsets), first_tap, rows, columns))
    return patches


def _estimate_us(problem: Problem, facts: DeviceFacts, tile: Tile, stage_bytes: int, blocks: int, steps: int) -> float:
    """A step takes the longest of its products, its loads and its latency. The partial is stored once."""
    products = tile.warpgroups * tile.step_cells / 16 * max(32 * tile.blocks, 16 + 16 * tile.blocks) * _PRODUCT_CYCLES
    loads = _LOADED_BYTE_CYCLES * stage_bytes * row_cost(problem, problem.geometry.in_channels) ** 0.7
    block = steps * longest(products, loads, _STEP_CYCLES) + _STORED_BLOCK_CYCLES * tile.warpgroups * tile.blocks
    busy = ceil_div(blocks, facts.sm_count) * block / CYCLES_PER_US
    return LAUNCH_US - _OVERLAPPED_US + longest(busy, _MEMORY_OVERHEAD * memory_us(problem.moved_bytes, facts))


def _plan(problem: Problem, facts: DeviceFacts, runs: Runs, tile: Tile) -> Plan | None:
    geometry = problem.geometry
    in_channels, out_channels = geometry.group_in_channels, geometry.group_out_channels
    distances = [axis.walk.dilation * runs.pitch(index) for index, axis in enumerate(runs.axes[: tile.halo])]
    run_pixels = round_up(
        tile.step_cells + sum((taps - 1) * rows for taps, rows in zip(tile.patch, distances, strict=False)), 8
    )
    stage_bytes = (tile.gradient_runs * tile.step_cells + tile.input_runs * run_pixels) * ROW_BYTES
    stages = min((facts.shared_bytes - _RING_AT) // stage_bytes, MAX_STAGES)
    patches, chunks = _patches(runs, tile), ceil_div(in_channels, 64)
    units = len(patches) * chunks
    if (
        run_pixels > MAX_RUN_PIXELS
        or stages < 3
        or tile.input_runs > units
        or 64 * (tile.gradient_runs - 1) >= out_channels
    ):
        return None
    counts = (ceil_div(units, tile.input_runs), ceil_div(out_channels, 64 * tile.gradient_runs), geometry.groups)
    tiles, steps = math.prod(counts), ceil_div(runs.cells, tile.step_cells)
    splits = split_count(problem, min(facts.sm_count // tiles, runs.cells // 256))
    whole = splits == 1 and problem.splits is None
    next_block, next_filter_row, *_ = (*distances, 0) if tile.halo else (run_pixels, 0)
    arguments = (
        runs.source(problem, INPUT, run_pixels),
        runs.of_result().source(problem, OUTPUT, tile.step_cells),
        runs.grid,
        *(Pointer(None) if whole else WORKSPACE, WEIGHT),
        *(in_channels, out_channels, geometry.window.taps, geometry.window.kernel[-1]),
        *(steps, splits, tile.input_runs, units),
        *(next_block * ROW_BYTES, next_filter_row * ROW_BYTES),
        (_RING_AT, stage_bytes, stages),
        *map(divisor, (chunks, *counts)),
        b"".join(patches).ljust(MAX_TAPS * _PATCH.size, b"\0"),
    )
    operation = instantiate(
        "HopperWeightGrad", problem.dtype, len(runs.axes), tile.warpgroups, tile.blocks, tile.step_cells, tile.halo == 2
    )
    kernel = Kernel("conv_weight_grad_wgmma", include("conv/hopper/weight_grad.cuh"), operation, waits_itself=True)
    launch = Launch(kernel, (tiles * splits,), 128 * tile.warpgroups + 32, arguments, _RING_AT + stages * stage_bytes)
    plan = Plan(
        tile.name, (launch,), _estimate_us(problem, facts, tile, stage_bytes, tiles * splits, ceil_div(steps, splits))
    )
    return plan if whole else with_split_sum(problem, facts, plan, splits)


def plans(problem: Problem, facts: DeviceFacts) -> Iterator[Plan]:
    plain = runs_of(problem, 0) if problem.dtype.itemsize == 2 else None
    if plain is None:
        return
    for halo in range(min(len(plain.axes), 2) + 1):
        if halo and (plain.axes[halo - 1].walk.kernel == 1 or plain.axes[halo - 1].walk.source_step > 1):
            return
        runs = runs_of(problem, halo)
        if runs and runs.of_result().within_limits:
            yield from filter(None, (_plan(problem, facts, runs, tile) for tile in _TILES if tile.halo == halo))

"""Chooses the shape of a tile, by a model of a block's time in cycles. All shapes are judged at once, as arrays."""

import itertools
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_cupy.conv.families.narrow.ring import HEADER_BYTES, MAX_BOX, MAX_STAGES, STRIP, Operand, stage_bytes
from minidl_cupy.conv.families.narrow.walk import Place
from minidl_cupy.conv.plan import CYCLES_PER_US, Plan, memory_us
from minidl_cupy.runtime.device import DeviceFacts
from minidl_cupy.runtime.kernel import ceil_div

WARP = 32
_SCHEDULERS = 4
_MMA_CYCLES = 7.0
_ENGINE_CYCLES_PER_PIXEL = 4
_LOAD_LATENCY = 1400
_L2_BYTES_PER_CYCLE = 32


class Workload(NamedTuple):
    """What a kernel asks of one block, whatever its tile."""

    cells: Place
    rows: int  # in a strip
    operands: tuple[Operand, ...]
    uses_engine: bool
    slices: int
    roles: int  # warps that work on the same strip
    sharers: int  # warps that have the same role
    # One warp's costs for one strip:
    products: float
    pixel_cycles: float  # of shared memory, to read the tile
    shared_cycles: float  # and for all else
    instructions: float
    stored_bytes: int
    # Costs that come once:
    resident_bytes: int  # shared memory beside the stages
    scratch_bytes: int  # shared memory that takes the stages' place at the end
    block_cycles: float
    worker_cycles: float  # added for each block of a slice
    memory_bytes: int
    workers: int | None = None  # blocks for each slice, if that is not free

    @property
    def warps(self) -> int:
        return self.roles * self.sharers


class Schedule(NamedTuple):
    cycles: float
    tile: Place
    stages: int
    workers: int
    ring_bytes: int  # shared memory up to the end of the stages


class Candidate(NamedTuple):
    """A plan that has been judged, but whose arguments are not yet worked out."""

    workload: Workload
    schedule: Schedule
    build: Callable[[Workload, Schedule], Plan]

    def plan(self) -> Plan:
        return self.build(self.workload, self.schedule)


def _even_parts(size: int, limits: tuple[int, ...]) -> set[int]:
    return {ceil_div(size, ceil_div(size, limit)) for limit in limits}


@lru_cache(maxsize=64)
def _tile_shapes(cells: Place, rows: int) -> tuple[Any, ...]:
    width, height, depth, samples = cells
    widths = _even_parts(width, (8, 16, 32, 64, 128)) | {size for size in (8, 16, 32, 64) if size < 2 * width}
    heights = {rows * bands for bands in _even_parts(ceil_div(height, rows), (1, 2, 3, 4, 6, 8, 16))}
    sizes = (widths, heights, _even_parts(depth, (1, 2, 4, 8)), _even_parts(samples, (1, 2, 3, 4, 8, 16)))
    return tuple(np.array(list(itertools.product(*map(sorted, sizes)))).T)


def judge_tiles(work: Workload, facts: DeviceFacts) -> Schedule:
    """A Schedule of arrays, with an entry for each shape. Those that do not fit take for ever."""
    tile = _tile_shapes(work.cells, work.rows)
    tiles = math.prod(map(ceil_div, work.cells, tile))
    strips = ceil_div(math.prod(tile) // work.rows, STRIP)
    turns = ceil_div(tiles, work.workers or max(facts.sm_count // work.slices, 1))
    workers = np.full_like(tiles, work.workers) if work.workers else ceil_div(tiles, turns)
    one_stage = stage_bytes(work.operands, tile)
    room = facts.shared_bytes - HEADER_BYTES - work.resident_bytes
    stages = np.minimum(np.minimum(turns, room // one_stage), MAX_STAGES if work.uses_engine else 2)
    fits = (stages >= np.minimum(turns, 2)) & (work.scratch_bytes <= room)
    for operand in work.operands:
        box = operand.box(tile)
        fits &= (np.max(box, 0) <= MAX_BOX) & (box[0] <= operand.widest_box)
    stages = np.maximum(stages, 1)

    tensor_cycles = work.products * _MMA_CYCLES
    together = ceil_div(work.warps, _SCHEDULERS) * max(tensor_cycles, 1.3 * work.instructions)
    alone = tensor_cycles + 3 * work.instructions
    conflicts = 1 + np.minimum(1, (8 - np.gcd(tile[0], 8)) / tile[0])  # where ldmatrix's 8 rows run into the next band
    shared = 1.1 * work.warps * (work.pixel_cycles * conflicts + work.shared_cycles)
    round_cycles = np.hypot(np.maximum(together, shared), 0.6 * alone)
    tile_rounds = ceil_div(strips, work.sharers)
    rounds = ceil_div(turns * strips, work.sharers) if work.uses_engine else turns * tile_rounds
    pixel_cost = _ENGINE_CYCLES_PER_PIXEL * _L2_BYTES_PER_CYCLE * work.uses_engine
    loaded = sum(
        math.prod(operand.box(tile)) * max(operand.window_bytes, pixel_cost * (not operand.by_rows))
        for operand in work.operands
    )
    compute = rounds * round_cycles + turns * (100 if work.uses_engine else loaded / 40)
    traffic = turns * np.maximum(loaded, 0.6 * loaded + strips * work.roles * work.stored_bytes) / _L2_BYTES_PER_CYCLE
    memory = memory_us(work.memory_bytes, facts) * CYCLES_PER_US
    memory *= 1 + max(
        24 / operand.window_bytes * (operand.window_channels < operand.channels) for operand in work.operands
    )
    first_load = np.maximum(loaded / _L2_BYTES_PER_CYCLE, 0.5 * memory / turns)
    stage_lives = turns / stages * (_LOAD_LATENCY + first_load + tile_rounds * round_cycles) - _LOAD_LATENCY
    waves = ceil_div(work.slices * workers, facts.sm_count)
    limits = (waves * (compute + first_load), waves * traffic, waves * stage_lives, memory + tile_rounds * round_cycles)
    cycles = sum(limit**6.0 for limit in limits) ** (1 / 6) + waves * work.block_cycles + workers * work.worker_cycles
    ring_bytes = HEADER_BYTES + np.maximum(stages * one_stage, work.scratch_bytes)
    return Schedule(np.where(fits, cycles, np.inf), tile, stages, workers, ring_bytes)  # type: ignore[arg-type]


def pick(judged: Any, index: int) -> Schedule:
    cycles, tile, *counts = judged
    return Schedule(float(cycles[index]), tuple(int(size[index]) for size in tile), *(int(n[index]) for n in counts))


def best_schedule(work: Workload, facts: DeviceFacts) -> Schedule | None:
    if any(operand.pixel_bytes > MAX_BOX * operand.dtype.itemsize for operand in work.operands):
        return None
    judged = judge_tiles(work, facts)
    best = pick(judged, int(np.argmin(judged.cycles)))
    return best if math.isfinite(best.cycles) else None


def sharer_counts(roles: int, max_warps: int) -> set[int]:
    return {warps // roles for warps in (4, 8, 12, 16) if roles <= warps <= max_warps}


def variant_name(work: Workload, schedule: Schedule, warp_tile: str) -> str:
    tile = "x".join(map(str, schedule.tile[::-1]))
    return (
        f"narrow:{warp_tile}-{work.slices}s{work.roles}r{work.sharers}-{tile}{'' if work.uses_engine else '-threads'}"
    )

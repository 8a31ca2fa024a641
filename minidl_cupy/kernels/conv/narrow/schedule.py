"""Chooses the shape of a tile, by a model of a block's time in cycles. All shapes are judged at once, as arrays."""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.kernels.conv.narrow.ring import HEADER_BYTES, MAX_BOX, MAX_STAGES, STRIP, Operand, stage_bytes
from minidl_cupy.kernels.conv.narrow.walk import Place
from minidl_cupy.tuning.plan import Plan, longest

Tiles = tuple[Any, ...]  # for each axis, an array of sizes

_SCHEDULERS = 4
_JUDGED, _OFFERED = 16, 4
# Loads that run further ahead than this only delay the first tiles and the stores.
_BYTES_IN_FLIGHT = 48 << 10
_BYTES_IN_FLIGHT_WITHOUT_STORES = 80 << 10

# Cycles for each of these, or factors on a Workload's cycles, fitted to timings on an H200.
_PRODUCT = 6.25
_INSTRUCTION = 2.17
_LONE_INSTRUCTION = 3.38
_SHARED_ACCESS = 0.85
_TILE = 200.0
_ENGINE_PIXEL = 2.58
_ENGINE_BORDER_PIXEL = 5.43
_LOADED_BYTE = 0.0361
_STORED_BYTE = 0.0461
_LOAD_LATENCY = 700.0
_MEMORY_BYTE = 0.058
_SLICED_PIXEL_BYTES = 28.5  # what memory wastes on each pixel when blocks read it in parts
_FIRST_LOAD = 1.6
_LAST_TILE = 0.6
_FILTER_LOAD = 1.33
_PARTIAL_WRITE = 1.04
_START = 3200.0
_WEIGHT_GRAD_START = 2990.0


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

    def strips_in(self, tile: Tiles) -> Any:
        return ceil_div(math.prod(tile) // self.rows, STRIP)


class Schedule(NamedTuple):
    cycles: float
    tile: Place
    stages: int
    workers: int
    ring_bytes: int  # shared memory up to the end of the stages


class Candidate(NamedTuple):
    """A way to deal out the work, whose tile is not chosen yet."""

    workload: Workload
    build: Callable[[Workload, Schedule], Plan]


def _even_parts(size: int, limits: tuple[int, ...]) -> set[int]:
    return {ceil_div(size, ceil_div(size, limit)) for limit in limits}


@lru_cache(maxsize=64)
def _tile_shapes(cells: Place, rows: int) -> Tiles:
    width, height, depth, samples = cells
    widths = _even_parts(width, (8, 16, 32, 64, 128)) | {size for size in (8, 16, 32, 64) if size < 2 * width}
    heights = {rows * bands for bands in _even_parts(ceil_div(height, rows), (1, 2, 3, 4, 6, 8, 16))}
    sizes = (widths, heights, _even_parts(depth, (1, 2, 4, 8)), _even_parts(samples, (1, 2, 3, 4, 8, 16)))
    return tuple(np.array(list(itertools.product(*map(sorted, sizes)))).T)


def _border_pixels(operand: Operand, cells: Place, tile: Tiles) -> Any:
    """How many pixels of an average box lie outside the tensor. TMA is slow to write their zeros."""
    reach, box, inside = operand.reach, operand.box(tile), 1
    for count, size, span, step, origin, limit in zip(
        cells, tile, box, reach.step, reach.origin, reach.size, strict=True
    ):
        tiles = ceil_div(count, size)
        outside = max(-origin, 0) + np.maximum((tiles - 1) * size * step + origin + span - limit, 0)
        inside = inside * np.maximum(span - outside / tiles, 0)
    return math.prod(box) - inside


def _pixel_cycles(operand: Operand) -> float:
    return max(operand.window_bytes * _LOADED_BYTE, _ENGINE_PIXEL * operand.by_pixels)


def _load_cycles(work: Workload, operand: Operand, tile: Tiles) -> Any:
    border = _border_pixels(operand, work.cells, tile) if operand.by_pixels else 0
    return math.prod(operand.box(tile)) * _pixel_cycles(operand) + border * _ENGINE_BORDER_PIXEL


def _memory_cycles(work: Workload, gpu: DeviceProperties) -> float:
    sliced = [operand.window_bytes for operand in work.operands if operand.window_channels < operand.channels]
    return work.memory_bytes * _MEMORY_BYTE / gpu.sm_count * (1 + _SLICED_PIXEL_BYTES / min(sliced, default=math.inf))


def _once_cycles(work: Workload) -> float:
    return work.block_cycles * (_FILTER_LOAD if work.stored_bytes else _PARTIAL_WRITE)


def _round_cycles(work: Workload, width: Any) -> Any:
    """The time in which every warp does one strip."""
    tensor_cores = work.products * _PRODUCT
    issuing = ceil_div(work.warps, _SCHEDULERS) * longest(tensor_cores, work.instructions * _INSTRUCTION)
    conflicts = 1 + np.minimum(1, (8 - np.gcd(width, 8)) / width)  # where ldmatrix's 8 rows run into the next band
    shared = work.warps * (work.pixel_cycles * conflicts + work.shared_cycles) * _SHARED_ACCESS
    return longest(longest(issuing, shared), work.instructions * _LONE_INSTRUCTION, sharpness=2)


def _cycles(work: Workload, gpu: DeviceProperties, tile: Tiles, turns: Any, workers: Any, stages: Any) -> Any:
    """The time of the launch, if each block takes `turns` tiles."""
    strips, one_round = work.strips_in(tile), _round_cycles(work, tile[0])
    tile_rounds = ceil_div(strips, work.sharers)
    rounds = ceil_div(turns * strips, work.sharers) if work.uses_engine else turns * tile_rounds
    load = sum(_load_cycles(work, operand, tile) for operand in work.operands)
    compute = rounds * one_round + turns * (_TILE if work.uses_engine else load) + load * _FIRST_LOAD
    traffic = turns * (load + strips * work.roles * work.stored_bytes * _STORED_BYTE)
    stage_lives = ceil_div(turns, stages) * (_LOAD_LATENCY + load + tile_rounds * one_round)
    memory = _memory_cycles(work, gpu)
    waves, last_tile = ceil_div(work.slices * workers, gpu.sm_count), tile_rounds * one_round * _LAST_TILE
    streaming = longest(
        waves * compute, waves * traffic + last_tile, waves * stage_lives, memory + last_tile + load / 2
    )
    return streaming + waves * _once_cycles(work) + (_START if work.stored_bytes else _WEIGHT_GRAD_START)


def _rough_cycles(work: Workload, gpu: DeviceProperties) -> float:
    """The time if tiles had no borders and wasted nothing, which is quick to tell."""
    width, height, depth, samples = work.cells
    strips = ceil_div(width * ceil_div(height, work.rows) * depth * samples, STRIP)
    workers = work.workers or min(max(gpu.sm_count // work.slices, 1), strips)
    block_strips = ceil_div(strips, workers) * ceil_div(work.slices, gpu.sm_count)
    load = sum(math.prod(operand.reach.step) * _pixel_cycles(operand) for operand in work.operands) * STRIP * work.rows
    traffic = block_strips * (load + work.roles * work.stored_bytes * _STORED_BYTE)
    compute = ceil_div(block_strips, work.sharers) * _round_cycles(work, STRIP)
    return longest(compute, traffic, _memory_cycles(work, gpu)) + _once_cycles(work) + workers * work.worker_cycles


def _best_schedule(work: Workload, gpu: DeviceProperties) -> Schedule | None:
    """None if no tile fits."""
    room = gpu.shared_bytes - HEADER_BYTES - work.resident_bytes
    if work.scratch_bytes > room or any(item.pixel_bytes > MAX_BOX * item.dtype.itemsize for item in work.operands):
        return None
    tile = _tile_shapes(work.cells, work.rows)
    tiles: Any = math.prod(map(ceil_div, work.cells, tile))
    one_stage = stage_bytes(work.operands, tile)
    turns = ceil_div(tiles, work.workers or max(gpu.sm_count // work.slices, 1))
    workers: Any = np.full_like(tiles, work.workers) if work.workers else ceil_div(tiles, turns)
    in_flight = _BYTES_IN_FLIGHT if work.stored_bytes else _BYTES_IN_FLIGHT_WITHOUT_STORES
    wanted = ceil_div(work.sharers, work.strips_in(tile)) + ceil_div(in_flight, one_stage)
    stages = np.minimum(np.min([wanted, turns, room // one_stage], 0), MAX_STAGES if work.uses_engine else 2)
    fits = stages >= np.minimum(turns, 2)
    for operand in work.operands:
        box = operand.box(tile)
        fits &= (np.max(box, 0) <= MAX_BOX) & (box[0] <= operand.widest_box)
    if not fits.any():
        return None
    cycles = _cycles(work, gpu, tile, turns, workers, np.maximum(stages, 1)) + workers * work.worker_cycles
    best = np.argmin(np.where(fits, cycles, np.inf))
    ring_bytes = HEADER_BYTES + max(int(stages[best] * one_stage[best]), work.scratch_bytes)
    shape = tuple(int(sizes[best]) for sizes in tile)
    return Schedule(float(cycles[best]), shape, int(stages[best]), int(workers[best]), ring_bytes)


def best_plans(candidates: Iterable[Candidate], gpu: DeviceProperties) -> list[Plan]:
    """Looks for tiles only for the candidates that promise most, since that is the slow part of planning."""
    ranked = sorted(candidates, key=lambda candidate: _rough_cycles(candidate.workload, gpu))
    fitting = ((schedule, work, build) for work, build in ranked if (schedule := _best_schedule(work, gpu)))
    judged = sorted(itertools.islice(fitting, _JUDGED), key=lambda entry: entry[0].cycles)
    return [build(work, schedule) for schedule, work, build in judged[:_OFFERED]]


def warps_allowed(registers: int) -> int:
    """How many warps fit an SM if each thread needs about so many registers."""
    return 16 if registers <= 128 else 12 if registers <= 168 else 8


def sharer_counts(roles: int, max_warps: int) -> set[int]:
    return {warps // roles for warps in (4, 8, 12, 16) if roles <= warps <= max_warps}


def variant_name(work: Workload, schedule: Schedule, warp_tile: str) -> str:
    tile = "x".join(map(str, schedule.tile[::-1]))
    return f"narrow:{warp_tile}-{work.slices}s{work.roles}r{work.sharers}-{tile}"

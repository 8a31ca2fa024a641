"""Chooses the shape of a tile, by the cost of the launch. All shapes are judged at once, as arrays."""

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import WARP, Fields, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.narrow.tiles import MAX_BOX, PIPELINE, Channels, Operand, Tile, coord, stage_bytes
from minidl_cupy.kernels.conv.narrow.walk import Ints, Walk
from minidl_cupy.kernels.conv.sizing import SCHEDULERS, even_part, warps_that_fit
from minidl_cupy.kernels.conv.split_k import partial_bytes
from minidl_cupy.kernels.kit.split_k import reduction_cost
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Problem

_STAGES_AT, _STACK_COLUMNS = PIPELINE.SharedStorage.size, PIPELINE.STACK_COLUMNS
_WARP_COUNTS = (4, 8, 12, 16)
_JUDGED, _OFFERED = 16, 4
# Loads that run further ahead than this only delay the first tiles and the stores.
_BYTES_IN_FLIGHT, _WGRAD_BYTES_IN_FLIGHT = 48 << 10, 80 << 10


class Stack(NamedTuple):
    """What one warp does for one stack of fragments."""

    rows: int
    mmas: float
    instructions: float
    box_wavefronts: float  # of shared memory, to read the boxes
    other_wavefronts: float = 0
    stored_bytes: int = 0
    partial_sectors: float = 0  # that it stores, and another warp completes


class Workload(NamedTuple):
    """What a kernel asks of one block, whatever its tile."""

    walk: Walk
    channels: Channels
    operands: tuple[Operand, ...]
    stack: Stack
    warp_m: int
    max_threads: int
    channel_warps: int  # work on the same stack
    point_warps: int  # take the stacks in turn: along M in fprop and dgrad, and along K in wgrad
    once: Cost  # for each block
    staging_bytes: int  # of shared memory, which take the stages' place at the end
    stationary_bytes: int = 0  # follow the stages
    fused: Cost | None = None  # of a stack's epilogue, beyond a plain store
    together: int = 1  # blocks on an SM

    @property
    def uses_tma(self) -> bool:
        return self.operands[0].uses_tma

    @property
    def threads(self) -> int:
        return self.channel_warps * self.point_warps * WARP

    def stacks_in(self, tile: Tile) -> Any:
        return ceil_div(math.prod(tile) // self.stack.rows, _STACK_COLUMNS)


class Schedule(NamedTuple):
    work: Workload
    tile: Tile
    stages: int
    blocks: int  # persistent ones, for each N tile
    cost: Cost

    @property
    def stages_end(self) -> int:
        return _STAGES_AT + max(self.stages * stage_bytes(self.work.operands, self.tile), self.work.staging_bytes)

    def pipeline(self) -> Fields:
        work, tile, points = self.work, self.tile, self.work.walk.points
        counts, bands = list(map(ceil_div, points, tile)), (tile[0], tile[1] // work.stack.rows, *tile[2:])
        tiling = Fields(tiles=coord(counts[:3]), count=math.prod(counts), size=coord(tile))
        tiling.update(bands=coord(bands[:3]), columns=math.prod(bands), stacks=work.stacks_in(tile))
        params = Fields(operands=[], tiling=tiling, stages=self.stages, stage_bytes=0, loaded_bytes=0)
        for operand, n_tiles in zip(work.operands, (work.channels.bundle_n_tiles, 1), strict=False):
            offset = params["stage_bytes"]
            params["operands"].append(
                operand.params(tile, points, work.threads, stage_offset=offset, n_tiles_per_window=n_tiles)
            )
            params["stage_bytes"] += stage_bytes([operand], tile)
            params["loaded_bytes"] += operand.box_bytes(tile)
        return params

    def plan(self, warp_tile: str, kernel: Kernel, params: Fields) -> Plan:
        """Adds the parameters that both kernels have."""
        work, channels = self.work, self.work.channels
        params.update(pipeline=self.pipeline(), taps=work.operands[0].tap_table(self.tile, work.walk.taps))
        params.update(warps_n=channels.warps_n, bundle_warp_tiles=channels.bundle_warp_tiles)
        shared_bytes = self.stages_end + work.stationary_bytes
        launch = Launch(kernel, (channels.n_tiles, self.blocks), work.threads, params, shared_bytes)
        shares = f"{channels.n_tiles}s{work.channel_warps}r{work.point_warps}" + "-pair" * (work.together > 1)
        tile = map(str, self.tile[::-1])
        return Plan(f"narrow:{warp_tile}-{shares}-{'x'.join(tile)}", (launch,), self.cost)


def block_sizes(registers: int, channel_warps: int) -> list[tuple[int, int]]:
    """The kernel's most threads, with each count of warps along the points that it allows."""
    most = min(warps_that_fit(registers), _WARP_COUNTS[-1])
    counts = {warps // channel_warps for warps in _WARP_COUNTS if channel_warps <= warps <= most}
    return [(most * WARP, count) for count in counts]


@lru_cache(maxsize=64)
def _tile_shapes(points: Ints, rows: int) -> Tile:
    def parts(size: int, *limits: int) -> set[int]:
        return {even_part(size, limit) for limit in limits}

    width, height, depth, samples = points
    widths = parts(width, 8, 16, 32, 64, 128) | {size for size in (8, 16, 32, 64) if size < 2 * width}
    heights = {rows * bands for bands in parts(ceil_div(height, rows), 1, 2, 3, 4, 6, 8, 16)}
    sizes = (widths, heights, parts(depth, 1, 2, 4, 8), parts(samples, 1, 2, 3, 4, 8, 16))
    return tuple(np.array(list(itertools.product(*map(sorted, sizes)))).T)


def _outside_pixels(operand: Operand, points: Ints, tile: Tile) -> Any:
    """How many pixels of an average box lie outside the tensor. TMA is slow to write their zeros."""
    reach, box, inside = operand.reach, operand.box(tile), 1
    for axis, size in enumerate(tile):
        tiles, origin = ceil_div(points[axis], size), reach.origin[axis]
        end = origin + (tiles - 1) * size * reach.step[axis] + box[axis]
        outside = max(-origin, 0) + np.maximum(end - reach.size[axis], 0)
        inside = inside * np.maximum(box[axis] - outside / tiles, 0)
    return math.prod(box) - inside


class _Judge:
    """The costs of one problem's workloads."""

    def __init__(self, problem: Problem, gpu: DeviceProperties) -> None:
        self.problem, self.gpu, self.is_wgrad = problem, gpu, problem.conv_pass == "weight_grad"
        self.cost = cost = CostModel("narrow", gpu)
        self.copies = CostModel("narrow_cp_async", gpu)
        self.streaming = cost(memory=cost.streaming(problem.nbytes))
        self.split_bytes = partial_bytes(problem) * self.is_wgrad

    def pixel(self, operand: Operand) -> Cost:
        by_bytes, by_count = self.cost(loaded_byte=operand.window_bytes), self.cost(tma_pixel=operand.by_pixels)
        return longest(by_bytes, by_count, sharpness=math.inf)

    def memory(self, work: Workload) -> Cost:
        """Some bytes of each pixel are wasted when blocks read it in parts."""
        parts = [operand.window_bytes for operand in work.operands if operand.window < operand.channels]
        if not parts:
            return self.streaming
        wasted = self.streaming / min(parts)
        return self.streaming + self.cost(windowed_pixel=wasted, straddling_pixel=wasted * (math.gcd(*parts) % 32 > 0))

    def stores(self, work: Workload) -> Cost:
        """Of one stack. L2 is slow to take parts of a sector."""
        stack = work.stack
        return work.channel_warps * self.cost(stored_byte=stack.stored_bytes, partial_sector=stack.partial_sectors)

    def round(self, work: Workload, width: Any) -> Cost:
        """In which every warp takes one stack."""
        cost, stack, warps = self.cost, work.stack, work.channel_warps * work.point_warps * work.together
        fused = work.fused or cost()
        issuing = ceil_div(warps, SCHEDULERS) * longest(
            cost(mma=stack.mmas), cost(instruction=stack.instructions) + fused
        )
        conflicts = 1 + np.minimum(1, (8 - np.gcd(width, 8)) / width)  # where ldmatrix's 8 rows run into the next band
        shared = cost(wavefront=warps * (stack.box_wavefronts * conflicts + stack.other_wavefronts))
        return longest(
            longest(issuing, shared), cost(lone_instruction=stack.instructions, lone_epilogue=fused), sharpness=2
        )

    def cp_async_tile(self, work: Workload, tile: Tile, multiplying: Cost) -> Cost:
        """All warps start their loads, multiply and store in step, so little of that overlaps."""
        total = self.copies(multiplying=multiplying, barrier=work.together == 1, paired_barrier=work.together > 1)
        for operand in work.operands:
            runs, rows = operand.runs(tile, work.threads)
            turns = ceil_div(runs * work.together, SCHEDULERS * WARP)
            total += self.copies(run=turns, vector=turns * rows)
        return total

    def launch(self, work: Workload, tile: Tile, block_tiles: Any, blocks: Any, stages: Any) -> Cost:
        cost, stacks, one_round = self.cost, work.stacks_in(tile), self.round(work, tile[0])
        load = cost()
        for operand in work.operands:
            outside = _outside_pixels(operand, work.walk.points, tile) if operand.by_pixels else 0
            load += math.prod(operand.box(tile)) * self.pixel(operand) + cost(tma_outside_pixel=outside)
        multiplying = ceil_div(stacks, work.point_warps) * one_round  # one tile
        memory = self.memory(work)
        if work.uses_tma:  # no warp waits at a tile's end
            compute = ceil_div(block_tiles * stacks, work.point_warps) * one_round + cost(tile=block_tiles)
            stage_lives = ceil_div(block_tiles, stages) * (cost(load_latency=1) + load + multiplying)
        else:  # a stage is refilled only once the next one has arrived
            compute = block_tiles * self.cp_async_tile(work, tile, multiplying)
            waits = ceil_div(block_tiles, np.maximum(stages - 1, 1))
            stage_lives = self.copies(latency=waits, memory=memory * (waits / block_tiles))
            exposed = stage_lives * ((stages == 1) * (block_tiles - 1) / block_tiles)
            compute += self.copies(lone_stage=exposed) if work.together == 1 else self.copies(paired_stage=exposed)
        stores = stacks * self.stores(work)
        traffic, tail = (block_tiles * work.together) * (load + stores), cost(last_tile=multiplying)
        waves = ceil_div(work.channels.n_tiles * blocks, self.gpu.sm_count * work.together)
        compute, memory = compute + cost(first_load=load), memory + tail + load / 2
        overlapped = longest(waves * compute, waves * traffic + tail, waves * stage_lives, memory)
        return overlapped + waves * work.once + (cost(wgrad_launch=1) if self.is_wgrad else cost(launch=1))

    def total_cycles(self, cost: Cost, blocks: Any) -> Any:
        return cost.cycles + (reduction_cost(blocks * self.split_bytes, self.gpu).cycles if self.is_wgrad else 0)

    def rough_cycles(self, work: Workload) -> float:
        """If tiles had no halo and wasted nothing, which is quick to tell."""
        (width, height, depth, samples), rows, n_tiles = work.walk.points, work.stack.rows, work.channels.n_tiles
        stacks = ceil_div(width * ceil_div(height, rows) * depth * samples, _STACK_COLUMNS)
        blocks = self.problem.splits or min(max(self.gpu.sm_count // n_tiles, 1), stacks)
        block_stacks = ceil_div(stacks, blocks) * ceil_div(n_tiles, self.gpu.sm_count)
        traffic = self.stores(work)
        for operand in work.operands:
            traffic += _STACK_COLUMNS * rows * math.prod(operand.reach.step) * self.pixel(operand)
        compute = ceil_div(block_stacks, work.point_warps * work.together) * self.round(work, _STACK_COLUMNS)
        return self.total_cycles(longest(compute, block_stacks * traffic, self.memory(work)) + work.once, blocks)

    def best_tile(self, work: Workload) -> tuple[float, Workload, list[int]] | None:
        """Its cycles, and the tile followed by `launch`'s other arguments. None if no tile fits."""
        room, splits = self.gpu.room_of(work.together) - _STAGES_AT - work.stationary_bytes, self.problem.splits
        if work.staging_bytes > room or any(item.pixel_bytes > MAX_BOX * item.dtype.itemsize for item in work.operands):
            return None
        tile = _tile_shapes(work.walk.points, work.stack.rows)
        tiles: Any = math.prod(map(ceil_div, work.walk.points, tile))
        block_tiles: Any = ceil_div(tiles, splits or max(self.gpu.sm_count * work.together // work.channels.n_tiles, 1))
        blocks: Any = np.full_like(tiles, splits) if splits else ceil_div(tiles, block_tiles)
        one_stage = stage_bytes(work.operands, tile)
        in_flight = _WGRAD_BYTES_IN_FLIGHT if self.is_wgrad else _BYTES_IN_FLIGHT
        wanted = ceil_div(work.point_warps, work.stacks_in(tile)) + ceil_div(in_flight // work.together, one_stage)
        most_stages = PIPELINE.MAX_STAGES if work.uses_tma else PIPELINE.MAX_CP_ASYNC_STAGES
        stages = np.minimum(np.min([wanted, block_tiles, room // one_stage], 0), most_stages)
        fits = stages >= np.minimum(block_tiles, 2 if work.uses_tma else 1)
        for operand in work.operands:
            box = operand.box(tile)
            fits &= (np.max(box, 0) <= MAX_BOX) & (box[0] <= operand.widest_box)
        if not fits.any():
            return None
        cycles = self.total_cycles(self.launch(work, tile, block_tiles, blocks, np.maximum(stages, 1)), blocks)
        best = np.argmin(np.where(fits, cycles, np.inf))
        return cycles[best], work, [int(sizes[best]) for sizes in (*tile, block_tiles, blocks, stages)]


def best_schedules(problem: Problem, gpu: DeviceProperties, workloads: Iterable[Workload]) -> Iterable[Schedule]:
    """Looks for tiles only for the workloads that promise most, since that is the slow part of planning."""
    judge, workloads = _Judge(problem, gpu), list(workloads)
    # With cp.async a block's warps keep in step, so a second block on the SM can hide their loads and stores.
    halves = (work for work in workloads if 2 * work.threads <= work.max_threads)
    pairs = [work._replace(together=2) for work in halves if not work.uses_tma]
    for some in (workloads, pairs):
        fitting = filter(None, map(judge.best_tile, sorted(some, key=judge.rough_cycles)))
        judged = sorted(itertools.islice(fitting, _JUDGED), key=lambda entry: entry[0])
        for _, work, (*tile, block_tiles, blocks, stages) in judged[:_OFFERED]:
            yield Schedule(work, tile, stages, blocks, judge.launch(work, tile, block_tiles, blocks, stages))

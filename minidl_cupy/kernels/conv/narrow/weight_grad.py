"""Plans for weight_grad.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass

from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import WARP, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.narrow.ring import CHUNK_BYTES, Operand, loader_type, ring_arguments
from minidl_cupy.kernels.conv.narrow.schedule import (
    Candidate,
    Schedule,
    Workload,
    sharer_counts,
    variant_name,
    warps_allowed,
)
from minidl_cupy.kernels.conv.narrow.walk import Reach, Share, Walk, shares, walk_of
from minidl_cupy.kernels.conv.split_k import partial_bytes, with_split_k
from minidl_cupy.tuning.plan import CYCLES_PER_US, Plan, memory_us
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WORKSPACE, Epilogue, Problem

_HEADER = header("kernels/conv/narrow/weight_grad.cuh")
# By the taps that share rows: a warp's pairs of input octets, and its tiles of 8 output channels.
_WARP_TILES = {
    1: ((1, 2), (5, 1), (3, 2), (5, 2), (5, 3), (1, 4), (3, 4), (2, 8)),
    2: ((2, 1), (2, 2), (2, 3), (2, 4)),
    3: ((2, 1), (1, 2), (3, 2), (1, 3), (3, 3), (1, 4), (2, 4), (1, 8)),
    5: ((3, 1), (2, 2), (1, 3), (1, 4)),
}
_ROWS = (2, 4, 7, 8)
_MAX_GRID_HEIGHT = 65535


@dataclass(frozen=True)
class Variant:
    problem: Problem
    gpu: DeviceProperties
    walk: Walk
    share: Share
    rows: int
    pairs: int
    uses_engine: bool

    @property
    def tiles(self) -> int:
        return self.share.piece_channels // 8

    @property
    def fragments(self) -> int:
        return self.walk.reuse * self.pairs * self.tiles

    @property
    def max_warps(self) -> int:
        registers = (
            4 * self.fragments + 2 * self.walk.reuse * self.tiles + 2 * self.pairs + 16 * self.problem.dtype.itemsize
        )
        registers += 8 * (self.rows < 7 or not self.uses_engine)
        return warps_allowed(registers)

    @property
    def octets(self) -> int:
        return len(self.walk.taps) * self.share.bundle_sources // 8

    @property
    def octet_sets(self) -> int:
        return ceil_div(self.octets, 2 * self.pairs)

    @property
    def roles(self) -> int:
        return self.share.block_pieces * self.octet_sets

    def workload(self, sharers: int) -> Workload:
        uses_engine = self.uses_engine
        problem, walk, share, itemsize = self.problem, self.walk, self.share, self.problem.dtype.itemsize
        geometry = problem.geometry
        operands = tuple(
            Operand(pointer, problem.dtype, reach, channels, window, slices, 8 * itemsize, uses_engine)
            for pointer, reach, channels, window, slices in (
                (INPUT, walk.source, geometry.in_channels, share.block_sources, share.bundle_slices),
                (OUTPUT, Reach(walk.cells), geometry.out_channels, share.block_results, 1),
            )
        )
        halves = itemsize // 2
        input_loads = halves * (self.rows + walk.reuse - 1) * self.pairs
        gradient_loads = halves * self.rows * self.tiles / 2
        products = halves * self.rows * self.fragments
        scratch_bytes = self.roles * sharers * self.fragments * WARP * 16
        return Workload(
            walk.cells,
            self.rows,
            operands,
            uses_engine,
            share.slices,
            self.roles,
            sharers,
            products,
            pixel_cycles=4 * (input_loads * operands[0].bank_conflicts + gradient_loads * operands[1].bank_conflicts),
            shared_cycles=0,
            instructions=products + (2 if itemsize == 2 else 6) * (input_loads + gradient_loads) + 50,
            stored_bytes=0,
            resident_bytes=0,
            scratch_bytes=scratch_bytes,
            block_cycles=scratch_bytes / 64 + partial_bytes(problem) / share.slices / 24,
            worker_cycles=memory_us(1.5 * partial_bytes(problem), self.gpu) * CYCLES_PER_US,
            memory_bytes=problem.nbytes,
            workers=problem.splits,
        )

    def plan(self, work: Workload, schedule: Schedule) -> Plan:
        problem, walk, share, geometry = self.problem, self.walk, self.share, self.problem.geometry
        arguments = (
            ring_arguments(work.operands, walk.cells, schedule.tile, self.rows, schedule.stages, work.uses_engine),
            WORKSPACE,
            geometry.groups,
            geometry.group_out_channels,
            geometry.window.taps,
            geometry.group_in_channels,
            share.block_pieces,
            share.bundle_pieces,
            self.octet_sets,
            share.bundle_sources // 8,
            work.sharers,
            self.octets,
            walk.reuse_taps,
            work.operands[0].tap_table(schedule.tile, walk.taps),
        )
        loader = loader_type(problem.dtype, work.uses_engine)
        shape = (self.max_warps * WARP, self.rows, self.pairs, self.tiles, walk.reuse)
        operation = _HEADER.NarrowWeightGrad(problem.dtype, loader, *shape)
        kernel = Kernel("conv_narrow_weight_grad", operation, waits_itself=True)
        plan = Plan(
            variant_name(work, schedule, f"{self.rows}x{16 * self.pairs}x{share.piece_channels}"),
            (Launch(kernel, (share.slices, schedule.workers), work.warps * WARP, arguments, schedule.ring_bytes),),
            (schedule.cycles - schedule.workers * work.worker_cycles) / CYCLES_PER_US,
        )
        return with_split_k(problem, self.gpu, plan, schedule.workers, overhangs=True)


def candidates(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, uses_engine: bool) -> Iterator[Candidate]:
    walk, geometry = walk_of(problem), problem.geometry
    aligned = geometry.out_channels * problem.dtype.itemsize % CHUNK_BYTES == 0
    if walk is None or not aligned or (problem.splits or 0) > _MAX_GRID_HEIGHT:
        return
    for pairs, tiles in _WARP_TILES[walk.reuse]:
        for share in shares(geometry.groups, geometry.group_in_channels, geometry.group_out_channels, 8, 8 * tiles, 8):
            for rows in _ROWS:
                variant = Variant(problem, gpu, walk, share, rows, pairs, uses_engine)
                for sharers in sharer_counts(variant.roles, variant.max_warps):
                    yield Candidate(variant.workload(sharers), variant.plan)

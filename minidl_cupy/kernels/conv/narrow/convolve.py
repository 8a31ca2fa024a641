"""Plans for convolve.cuh: the forward pass and the input gradient."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import WARP, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.narrow.ring import CHUNK_BYTES, STRIP, Operand, loader_type, odd_multiple, ring_arguments
from minidl_cupy.kernels.conv.narrow.schedule import (
    Candidate,
    Schedule,
    Workload,
    sharer_counts,
    variant_name,
    warps_allowed,
)
from minidl_cupy.kernels.conv.narrow.walk import Share, Walk, shares, walk_of
from minidl_cupy.tuning.plan import CYCLES_PER_US, Plan
from minidl_cupy.tuning.problem import WEIGHT, Epilogue, Problem

_HEADER = header("kernels/conv/narrow/convolve.cuh")
# A warp's rows, and its tiles of 8 channels.
_WARP_TILES = ((4, 1), (2, 2), (4, 2), (7, 2), (8, 2), (4, 3), (7, 3), (2, 4), (4, 4), (7, 4), (8, 4))
_STATISTICS_BYTES_PER_WARP = 4 * 26 * 4


@dataclass(frozen=True)
class Variant:
    problem: Problem
    epilogue: Epilogue
    walk: Walk
    share: Share
    rows: int

    @property
    def tiles(self) -> int:
        return self.share.piece_channels // 8

    @property
    def max_warps(self) -> int:
        registers = (4 * self.rows + 2 * self.walk.reuse + 2) * self.tiles + 48
        registers += 32 + 5 * self.rows if self.epilogue.is_fused else 0
        registers += 4 * (self.share.merged > 1)  # for the repair of NaN
        return warps_allowed(registers) if registers <= 255 else 0

    @property
    def tap_chunks(self) -> int:
        return self.share.bundle_sources * self.problem.dtype.itemsize // CHUNK_BYTES

    @property
    def filter_row_bytes(self) -> int:
        return odd_multiple(self.problem.geometry.window.taps * self.tap_chunks * CHUNK_BYTES)

    @property
    def filter_bytes(self) -> int:
        return self.share.block_results * self.filter_row_bytes

    def workload(self, sharers: int, uses_engine: bool) -> Workload:
        problem, walk, share, rows, tiles = self.problem, self.walk, self.share, self.rows, self.tiles
        pointer, itemsize = problem.operands[0], problem.dtype.itemsize
        window = (share.block_sources, share.bundle_slices, CHUNK_BYTES, uses_engine)
        source = Operand(pointer, problem.dtype, walk.source, problem.shape_of(pointer)[-1], *window)
        chunks, phases = len(walk.taps) * self.tap_chunks, len(walk.phases)
        steps = sum(ceil_div(len(phase.taps) * self.tap_chunks, 2) for phase in walk.phases)
        pixel_loads, filter_loads = steps * (rows + walk.reuse - 1), steps * walk.reuse * tiles / 2
        products = chunks / 2 * walk.reuse * rows * tiles
        return Workload(
            walk.cells,
            rows,
            (source,),
            uses_engine,
            share.slices,
            share.block_pieces,
            sharers,
            products,
            pixel_cycles=4 * pixel_loads * source.bank_conflicts,
            shared_cycles=4 * filter_loads + phases * rows * 16,
            instructions=products
            + 2 * (pixel_loads + filter_loads)
            + 8 * steps
            + 40
            + phases * (40 + rows * (12 + 6 * tiles)),
            stored_bytes=phases * rows * STRIP * max(share.piece_channels * itemsize, 48),
            resident_bytes=self.filter_bytes + 8 * (chunks + 2),
            scratch_bytes=share.block_pieces * sharers * _STATISTICS_BYTES_PER_WARP * self.epilogue.gathers_statistics,
            block_cycles=self.filter_bytes / share.merged / min(32, 4 * share.block_pieces * sharers),
            worker_cycles=0,
            memory_bytes=problem.nbytes,
        )

    def plan(self, work: Workload, schedule: Schedule) -> Plan:
        problem, walk, share, geometry = self.problem, self.walk, self.share, self.problem.geometry
        transposed = problem.conv_pass == "input_grad"
        width = math.gcd(geometry.group_in_channels, CHUNK_BYTES // problem.dtype.itemsize)
        columns = min(geometry.group_in_channels, share.block_results) if transposed else geometry.group_in_channels
        resident_filter = (
            WEIGHT,
            transposed,
            share.merged > 1,
            geometry.window.taps,
            geometry.out_channels,
            geometry.group_in_channels,
            geometry.group_out_channels,
            share.bundle_sources,
            columns // width,
            share.block_sources if transposed else share.block_results,
            schedule.ring_bytes,
            self.filter_bytes,
            self.filter_row_bytes,
        )
        counts = [len(phase.taps) * self.tap_chunks for phase in walk.phases]
        phases = [(*phase.offset, sum(counts[:index]), counts[index]) for index, phase in enumerate(walk.phases)]
        arguments = (
            ring_arguments(work.operands, walk.cells, schedule.tile, self.rows, schedule.stages, work.uses_engine),
            resident_filter,
            self.epilogue.params,
            walk.result_size,
            walk.result_step,
            problem.shape_of(problem.result)[-1],
            share.block_pieces,
            share.bundle_pieces,
            self.tap_chunks,
            work.sharers,
            sum(counts),
            len(phases),
            walk.reuse_taps * self.tap_chunks * CHUNK_BYTES,
            problem.shape_of(problem.result)[-1] // geometry.groups,
            share.merged,
            share.bundle_sources // share.merged,
            phases,
            work.operands[0].tap_table(schedule.tile, walk.taps),
        )
        loader = loader_type(problem.dtype, work.uses_engine)
        shape = (self.max_warps * WARP, self.rows, self.tiles, walk.reuse, width, share.merged > 1)
        operation = _HEADER.NarrowConvolve(problem.dtype, loader, *shape, self.epilogue.type)
        kernel = Kernel("conv_narrow", operation, waits_itself=True)
        shared_bytes = schedule.ring_bytes + work.resident_bytes
        return Plan(
            variant_name(work, schedule, f"{self.rows}x{share.piece_channels}"),
            (Launch(kernel, (share.slices, schedule.workers), work.warps * WARP, arguments, shared_bytes),),
            schedule.cycles / CYCLES_PER_US,
            statistics_slots=schedule.workers * self.epilogue.gathers_statistics,
        )


def candidates(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, uses_engine: bool) -> Iterator[Candidate]:
    walk, groups = walk_of(problem), problem.geometry.groups
    if walk is None:
        return
    sources, results = (problem.shape_of(pointer)[-1] // groups for pointer in (problem.operands[0], problem.result))
    for rows, tiles in _WARP_TILES:
        if groups * results % (8 if tiles == 3 else 2 * tiles):
            continue
        for share in shares(groups, sources, results, CHUNK_BYTES // problem.dtype.itemsize, 8 * tiles, 8):
            variant = Variant(problem, epilogue, walk, share, rows)
            for sharers in sharer_counts(share.block_pieces, variant.max_warps):
                yield Candidate(variant.workload(sharers, uses_engine), variant.plan)

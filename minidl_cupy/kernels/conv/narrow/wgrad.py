"""Plans for wgrad.cuh."""

import itertools
from collections.abc import Iterator

from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, ceil_div
from minidl_cupy.kernels.conv.narrow.schedule import Schedule, Stack, Workload, block_sizes
from minidl_cupy.kernels.conv.narrow.tiles import Operand, channel_tilings
from minidl_cupy.kernels.conv.narrow.walk import Reach, Walk
from minidl_cupy.kernels.conv.sizing import MAX_GRID_Y
from minidl_cupy.kernels.conv.split_k import partial_bytes, with_split_k
from minidl_cupy.tuning.cost import CostModel
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WORKSPACE, Epilogue, Problem

_HEADER = header("kernels/conv/narrow/wgrad.cuh")
# By the taps that share rows: a warp's M and N fragments.
_WARP_TILES = {
    1: ((1, 2), (5, 1), (3, 2), (5, 2), (5, 3), (1, 4), (3, 4), (2, 8)),
    2: ((2, 1), (2, 2), (2, 3), (2, 4)),
    3: ((2, 1), (1, 2), (3, 2), (1, 3), (3, 3), (1, 4), (2, 4), (1, 8)),
    5: ((3, 1), (2, 2), (1, 3), (1, 4)),
}
_ROWS = (2, 4, 7, 8)
_OCTET = _HEADER.OCTET


def _stack(walk: Walk, input: Operand, gradient: Operand, rows: int, m_fragments: int, n_fragments: int) -> Stack:
    k_steps = input.dtype.itemsize // 2  # in each row
    a_loads, b_loads = k_steps * (rows + walk.reuse - 1) * m_fragments, k_steps * rows * n_fragments / 2
    mmas = k_steps * rows * walk.reuse * m_fragments * n_fragments
    instructions = mmas + (2 if k_steps == 1 else 6) * (a_loads + b_loads) + 50
    return Stack(rows, mmas, instructions, 4 * (a_loads * input.bank_conflicts + b_loads * gradient.bank_conflicts))


def workloads(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, walk: Walk) -> Iterator[Workload]:
    cost, geometry, dtype, uses_tma = CostModel("narrow", gpu), problem.geometry, problem.dtype, gpu.has.tma
    if geometry.out_channels * dtype.itemsize % _HEADER.VECTOR_BYTES or (problem.splits or 0) > MAX_GRID_Y:
        return
    groups = (geometry.groups, geometry.group_in_channels, geometry.group_out_channels)
    reading, split_bytes, extra = (_OCTET * dtype.itemsize, uses_tma), partial_bytes(problem), gpu.has.extra_registers
    for m_fragments, n_fragments in _WARP_TILES[walk.reuse]:
        warp_m, fragments = m_fragments * _HEADER.MMA_M, walk.reuse * m_fragments * n_fragments
        registers = 4 * fragments + 2 * walk.reuse * n_fragments + 2 * m_fragments + 16 * dtype.itemsize
        registers += 16 * (walk.reuse == 1 and not uses_tma)
        for channels, rows in itertools.product(channel_tilings(*groups, _OCTET, n_fragments * _HEADER.MMA_N), _ROWS):
            input = Operand(INPUT, dtype, walk.source, geometry.in_channels, channels.block_sources, *reading)
            gradient = Operand(OUTPUT, dtype, Reach(walk.points), geometry.out_channels, channels.tile_n, *reading)
            stack = _stack(walk, input, gradient, rows, m_fragments, n_fragments)
            common = (walk, channels, (input, gradient), stack, warp_m)
            warps = channels.warps_n * ceil_div(len(walk.taps) * channels.bundle_sources, warp_m)
            for max_threads, warps_k in block_sizes(registers + max(8 * (rows < 7 or not uses_tma), extra), warps):
                staging_bytes = warps * warps_k * fragments * _HEADER.StagedFragment.size
                once = cost(staged_byte=staging_bytes, workspace_byte=split_bytes / channels.n_tiles)
                yield Workload(*common, max_threads, warps, warps_k, once, staging_bytes)


def plan(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, schedule: Schedule) -> Plan:
    work, walk, channels, geometry = schedule.work, schedule.work.walk, schedule.work.channels, problem.geometry
    tap_octets = channels.bundle_sources // _OCTET
    params = Fields(workspace=WORKSPACE, groups=geometry.groups, tap_count=geometry.window.taps)
    params.update(group_in_channels=geometry.group_in_channels, group_out_channels=geometry.group_out_channels)
    params.update(warps_m=work.channel_warps // channels.warps_n, warps_k=work.point_warps)
    params.update(tap_octets=tap_octets, octets=len(walk.taps) * tap_octets, reuse_taps=walk.reuse_taps)
    tile = {"ROWS": work.stack.rows, "WARP_M": work.warp_m, "WARP_N": channels.warp_n}
    operation = _HEADER.Wgrad(problem.dtype, work.operands[0].loader_type, work.max_threads, **tile, REUSE=walk.reuse)
    kernel = Kernel("conv_narrow_weight_grad", operation, waits_itself=True)
    launched = schedule.plan("x".join(map(str, tile.values())), kernel, params)
    return with_split_k(problem, gpu, launched, schedule.blocks, overhangs=True)

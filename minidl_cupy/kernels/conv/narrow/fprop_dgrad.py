"""Plans for fprop_dgrad.cuh."""

import math
from collections.abc import Iterator

from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, ceil_div
from minidl_cupy.kernels.conv.narrow.schedule import Schedule, Stack, Workload, block_sizes
from minidl_cupy.kernels.conv.narrow.tiles import Channels, Operand, channel_tilings, coord, odd_multiple
from minidl_cupy.kernels.conv.narrow.walk import Walk
from minidl_cupy.kernels.conv.sizing import MAX_REGISTERS, statistics_bytes
from minidl_cupy.tuning.cost import CostModel
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import WEIGHT, Epilogue, Problem

_HEADER = header("kernels/conv/narrow/fprop_dgrad.cuh")
_VECTOR_BYTES = _HEADER.VECTOR_BYTES
# A warp's rows, and its channels.
_WARP_TILES = ((4, 8), (2, 16), (4, 16), (7, 16), (8, 16), (4, 24), (7, 24), (2, 32), (4, 32), (7, 32), (8, 32))


def _tap_vectors(problem: Problem, channels: Channels) -> int:
    return channels.bundle_sources * problem.dtype.itemsize // _VECTOR_BYTES


def _filter_row_bytes(problem: Problem, channels: Channels) -> int:
    return odd_multiple(problem.geometry.window.taps * channels.bundle_sources * problem.dtype.itemsize, _VECTOR_BYTES)


def _stack(walk: Walk, source: Operand, rows: int, warp_n: int, tap_vectors: int, results: int) -> Stack:
    n_fragments, phases = warp_n // _HEADER.MMA_N, len(walk.phases)
    k_steps = sum(ceil_div(len(phase.taps) * tap_vectors, 2) for phase in walk.phases)
    a_loads, b_loads = k_steps * (rows + walk.reuse - 1), k_steps * walk.reuse * n_fragments / 2
    mmas = len(walk.taps) * tap_vectors / 2 * walk.reuse * rows * n_fragments
    main_loop, ending = mmas + 2 * (a_loads + b_loads) + 8 * k_steps, 40 + rows * (12 + 6 * n_fragments)
    wavefronts = (4 * a_loads * source.bank_conflicts, 4 * b_loads + phases * rows * 16)
    pixels, own_bytes = phases * rows * _HEADER.MMA_M, warp_n * source.dtype.itemsize
    partial_sectors = pixels * (results > warp_n and math.gcd(own_bytes, results * source.dtype.itemsize) % 32 > 0)
    return Stack(
        rows, mmas, 40 + main_loop + phases * ending, *wavefronts, pixels * max(own_bytes, 48), partial_sectors
    )


def workloads(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, walk: Walk) -> Iterator[Workload]:
    cost, groups, dtype, pointer = CostModel("narrow", gpu), problem.geometry.groups, problem.dtype, problem.operands[0]
    sources, results = problem.shape_of(pointer)[-1], problem.shape_of(problem.result)[-1]
    quad_statistics_bytes, uses_tma = 4 * statistics_bytes(epilogue, width=8), gpu.has.tma
    for rows, warp_n in _WARP_TILES:
        order = _HEADER.ChannelOrder(warp_n)
        tilings = channel_tilings(groups, sources // groups, results // groups, _VECTOR_BYTES // dtype.itemsize, warp_n)
        for channels in tilings:
            registers = (4 * rows + 2 * walk.reuse + 2) * order.N_FRAGMENTS + 48
            registers += (32 + 5 * rows) * epilogue.is_fused + 4 * (channels.bundle_groups > 1)  # 4 for the repair
            registers += (rows > 4) * (gpu.has.extra_registers if uses_tma else 4)  # or cp.async's addresses
            if results % order.WIDTH or registers > MAX_REGISTERS:
                break
            source = Operand(pointer, dtype, walk.source, sources, channels.block_sources, _VECTOR_BYTES, uses_tma)
            tap_vectors = _tap_vectors(problem, channels)
            filter_bytes = channels.tile_n * _filter_row_bytes(problem, channels)
            table_bytes = (len(walk.taps) * tap_vectors + _HEADER.K_TABLE_REPEATS) * _HEADER.KOffsets.size
            stack = _stack(walk, source, rows, warp_n, tap_vectors, results)
            common = (walk, channels, (source,), stack, rows * _HEADER.MMA_M)
            fused = len(walk.phases) * rows * order.N_FRAGMENTS * epilogue.cost(cost)
            for max_threads, warps_m in block_sizes(registers, channels.warps_n):
                warps = warps_m * channels.warps_n
                once = cost(filter_load=filter_bytes / channels.bundle_groups / min(32, 4 * warps))
                once += cost(gathered_filter=problem.geometry.group_in_channels * dtype.itemsize % _VECTOR_BYTES > 0)
                staging_bytes, stationary_bytes = warps * quad_statistics_bytes, filter_bytes + table_bytes
                yield Workload(
                    *common, max_threads, channels.warps_n, warps_m, once, staging_bytes, stationary_bytes, fused
                )


def _filter(problem: Problem, channels: Channels, width: int, offset: int) -> Fields:
    geometry, transposed = problem.geometry, problem.conv_pass == "input_grad"
    columns = min(geometry.group_in_channels, channels.tile_n) if transposed else geometry.group_in_channels
    row_bytes = _filter_row_bytes(problem, channels)
    params = Fields(weight=WEIGHT, taps=geometry.window.taps, out_channels=geometry.out_channels, transposed=transposed)
    params.update(group_in_channels=geometry.group_in_channels, group_out_channels=geometry.group_out_channels)
    params.update(block_diagonal=channels.bundle_groups > 1, bundle_sources=channels.bundle_sources)
    params.update(rows=channels.block_sources if transposed else channels.tile_n, row_loads=columns // width)
    return Fields(params, offset=offset, row_bytes=row_bytes, bytes=channels.tile_n * row_bytes)


def plan(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, schedule: Schedule) -> Plan:
    work, walk, channels, rows = schedule.work, schedule.work.walk, schedule.work.channels, schedule.work.stack.rows
    width = math.gcd(problem.geometry.group_in_channels, _VECTOR_BYTES // problem.dtype.itemsize)
    tap_vectors, results = _tap_vectors(problem, channels), problem.shape_of(problem.result)[-1]
    phases, k_vectors = [], 0
    for phase in walk.phases:
        phases.append(Fields(coord(phase.offset), first_vector=k_vectors, vectors=len(phase.taps) * tap_vectors))
        k_vectors += phases[-1]["vectors"]
    params = Fields(filter=_filter(problem, channels, width, schedule.stages_end), epilogue=epilogue.params)
    params.update(result_size=coord(walk.result_size), result_step=coord(walk.result_step), result_channels=results)
    params.update(phases=phases, phase_count=len(phases), k_vectors=k_vectors, tap_vectors=tap_vectors)
    params.update(warps_m=work.point_warps, reuse_bytes=walk.reuse_taps * tap_vectors * _VECTOR_BYTES)
    params.update(bundle_groups=channels.bundle_groups, group_sources=channels.bundle_sources // channels.bundle_groups)
    params.update(group_results=results // problem.geometry.groups)
    shape = {"MAX_THREADS": work.max_threads, "ROWS": rows, "WARP_N": channels.warp_n, "REUSE": walk.reuse}
    options = {"WEIGHT_WIDTH": width, "MERGED": channels.bundle_groups > 1, "Epilogue": epilogue.type}
    operation = _HEADER.FpropDgrad(problem.dtype, work.operands[0].loader_type, **shape, **options)
    launched = schedule.plan(f"{rows}x{channels.warp_n}", Kernel("conv_narrow", operation, waits_itself=True), params)
    return launched._replace(statistics_slots=schedule.blocks * epilogue.gathers_statistics)

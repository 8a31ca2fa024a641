"""The general implicit GEMM, which serves every problem: `mma` on tensor cores, and `fma` anywhere."""

from collections.abc import Iterator

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer, ceil_div, round_up
from minidl_cupy.kernels.conv.fold import folded
from minidl_cupy.kernels.conv.implicit_gemm import abreast, stacked
from minidl_cupy.kernels.conv.implicit_gemm.halo import by_rows
from minidl_cupy.kernels.conv.implicit_gemm.taps import tap_table
from minidl_cupy.kernels.conv.implicit_gemm.tiles import (
    best_split,
    block_mmas,
    plain_cost,
    sizes_of,
    split_counts,
    vectors_of,
)
from minidl_cupy.kernels.conv.implicit_gemm.tma_operands import by_tma
from minidl_cupy.kernels.conv.implicit_gemm.trim import trimmed_share, trimming_params
from minidl_cupy.kernels.conv.split_k import is_whole, order_of, split_count, with_split_k
from minidl_cupy.kernels.conv.walk import Walk, walk_of
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from minidl_cupy.kernels.kit.scheduler import k_splits_of, rotating_phases
from minidl_cupy.kernels.matmul.block_mma import block_count, takes_wide_layers
from minidl_cupy.kernels.matmul.work import through_epilogue
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, WORKSPACE, Epilogue, Problem

_PLAIN = header("kernels/conv/implicit_gemm/fprop_dgrad.cuh")
_INTERLEAVED = header("kernels/conv/implicit_gemm/interleaved_fprop_dgrad.cuh")
_WGRAD = header("kernels/conv/implicit_gemm/wgrad.cuh")


def _cover(problem: Problem, mma: Scope, walk: Walk) -> tuple[Fields, int, int]:
    """The parameters that both kernels of fprop and dgrad have, their M tiles, and all their tiles."""
    geometry, (points, columns, _) = problem.geometry, sizes_of(problem, walk)
    m_tiles, n_tiles = ceil_div(points, mma.TILE_M), ceil_div(columns, mma.TILE_N)
    params = Fields(source=problem.operands[0], filter=WEIGHT, result_channels=columns, points=points)
    params.update(filter_taps=geometry.window.taps, n_tiles=n_tiles, groups=geometry.groups)
    return params, m_tiles, m_tiles * walk.phase_count * geometry.groups * n_tiles


def _launch(problem: Problem, operation: Scope, blocks: int, params: Fields) -> Launch:
    kernel = Kernel(f"conv_{problem.conv_pass}_gemm", operation)
    return Launch(kernel, (blocks,), operation.THREADS, params, operation.SharedStorage.size)


def _plain(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, name: str, mma: Scope, walk: Walk) -> Plan:
    (params, m_tiles, tiles), dgrad = _cover(problem, mma, walk), problem.conv_pass == "input_grad"
    params.update(axes=walk.axes, source_channels=walk.source_channels, in_bounds=walk.in_bounds)
    params.update(phases=walk.phase_count, epilogue=epilogue.params)
    operation = _PLAIN.FpropDgrad(mma, dgrad, len(walk.axes), *vectors_of(problem, walk), epilogue.type)
    cost = plain_cost(problem, gpu, name, mma, walk, tiles, sizes_of(problem, walk)[2])
    return Plan(name, (_launch(problem, operation, tiles, params),), cost, statistics_slots=m_tiles * walk.phase_count)


def _interleaved(
    problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, name: str, mma: Scope, walk: Walk, table: Fields
) -> Iterator[Plan]:
    """The plan with all of K, and the best split of K if that is quicker."""
    (shared, m_tiles, tiles), phases = _cover(problem, mma, walk), walk.phase_count
    # A partial has a row for each point, so those must be the pixels.
    may_split = not walk.is_strided and not epilogue.gathers_statistics
    choices = [[1], split_counts(problem, gpu, mma, walk, tiles)] if may_split and takes_wide_layers(gpu) else [[1]]
    trimmed = trimmed_share(problem, gpu, mma, walk, tiles)
    costs = dict(best_split(problem, gpu, epilogue, mma, walk, tiles, counts, trimmed) for counts in choices)
    kinds = problem.conv_pass == "input_grad", walk.is_strided, any(p["first"] == p["last"] for p in table["phases"])
    k_tiles, shape = ceil_div(sizes_of(problem, walk)[2], mma.TAPS * mma.TILE_K), problem.shape_of(problem.result)
    shared.update(trimming=trimming_params(problem, mma, walk))
    for splits, cost in costs.items():
        own = epilogue if splits == 1 else store_epilogue(problem)  # unused, but it shares the plain result's kernel
        blocks = block_count(gpu, mma, tiles * splits, phases)
        params = Fields(shared, workspace=Pointer(None), epilogue=own.params, table=table, tiles_of_a_split=tiles)
        params.update(k_splits=k_splits_of(k_tiles, splits), phases=rotating_phases(tiles * splits, blocks, phases))
        params.update(scheduler=Fields(work_tiles=tiles * splits, blocks=blocks), dilation=walk.axes[-1].dilation)
        if splits > 1:
            params.update(workspace=WORKSPACE, epilogue=Fields(own.params, output=Pointer(None)))
        variant = mma, *kinds, splits == 1 and trimmed < 1, len(walk.axes), vectors_of(problem, walk)[1]
        launch = _launch(problem, _INTERLEAVED.InterleavedFpropDgrad(*variant, own.type), blocks, params)
        launch = by_tma(problem, walk, mma, launch) if mma.TMA else launch
        plan = Plan(name, (launch,), cost, statistics_slots=m_tiles * phases)
        yield through_epilogue(plan, gpu, epilogue, problem.dtype, problem.size_of(problem.result), shape[-1], splits)


def _wgrad(problem: Problem, gpu: DeviceProperties, name: str, mma: Scope, walk: Walk) -> Plan:
    geometry, tile_k, (order_type, order) = problem.geometry, mma.K_BYTES // problem.dtype.itemsize, order_of(problem)
    operation = _WGRAD.Wgrad(mma, len(walk.axes), *vectors_of(problem, walk), order_type)
    (rows, columns, pixels), shared_bytes = sizes_of(problem, walk), operation.SharedStorage.size
    m_tiles, n_tiles = ceil_div(rows, mma.TILE_M), ceil_div(columns, mma.TILE_N)
    tiles = n_tiles * m_tiles * geometry.groups
    if mma.INTERLEAVED:
        counts = [problem.splits] if problem.splits else split_counts(problem, gpu, mma, walk, tiles)
        splits, cost = best_split(problem, gpu, None, mma, walk, tiles, counts)
    else:
        # One wave of blocks fills the card; a split of only a few K tiles would cost more to add than it saves.
        wave = gpu.sm_count * min(gpu.shared_bytes // shared_bytes, 2)
        splits = split_count(problem, min(wave // tiles, pixels // (4 * tile_k)))
        cost = plain_cost(problem, gpu, name, mma, walk, tiles * splits, ceil_div(pixels, splits))
        shared_bytes = gpu.room_for_only(2, shared_bytes)
    split_k, whole = round_up(ceil_div(pixels, splits), tile_k), is_whole(problem, splits)

    params = Fields(
        input=INPUT, output_grad=OUTPUT, workspace=Pointer(None) if whole else WORKSPACE, weight_grad=WEIGHT
    )
    blocks = block_count(gpu, mma, tiles * splits)
    params.update(axes=walk.axes, in_channels=walk.source_channels, out_channels=walk.result_channels)
    params.update(pixels=pixels, pixels_per_split=split_k, in_bounds=walk.in_bounds, order=order)
    params.update(grid=Fields(n_tiles=n_tiles, m_tiles=m_tiles, batches=geometry.groups))
    params.update(scheduler=Fields(work_tiles=tiles * splits, blocks=blocks))
    launch = Launch(Kernel("conv_weight_grad_gemm", operation), (blocks,), mma.THREADS, params, shared_bytes)
    plan = Plan(name, (by_tma(problem, walk, mma, launch) if mma.TMA else launch,), cost)
    return plan if whole else with_split_k(problem, gpu, plan, splits)


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    problem, epilogue = folded(problem, epilogue)
    walk, tables = walk_of(problem), {}
    yield from abreast.plans(problem, gpu)
    yield from stacked.plans(problem, gpu, epilogue, walk)
    for name, mma in block_mmas(problem, gpu, walk):
        if problem.conv_pass == "weight_grad":
            yield _wgrad(problem, gpu, name, mma, walk)
        elif mma.INTERLEAVED:
            if mma.TAPS not in tables:
                tables[mma.TAPS] = tap_table(by_rows(walk) if mma.TAPS > 1 else walk, mma.TAPS)
            yield from _interleaved(problem, gpu, epilogue, name, mma, walk, tables[mma.TAPS])
        else:
            yield _plain(problem, gpu, epilogue, name, mma, walk)

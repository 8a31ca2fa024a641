"""The block tiles that suit a problem, and what they cost."""

from collections.abc import Iterator
from functools import partial

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.kernels.conv.implicit_gemm.halo import halo_mmas
from minidl_cupy.kernels.conv.implicit_gemm.taps import fits_table
from minidl_cupy.kernels.conv.implicit_gemm.tma_operands import suits_tma
from minidl_cupy.kernels.conv.split_k import partial_bytes, quickest_split
from minidl_cupy.kernels.conv.walk import Walk
from minidl_cupy.kernels.matmul.block_mma import (
    LARGEST_WARP_TILE,
    MAX_PITCH_BYTES,
    Workload,
    blocks_together,
    filled_share,
    has_tensor_cores,
    interleaved_cost,
    interleaved_mma,
    interleaved_mmas,
    name_of,
    plain_mma,
    small_tiles,
)
from minidl_cupy.kernels.matmul.problem import vector_length
from minidl_cupy.kernels.matmul.tma_loop import tma_mmas
from minidl_cupy.kernels.matmul.work import ROW_BYTES, wave_splits
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import MAX_COUNT
from minidl_cupy.tuning.problem import WEIGHT, Epilogue, Problem

_FMA = header("kernels/matmul/fma.cuh")
_FPROP_DGRAD_TILES = small_tiles((128, 128), (128, 64), (64, 64), (128, 32), (128, 16))
_WGRAD_TILES = small_tiles((128, 128), (64, 128), (64, 64), (32, 128))


def vectors_of(problem: Problem, walk: Walk) -> list[int]:
    """The alignment classes of source and result."""
    return [vector_length(problem.dtype, channels) for channels in (walk.source_channels, walk.result_channels)]


def sizes_of(problem: Problem, walk: Walk) -> tuple[int, int, int]:
    """M, N and the longest K of one group and phase."""
    points, patch = problem.geometry.batch * walk.points_per_sample, walk.most_taps * walk.source_channels
    if problem.conv_pass == "weight_grad":
        return walk.result_channels, patch, points
    return points, walk.result_channels, patch


def _suits_vector_loaders(problem: Problem, walk: Walk) -> bool:
    """Whether operands come in whole vectors, pitches and counts of pixels fit 31 bits, and the taps fit a table."""
    itemsize, geometry = problem.dtype.itemsize, problem.geometry
    source, result = (vector * itemsize == 16 for vector in vectors_of(problem, walk))
    pixels, margin = 1, 0
    for axis in reversed(walk.axes):
        steps = (axis.points + axis.source_size) * axis.source_step * axis.result_step
        margin += pixels * (abs(axis.before) + axis.kernel * axis.dilation + steps)
        pixels *= axis.source_size
    fits = (geometry.batch + 1) * pixels + margin <= MAX_COUNT and problem.size_of(WEIGHT) * itemsize <= MAX_PITCH_BYTES
    has_table = problem.conv_pass == "weight_grad" or fits_table(walk)
    return source and (result or problem.conv_pass == "forward") and fits and has_table and not problem.is_empty


def block_mmas(problem: Problem, gpu: DeviceProperties, walk: Walk) -> Iterator[tuple[str, Scope]]:
    """Each algorithm's name, and its `BlockMma`."""
    dtype, tiles = problem.dtype, _WGRAD_TILES if problem.conv_pass == "weight_grad" else _FPROP_DGRAD_TILES
    yield "fma:64x64", _FMA.Fma(dtype, ASYNC=gpu.has.cp_async)
    if not (problem.allows_tensor_cores and has_tensor_cores(gpu, dtype)):
        return
    if _suits_vector_loaders(problem, walk):
        (m, n, _), is_tf32 = sizes_of(problem, walk), dtype.itemsize == 4
        is_tight = is_tf32 or (len(walk.axes) == 3 and problem.conv_pass != "forward")
        mmas = list(interleaved_mmas(gpu, dtype, tiles, m, n, vectors_of(problem, walk)[1], is_tight))
        if is_tf32 and problem.conv_pass == "weight_grad" and gpu.has.extra_registers:
            mmas = [mma for mma in mmas if mma.WARP_M * mma.WARP_N < LARGEST_WARP_TILE]
        mmas += halo_mmas(problem, gpu, walk, m, n)
        mmas += filter(partial(suits_tma, problem, walk), tma_mmas(gpu, dtype, m, n, min(vectors_of(problem, walk))))
        has_yardstick = problem.conv_pass == "input_grad" and gpu.has.cp_async  # which shows what cp.async gains
        if has_yardstick and (mma := interleaved_mma(gpu, dtype, tiles[1], False, is_tight)):
            yield f"mma:{name_of(gpu, mma)}-registers", mma
    else:  # larger tiles leave no registers for short vectors, nor then for loads through registers
        most_rows = 192 if gpu.has.cp_async else 160
        if walk.source_channels * dtype.itemsize % 4:
            most_rows = 160 if not gpu.has.extra_registers else 144 if len(walk.axes) == 2 else 128
        mmas = [plain_mma(gpu, dtype, tile) for tile in tiles if tile.m + tile.n <= most_rows]
    yield from ((f"mma:{name_of(gpu, mma)}", mma) for mma in mmas)


def _k_share(problem: Problem, walk: Walk) -> float:
    """The mean K of the phases, as a share of the longest."""
    return problem.geometry.window.taps / (walk.phase_count * walk.most_taps)


def plain_cost(problem: Problem, gpu: DeviceProperties, name: str, mma: Scope, walk: Walk, blocks: int, k: int) -> Cost:
    """`k` is the longest of any block. A K tile costs its MMAs, and the addresses of its loads."""
    cost, itemsize, area = CostModel("implicit_gemm", gpu), problem.dtype.itemsize, mma.TILE_M * mma.TILE_N
    source, result = (16 // itemsize // vector for vector in vectors_of(problem, walk))
    vectors = {"forward": (source, source), "input_grad": (source, result), "weight_grad": (result, source)}
    (m_vectors, n_vectors), rows = vectors[problem.conv_pass], mma.TILE_M + mma.TILE_N
    loads = cost(row=rows) if problem.conv_pass == "forward" else cost(gradient_row=rows)
    loads = loads if mma.CP_ASYNC else cost(through_registers=loads)
    loads += cost(short_vector=mma.TILE_M * m_vectors + mma.TILE_N * n_vectors - rows)
    mmas = cost(mma=area * itemsize) if name.startswith("mma") else cost(**{f"fma{8 * itemsize}": area})
    ends = cost(element=area)
    if problem.conv_pass != "weight_grad":
        loads += cost(waiting_row=mma.TILE_M * (source == 8))  # a thread waits for what it loads 2 bytes at a time
        ends += cost(short_store=area * (result - 1))
    main_loop = ceil_div(k * itemsize, ROW_BYTES) * (mmas + loads)
    average = main_loop * _k_share(problem, walk) + ends
    # A block alone on its SM cannot hide its own latency.
    busy = longest(ceil_div(blocks, gpu.sm_count) * average, cost(lone_block=main_loop) + ends)
    return cost(launch=1) + longest(busy, cost(memory=cost.streaming(problem.moved_bytes)))


def split_counts(problem: Problem, gpu: DeviceProperties, mma: Scope, walk: Walk, tiles: int) -> list[int]:
    """Those that fill whole waves of the interleaved loop's blocks."""
    k_bytes = sizes_of(problem, walk)[2] * problem.dtype.itemsize
    k_tiles = ceil_div(k_bytes, max(ROW_BYTES, mma.TAPS * mma.K_BYTES))
    fills = range(1, blocks_together(gpu, mma) + 1)
    return sorted(
        {count for fill in fills for count in wave_splits(tiles, fill * gpu.sm_count, k_tiles, partial_bytes(problem))}
    )


def best_split(
    problem: Problem,
    gpu: DeviceProperties,
    epilogue: Epilogue | None,
    mma: Scope,
    walk: Walk,
    tiles: int,
    counts: list[int],
    trimmed: float = 1,
) -> tuple[int, Cost]:
    """Of these counts of splits, the quickest for the interleaved loop, and its cost without the reduction.

    `trimmed` is the share of K that is left if it is not split.
    """
    itemsize, conv_pass = problem.dtype.itemsize, problem.conv_pass
    k_tiles = ceil_div(sizes_of(problem, walk)[2] * itemsize, mma.TAPS * mma.K_BYTES)
    own_rows = max(mma.TILE_K * 8 // mma.THREADS, 1)  # of a transposed tile
    divisions = {"forward": 1, "input_grad": 1 + own_rows, "weight_grad": len(walk.axes) * own_rows}[conv_pass]
    k_share, result_vectors = _k_share(problem, walk), 16 // itemsize // vectors_of(problem, walk)[1]
    filled = filled_share(mma, *sizes_of(problem, walk)[:2])
    pieces = max(ROW_BYTES / (walk.source_channels * itemsize), 1) if problem.geometry.groups > 1 else 1

    def cost(splits: int) -> Cost:
        k_bytes = ceil_div(k_tiles, splits) * mma.K_BYTES
        shares = k_share * (trimmed if splits == 1 else 1), result_vectors, filled, pieces
        work = Workload(tiles * splits, k_bytes, problem.moved_bytes, divisions, *shares)
        return interleaved_cost(gpu, mma, work, epilogue if splits == 1 else None)

    costs = {splits: cost(splits) for splits in counts}
    splits = quickest_split(problem, gpu, costs)
    return splits, costs[splits]

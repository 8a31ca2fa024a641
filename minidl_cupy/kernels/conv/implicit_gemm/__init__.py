"""The general implicit GEMM, which serves every problem: `mma` on tensor cores, and `fma` anywhere."""

from collections.abc import Iterator

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer, ceil_div, round_up
from minidl_cupy.kernels.conv.fold import folded
from minidl_cupy.kernels.conv.split_k import order_of, partial_bytes, split_count, with_split_k
from minidl_cupy.kernels.conv.walk import Walk, walk_of
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from minidl_cupy.kernels.kit.split_k import reduction_cost
from minidl_cupy.kernels.matmul.block_mma import (
    MAX_SPAN_BYTES,
    Workload,
    blocks_together,
    has_tensor_cores,
    interleaved_cost,
    interleaved_mma,
    interleaved_mmas,
    plain_mma,
    takes_wide_layers,
)
from minidl_cupy.kernels.matmul.problem import vector_length
from minidl_cupy.kernels.matmul.work import ROW_BYTES, k_splits_of, through_epilogue, wave_splits
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, WORKSPACE, Epilogue, Problem

_FMA = header("kernels/matmul/fma.cuh")
_FPROP_DGRAD = header("kernels/conv/implicit_gemm/fprop_dgrad.cuh")
_WGRAD = header("kernels/conv/implicit_gemm/wgrad.cuh")
_FPROP_DGRAD_TILES = ((128, 128), (128, 64), (64, 64), (128, 32), (128, 16))
_WGRAD_TILES = ((128, 128), (64, 128), (64, 64), (32, 128))


def _vectors(problem: Problem, walk: Walk) -> list[int]:
    """The alignment classes of source and result."""
    return [vector_length(problem.dtype, channels) for channels in (walk.source_channels, walk.result_channels)]


def _suits_vector_loaders(problem: Problem, walk: Walk) -> bool:
    """Whether operands come in whole vectors, distances between them fit 31 bits, and the taps fit a row's mask."""
    itemsize, geometry = problem.dtype.itemsize, problem.geometry
    source, result = (vector * itemsize == 16 for vector in _vectors(problem, walk))
    pixels, margin = 1, 0
    for axis in reversed(walk.axes):
        margin += pixels * (abs(axis.before) + axis.kernel * axis.dilation + axis.points * axis.source_step)
        pixels *= axis.source_size
    source_span = ((geometry.batch + 1) * pixels + margin) * geometry.groups * walk.source_channels
    fits = max(source_span, problem.size_of(OUTPUT)) * itemsize < MAX_SPAN_BYTES
    has_mask = problem.conv_pass == "weight_grad" or sum(a.most_taps for a in walk.axes) <= _FPROP_DGRAD.MASK_BITS
    return source and (result or problem.conv_pass == "forward") and fits and has_mask


def _k_share(problem: Problem, walk: Walk) -> float:
    """The mean K of the phases, as a share of the longest."""
    return problem.geometry.window.taps / (walk.phase_count * walk.most_taps)


def _sizes(problem: Problem, walk: Walk) -> tuple[int, int, int]:
    """M, N and the longest K of one group and phase."""
    points, patch = problem.geometry.batch * walk.points_per_sample, walk.most_taps * walk.source_channels
    if problem.conv_pass == "weight_grad":
        return walk.result_channels, patch, points
    return points, walk.result_channels, patch


def _block_mmas(problem: Problem, gpu: DeviceProperties, walk: Walk) -> Iterator[tuple[str, Scope]]:
    """Each algorithm's name, and its `BlockMma`."""
    dtype, tiles = problem.dtype, _WGRAD_TILES if problem.conv_pass == "weight_grad" else _FPROP_DGRAD_TILES
    yield "fma:64x64", _FMA.Fma(dtype, ASYNC=gpu.has.cp_async)
    if not (problem.allows_tensor_cores and has_tensor_cores(gpu, dtype)):
        return
    if _suits_vector_loaders(problem, walk):
        mmas = list(interleaved_mmas(gpu, dtype, tiles, *_sizes(problem, walk)[:2], _vectors(problem, walk)[1]))
        has_yardstick = problem.conv_pass == "input_grad" and gpu.has.cp_async  # which shows what cp.async gains
        if has_yardstick and (mma := interleaved_mma(gpu, dtype, (128, 64), False)):
            yield "mma:128x64-registers", mma
    else:  # larger tiles leave no registers for short vectors, nor then for loads through registers
        most_rows = 192 if gpu.has.cp_async else 160
        if walk.source_channels * dtype.itemsize % 4:
            most_rows = 160 if not gpu.has.extra_registers else 144 if len(walk.axes) == 2 else 128
        mmas = [plain_mma(gpu, dtype, tile) for tile in tiles if sum(tile) <= most_rows]
    yield from ((f"mma:{mma.TILE_M}x{mma.TILE_N}", mma) for mma in mmas)


def _fitted_cost(
    problem: Problem, gpu: DeviceProperties, name: str, mma: Scope, walk: Walk, blocks: int, k: int
) -> Cost:
    """`k` is the longest of any block. A K tile costs its MMAs, and the addresses of its loads."""
    cost, itemsize, area = CostModel("implicit_gemm", gpu), problem.dtype.itemsize, mma.TILE_M * mma.TILE_N
    source, result = (16 // itemsize // vector for vector in _vectors(problem, walk))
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


def _best_split(
    problem: Problem,
    gpu: DeviceProperties,
    epilogue: Epilogue | None,
    mma: Scope,
    walk: Walk,
    tiles: int,
    counts: list[int],
) -> tuple[int, Cost]:
    """Of these counts of splits, the quickest for the interleaved loop, and its cost without the reduction."""
    itemsize, conv_pass = problem.dtype.itemsize, problem.conv_pass
    k_tiles = ceil_div(_sizes(problem, walk)[2] * itemsize, mma.K_BYTES)
    own_rows = max(mma.K_BYTES // itemsize * 8 // mma.THREADS, 1)  # of a transposed tile
    divisions = len(walk.axes) * {"forward": 1, "input_grad": 1 + own_rows, "weight_grad": own_rows}[conv_pass]
    k_share, result_vectors = _k_share(problem, walk), 16 // itemsize // _vectors(problem, walk)[1]

    def cost(splits: int) -> Cost:
        k_bytes = ceil_div(k_tiles, splits) * mma.K_BYTES
        work = Workload(tiles * splits, k_bytes, problem.moved_bytes, divisions, k_share, result_vectors)
        return interleaved_cost(gpu, mma, work, epilogue if splits == 1 else None)

    def total(pair: tuple[int, Cost]) -> float:
        return pair[1].cycles + (pair[0] > 1) * reduction_cost(pair[0] * partial_bytes(problem), gpu).cycles

    return min(((splits, cost(splits)) for splits in counts), key=total)


def _wave_splits(problem: Problem, gpu: DeviceProperties, mma: Scope, walk: Walk, tiles: int) -> list[int]:
    k_tiles = ceil_div(_sizes(problem, walk)[2] * problem.dtype.itemsize, ROW_BYTES)
    fills = {1, blocks_together(gpu, mma)}
    return sorted(
        {count for fill in fills for count in wave_splits(tiles, fill * gpu.sm_count, k_tiles, partial_bytes(problem))}
    )


def _fprop_dgrad(
    problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, name: str, mma: Scope, walk: Walk
) -> Iterator[Plan]:
    """The plan with all of K, and the best split of K if that is quicker."""
    geometry, (points, columns, k), size = problem.geometry, _sizes(problem, walk), problem.size_of(problem.result)
    m_tiles, n_tiles = ceil_div(points, mma.TILE_M), ceil_div(columns, mma.TILE_N)
    tiles = m_tiles * walk.phase_count * geometry.groups * n_tiles
    k_tiles = ceil_div(k * problem.dtype.itemsize, ROW_BYTES)
    if mma.INTERLEAVED and takes_wide_layers(gpu):
        # A partial has a row for each point, so those must be the pixels.
        may_split = all(axis.result_step == 1 for axis in walk.axes) and not epilogue.gathers_statistics
        counts = _wave_splits(problem, gpu, mma, walk, tiles) if may_split else [1]
        costs = dict(_best_split(problem, gpu, epilogue, mma, walk, tiles, each) for each in ([1], counts))
    else:
        costs = {1: _fitted_cost(problem, gpu, name, mma, walk, tiles, k)}
    shared = Fields(source=problem.operands[0], filter=WEIGHT, axes=walk.axes, source_channels=walk.source_channels)
    shared.update(result_channels=columns, points=points, filter_taps=geometry.window.taps, in_bounds=walk.in_bounds)
    shared.update(n_tiles=n_tiles, groups=geometry.groups, phases=walk.phase_count, m_tiles=m_tiles)
    variant = mma, problem.conv_pass == "input_grad", len(walk.axes), *_vectors(problem, walk)
    for splits, cost in costs.items():
        own = epilogue if splits == 1 else store_epilogue(problem)  # unused, but it shares the plain kernel
        operation = _FPROP_DGRAD.FpropDgrad(*variant, own.type)
        params = Fields(shared, workspace=Pointer(None), epilogue=own.params, k_splits=k_splits_of(k_tiles, splits))
        if splits > 1:
            params.update(workspace=WORKSPACE, epilogue=Fields(own.params, output=Pointer(None)))
        kernel = Kernel(f"conv_{problem.conv_pass}_gemm", operation)
        launch = Launch(kernel, (tiles * splits,), mma.THREADS, params, operation.SharedStorage.size)
        plan = Plan(name, (launch,), cost, statistics_slots=m_tiles * walk.phase_count)
        yield through_epilogue(plan, gpu, epilogue, problem.dtype, size, geometry.groups * columns, splits)


def _wgrad(problem: Problem, gpu: DeviceProperties, name: str, mma: Scope, walk: Walk) -> Plan:
    geometry, tile_k, (order_type, order) = problem.geometry, mma.K_BYTES // problem.dtype.itemsize, order_of(problem)
    operation = _WGRAD.Wgrad(mma, len(walk.axes), *_vectors(problem, walk), order_type)
    (rows, columns, pixels), shared_bytes = _sizes(problem, walk), operation.SharedStorage.size
    m_tiles, n_tiles = ceil_div(rows, mma.TILE_M), ceil_div(columns, mma.TILE_N)
    tiles = n_tiles * m_tiles * geometry.groups
    if mma.INTERLEAVED and takes_wide_layers(gpu):
        counts = [problem.splits] if problem.splits else _wave_splits(problem, gpu, mma, walk, tiles)
        splits, cost = _best_split(problem, gpu, None, mma, walk, tiles, counts)
    else:
        # One wave of blocks fills the card; a split of only a few K tiles would cost more to add than it saves.
        wave = gpu.sm_count * min(gpu.shared_bytes // shared_bytes, 2)
        splits = split_count(problem, min(wave // tiles, pixels // (4 * tile_k)))
        cost = _fitted_cost(problem, gpu, name, mma, walk, tiles * splits, ceil_div(pixels, splits))
        # Asking for more shared memory keeps a third block off an SM while another has only one.
        shared_bytes = max(shared_bytes, gpu.shared_bytes // 3 + 1024)
    split_k, whole = round_up(ceil_div(pixels, splits), tile_k), splits == 1 and problem.splits is None

    params = Fields(
        input=INPUT, output_grad=OUTPUT, workspace=Pointer(None) if whole else WORKSPACE, weight_grad=WEIGHT
    )
    params.update(axes=walk.axes, in_channels=walk.source_channels, out_channels=walk.result_channels)
    params.update(pixels=pixels, pixels_per_split=split_k, in_bounds=walk.in_bounds, order=order)
    params.update(n_tiles=n_tiles, m_tiles=m_tiles, groups=geometry.groups)
    launch = Launch(Kernel("conv_weight_grad_gemm", operation), (tiles * splits,), mma.THREADS, params, shared_bytes)
    plan = Plan(name, (launch,), cost)
    return plan if whole else with_split_k(problem, gpu, plan, splits)


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    problem, epilogue = folded(problem, epilogue)
    walk = walk_of(problem)
    for name, mma in _block_mmas(problem, gpu, walk):
        if problem.conv_pass == "weight_grad":
            yield _wgrad(problem, gpu, name, mma, walk)
        else:
            yield from _fprop_dgrad(problem, gpu, epilogue, name, mma, walk)

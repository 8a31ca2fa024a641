"""The general implicit GEMM, which serves every problem: `mma` on tensor cores from sm_80 on, and `fma` anywhere."""

from collections.abc import Iterator

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer, ceil_div, round_up
from minidl_cupy.kernels.conv.fold import folded
from minidl_cupy.kernels.conv.split_k import order_of, split_count, with_split_k
from minidl_cupy.kernels.conv.walk import Walk, walk_of
from minidl_cupy.kernels.matmul.problem import vector_length
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, WORKSPACE, Epilogue, Problem

_FMA, _MMA_SYNC = header("kernels/matmul/fma.cuh"), header("kernels/matmul/mma_sync.cuh")
_FPROP_DGRAD = header("kernels/conv/implicit_gemm/fprop_dgrad.cuh")
_WGRAD = header("kernels/conv/implicit_gemm/wgrad.cuh")
_FPROP_DGRAD_TILES = ((128, 128), (128, 64), (64, 64), (128, 32), (128, 16))
_WGRAD_TILES = ((128, 128), (64, 128), (64, 64), (32, 128))


def _vectors(problem: Problem, walk: Walk) -> list[int]:
    """The alignment classes of source and result."""
    return [vector_length(problem.dtype, channels) for channels in (walk.source_channels, walk.result_channels)]


def _block_mmas(problem: Problem, gpu: DeviceProperties, walk: Walk) -> Iterator[tuple[str, Scope]]:
    """Each algorithm's name, and its `BlockMma`."""
    dtype, has_cp_async = problem.dtype, gpu.has.cp_async
    yield "fma:64x64", _FMA.Fma(dtype, ASYNC=has_cp_async)
    if not (has_cp_async and problem.allows_tensor_cores):
        return
    aligned = all(channels * dtype.itemsize % 16 == 0 for channels in (walk.source_channels, walk.result_channels))
    # Larger tiles leave no registers for a third axis or short vectors, nor then for 2-byte loads.
    most_rows = 256 if aligned and len(walk.axes) == 2 else 160 if walk.source_channels * dtype.itemsize % 4 else 192
    for m, n in _WGRAD_TILES if problem.conv_pass == "weight_grad" else _FPROP_DGRAD_TILES:
        if m + n <= most_rows:
            yield f"mma:{m}x{n}", _MMA_SYNC.MmaSync(dtype, M=m, N=n, ASYNC=True)
    if problem.conv_pass == "input_grad" and aligned:  # never the fastest: it is the yardstick for cp.async
        yield "mma:128x64-registers", _MMA_SYNC.MmaSync(dtype, M=128, N=64, ASYNC=False)


def _cost(problem: Problem, gpu: DeviceProperties, name: str, mma: Scope, walk: Walk, blocks: int, k: int) -> Cost:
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
    main_loop = ceil_div(k * itemsize, mma.ROW_BYTES) * (mmas + loads)
    average = main_loop * (problem.geometry.window.taps / (walk.phase_count * walk.most_taps)) + ends
    # A block alone on its SM cannot hide its own latency.
    busy = longest(ceil_div(blocks, gpu.sm_count) * average, cost(lone_block=main_loop) + ends)
    return cost(launch=1) + longest(busy, cost(memory=cost.streaming(problem.moved_bytes)))


def _fprop_dgrad(
    problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, name: str, mma: Scope, walk: Walk
) -> Plan:
    geometry, dgrad = problem.geometry, problem.conv_pass == "input_grad"
    operation = _FPROP_DGRAD.FpropDgrad(mma, dgrad, len(walk.axes), *_vectors(problem, walk), epilogue.type)
    points, n_tiles = geometry.batch * walk.points_per_sample, ceil_div(walk.result_channels, mma.TILE_N)
    slots = ceil_div(points, mma.TILE_M) * walk.phase_count
    blocks = slots * geometry.groups * n_tiles
    params = Fields(source=problem.operands[0], filter=WEIGHT, axes=walk.axes, epilogue=epilogue.params)
    params.update(source_channels=walk.source_channels, result_channels=walk.result_channels)
    params.update(points=points, filter_taps=geometry.window.taps, in_bounds=walk.in_bounds)
    params.update(n_tiles=n_tiles, groups=geometry.groups, phases=walk.phase_count)
    kernel = Kernel(f"conv_{problem.conv_pass}_gemm", operation)
    launch = Launch(kernel, (blocks,), mma.THREADS, params, operation.SharedStorage.size)
    cost = _cost(problem, gpu, name, mma, walk, blocks, walk.most_taps * walk.source_channels)
    return Plan(name, (launch,), cost, statistics_slots=slots)


def _wgrad(problem: Problem, gpu: DeviceProperties, name: str, mma: Scope, walk: Walk) -> Plan:
    geometry, tile_k, (order_type, order) = problem.geometry, mma.ROW_BYTES // problem.dtype.itemsize, order_of(problem)
    operation = _WGRAD.Wgrad(mma, len(walk.axes), *_vectors(problem, walk), order_type)
    pixels, m_tiles = geometry.batch * walk.points_per_sample, ceil_div(walk.result_channels, mma.TILE_M)
    n_tiles = ceil_div(geometry.window.taps * walk.source_channels, mma.TILE_N)
    tiles, blocks_per_sm = n_tiles * m_tiles * geometry.groups, min(gpu.shared_bytes // operation.SharedStorage.size, 2)
    # One wave of blocks fills the card; a split of only a few K tiles would cost more to add than it saves.
    splits = split_count(problem, min(gpu.sm_count * blocks_per_sm // tiles, pixels // (4 * tile_k)))
    split_k = round_up(ceil_div(pixels, splits), tile_k)
    whole = splits == 1 and problem.splits is None

    params = Fields(
        input=INPUT, output_grad=OUTPUT, workspace=Pointer(None) if whole else WORKSPACE, weight_grad=WEIGHT
    )
    params.update(axes=walk.axes, in_channels=walk.source_channels, out_channels=walk.result_channels)
    params.update(pixels=pixels, pixels_per_split=split_k, in_bounds=walk.in_bounds, order=order)
    params.update(n_tiles=n_tiles, m_tiles=m_tiles, groups=geometry.groups)
    # Asking for more shared memory keeps a third block off an SM while another has only one.
    shared_bytes = max(operation.SharedStorage.size, gpu.shared_bytes // 3 + 1024)
    launch = Launch(Kernel("conv_weight_grad_gemm", operation), (tiles * splits,), mma.THREADS, params, shared_bytes)
    plan = Plan(name, (launch,), _cost(problem, gpu, name, mma, walk, tiles * splits, split_k))
    return plan if whole else with_split_k(problem, gpu, plan, splits)


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    problem, epilogue = folded(problem, epilogue)
    walk = walk_of(problem)
    for name, mma in _block_mmas(problem, gpu, walk):
        if problem.conv_pass == "weight_grad":
            yield _wgrad(problem, gpu, name, mma, walk)
        else:
            yield _fprop_dgrad(problem, gpu, epilogue, name, mma, walk)

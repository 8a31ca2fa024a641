"""Plans for general.cuh, which serves every problem: `mma` on tensor cores, and `fma` anywhere."""

from collections.abc import Iterator
from functools import partial

from minidl.core.dtypes import float32
from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer, ceil_div
from minidl_cupy.kernels.matmul.block_mma import (
    MAX_PITCH_BYTES,
    Workload,
    block_count,
    filled_share,
    has_tensor_cores,
    interleaved_cost,
    interleaved_mmas,
    name_of,
    plain_mma,
    small_tiles,
)
from minidl_cupy.kernels.matmul.problem import MatmulProblem, Matrix, vector_length
from minidl_cupy.kernels.matmul.tma_loop import tma_mmas, with_tma
from minidl_cupy.kernels.matmul.work import ROW_BYTES, Candidate, k_tile_count, partial_counts, work_params
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import WORKSPACE, Epilogue

_HEADER, _TMA_OPERANDS = header("kernels/matmul/general.cuh"), header("kernels/matmul/tma_operands.cuh")
_FMA, _FMA_FLOAT = header("kernels/matmul/fma.cuh"), header("kernels/matmul/fma_float.cuh")
FLOAT_TILES = ((128, 64), (64, 64))
MMA_TILES = small_tiles((128, 128), (128, 64), (64, 64), (128, 32))


def _vectors(problem: MatmulProblem) -> tuple[int, ...]:
    """Of A, B and the result."""

    def of(matrix: Matrix, size: int) -> int:
        length = matrix.pitch if matrix.is_padded else size if matrix.transposed else problem.k
        return vector_length(problem.dtype, length, matrix.alignment(problem.dtype))

    return of(problem.a, problem.m), of(problem.b, problem.n), vector_length(problem.dtype, problem.n)


def _block_mmas(problem: MatmulProblem, gpu: DeviceProperties) -> Iterator[tuple[str, Scope]]:
    dtype, shortest = problem.dtype, min(_vectors(problem)[:2]) * problem.dtype.itemsize
    yield "fma", _FMA.Fma(dtype, gpu.has.cp_async)
    if problem.allows_tensor_cores and has_tensor_cores(gpu, dtype):
        if shortest == 16 and max(abs(problem.a.pitch), abs(problem.b.pitch)) * dtype.itemsize <= MAX_PITCH_BYTES:
            mmas = interleaved_mmas(gpu, dtype, MMA_TILES, problem.m, problem.n, _vectors(problem)[2])
            yield from (("mma", mma) for mma in mmas)
            if problem.k and problem.a.suits_tma(dtype) and problem.b.suits_tma(dtype):
                yield from (("mma", mma) for mma in tma_mmas(gpu, dtype, problem.m, problem.n, _vectors(problem)[2]))
        else:  # larger tiles leave no registers for short vectors
            most_rows = 160 if shortest == 2 or not gpu.has.cp_async else 192
            yield from (("mma", plain_mma(gpu, dtype, tile)) for tile in MMA_TILES if tile.m + tile.n <= most_rows)
    elif gpu.has.cp_async and dtype is float32:
        for m, n in FLOAT_TILES:
            yield "fma8", _FMA_FLOAT.FmaFloat(m, n, problem.a.transposed, problem.b.transposed)


def _cost(
    problem: MatmulProblem, gpu: DeviceProperties, epilogue: Epilogue, kind: str, mma: Scope, blocks: int, partials: int
) -> Cost:
    """A K tile costs its MMAs and its loads. An SM with few warps cannot hide their latency."""
    cost, itemsize, area = CostModel("matmul_general", gpu), problem.dtype.itemsize, mma.TILE_M * mma.TILE_N
    a, b, result = (16 // itemsize // vector for vector in _vectors(problem))
    k_tiles, on_an_sm = ceil_div(k_tile_count(problem), partials), ceil_div(blocks, gpu.sm_count)
    if mma.INTERLEAVED:
        filled = filled_share(mma, problem.m, problem.n)
        work = Workload(blocks, k_tiles * mma.ROW_BYTES, problem.moved_bytes, result_vectors=result, filled=filled)
        return interleaved_cost(gpu, mma, work, epilogue if partials == 1 else None)
    products = {"mma": "mma", "fma8": "fma_8x8"}.get(kind, f"fma{8 * itemsize}")
    k_tile = cost(**{products: area}, row=mma.TILE_M + mma.TILE_N)
    k_tile += cost(short_vector=mma.TILE_M * (a - 1) + mma.TILE_N * (b - 1))
    block = k_tile * k_tiles + cost(element=area, short_store=area * (result - 1))
    block += cost(operation=area * epilogue.operations, statistic=area * epilogue.gathers_statistics) / partials
    alone = cost(lone_warp=block * (8 * mma.WARP / mma.THREADS), block=1, waiting_k_tile=k_tiles * (max(a, b) == 8))
    together = min(gpu.blocks_that_fit(_HEADER.SharedStorage(mma).size), 1 + 255 // mma.THREADS + (kind == "fma"))
    busy = longest(block * on_an_sm, alone * ceil_div(on_an_sm, together), sharpness=3)
    busy += cost(doubled_up=block * max(0, min(together - on_an_sm, blocks / gpu.sm_count)))  # as in hopper.py
    return cost(launch=1) + longest(busy, cost(memory=cost.streaming(problem.moved_bytes)))


def _by_tma(problem: MatmulProblem, mma: Scope, launch: Launch) -> Launch:
    def mapped(matrix: Matrix, size: int, extent: int) -> Fields:
        length, swizzle = (
            (ROW_BYTES // problem.dtype.itemsize, ROW_BYTES) if matrix.transposed else (extent, mma.K_BYTES)
        )
        return Fields(map=problem.tensor_map(matrix, size, length, mma.TILE_K, swizzle), batch_steps=matrix.batch_steps)

    maps = Fields(a=mapped(problem.a, problem.m, mma.TILE_M), b=mapped(problem.b, problem.n, mma.TILE_N))
    return with_tma(launch, _TMA_OPERANDS.DenseOperands(mma, problem.a.transposed, problem.b.transposed), maps)


def _plan(
    problem: MatmulProblem,
    gpu: DeviceProperties,
    epilogue: Epilogue,
    name: str,
    mma: Scope,
    tiles: int,
    partials: int,
    cost: Cost,
) -> Plan:
    if partials > 1:
        epilogue = problem._replace(result=Pointer(None)).plain_epilogue
    operation = _HEADER.General(mma, problem.a.transposed, problem.b.transposed, *_vectors(problem), epilogue.type)
    a, b = problem.a.params, problem.b.params
    m_tiles, workspace = ceil_div(problem.m, mma.TILE_M), WORKSPACE if partials > 1 else Pointer(None)
    params = Fields(a=a, b=b, m=problem.m, n=problem.n, k=problem.k, m_tiles=m_tiles, workspace=workspace)
    params.update(work=work_params(problem, gpu, mma.TILE_M, mma.TILE_N, partials), epilogue=epilogue.params)
    blocks = block_count(gpu, mma, tiles * partials)
    params.update(scheduler=Fields(work_tiles=tiles * partials, blocks=blocks))
    launch = Launch(Kernel("matmul_general", operation), (blocks,), mma.THREADS, params, operation.SharedStorage.size)
    launch = _by_tma(problem, mma, launch) if mma.TMA else launch
    return Plan(name, (launch,), cost, statistics_slots=problem.matrices * m_tiles)


def candidates(problem: MatmulProblem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Candidate]:
    for kind, mma in _block_mmas(problem, gpu):
        name = f"{kind}:{name_of(gpu, mma)}"
        tiles = problem.matrices * ceil_div(problem.m, mma.TILE_M) * ceil_div(problem.n, mma.TILE_N)
        for partials in {
            count for fill in (1, 2, 4) for count in partial_counts(problem, epilogue, tiles, fill * gpu.sm_count)
        }:
            cost = _cost(problem, gpu, epilogue, kind, mma, tiles * partials, partials)
            yield Candidate(cost, partials, partial(_plan, problem, gpu, epilogue, name, mma, tiles, partials, cost))

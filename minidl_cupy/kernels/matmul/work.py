"""What the planners share: the tile order and the split-K of work.cuh."""

from collections.abc import Callable
from typing import NamedTuple

from minidl.core.dtypes import DType, compute_dtype
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Pointer, ceil_div
from minidl_cupy.kernels.kit.scheduler import k_splits_of
from minidl_cupy.kernels.kit.split_k import reduction_cost, sharer_count, with_reduction
from minidl_cupy.kernels.matmul.problem import WORK, MatmulProblem
from minidl_cupy.tuning.cost import Cost
from minidl_cupy.tuning.plan import WORKSPACE_LIMIT, Plan
from minidl_cupy.tuning.problem import Epilogue

ROW_BYTES = 128
BAND_COLUMNS = 2048  # a wave of the largest tiles is then about square
_BAND_BYTES = 8 << 20  # of B: so much stays in a large L2 while A streams past
_LEAST_SPLIT_K_TILES = 4  # fewer would cost more to add than they save


class Candidate(NamedTuple):
    """A plan that is made only if it is wanted. Its K is split into so many `partials` in the workspace."""

    cost: Cost
    partials: int
    plan: Callable[[], Plan]


def k_tile_count(problem: MatmulProblem) -> int:
    return ceil_div(problem.k * problem.dtype.itemsize, ROW_BYTES)


def work_params(problem: MatmulProblem, gpu: DeviceProperties, tile_m: int, tile_n: int, splits: int) -> Fields:
    """A `Work`."""
    m_tiles, n_tiles, k_tiles = ceil_div(problem.m, tile_m), ceil_div(problem.n, tile_n), k_tile_count(problem)
    band_bytes = min(_BAND_BYTES, gpu.rates.l2_bytes // 6)
    columns = max(BAND_COLUMNS, band_bytes // max(k_tiles * ROW_BYTES, 1))
    width = ceil_div(n_tiles, max(1, round(problem.n / columns)))
    last_band, last_column = divmod(n_tiles - 1, width)
    grid = Fields(matrix_tiles=m_tiles * n_tiles, batches=problem.matrices, band_tiles=m_tiles * width)
    grid.update(band_width=width, last_band_width=last_column + 1, last_band=last_band)
    k_splits = k_splits_of(k_tiles, splits)
    return Fields(grid=grid, k_splits=k_splits, batch_sizes=(*problem.batch, 1, 1, 1)[: WORK.BATCH_AXES])


def _partial_bytes(problem: MatmulProblem) -> int:
    return problem.size * compute_dtype(problem.dtype).itemsize


def wave_splits(tiles: int, blocks: int, k_tiles: int, partial_bytes: int) -> list[int]:
    """No split of K, and those that best fill one, two or three waves of `blocks`."""
    most = min(k_tiles // _LEAST_SPLIT_K_TILES, WORKSPACE_LIMIT // partial_bytes)
    counts = {1: None}
    for waves in (1, 2, 3):
        count = min(waves * blocks // tiles, most)
        if count * ceil_div(max(counts) * tiles, blocks) > 1.1 * waves * max(counts):
            counts[count] = None
    return list(counts)


def partial_counts(problem: MatmulProblem, epilogue: Epilogue, tiles: int, blocks: int) -> list[int]:
    return (
        [1]
        if epilogue.gathers_statistics
        else wave_splits(tiles, blocks, k_tile_count(problem), _partial_bytes(problem))
    )


def total_cost(problem: MatmulProblem, gpu: DeviceProperties, candidate: Candidate) -> Cost:
    if candidate.partials == 1:
        return candidate.cost
    return candidate.cost + reduction_cost(candidate.partials * _partial_bytes(problem), gpu)


def through_epilogue(
    plan: Plan, gpu: DeviceProperties, epilogue: Epilogue, dtype: DType, size: int, columns: int, splits: int
) -> Plan:
    """The plan, and then the launch that adds its partials of `size` elements up and runs the epilogue."""
    if splits == 1:
        return plan
    order, width = WORK.ThroughEpilogue(epilogue.type), 1 if columns % 4 else 4
    reduce = WORK.SplitKReduce(T=dtype, WIDTH=width, Order=order, Repair=WORK.NoRepair)
    params = Fields(result=Pointer(None), size=size, splits=splits, repair=Fields())
    params.update(order=Fields(columns=columns, epilogue=epilogue.params))
    params.update(sharers=sharer_count(size // width, splits, gpu))
    return with_reduction(plan._replace(algorithm=f"{plan.algorithm}-split{splits}"), gpu, reduce, params)


def completed(problem: MatmulProblem, gpu: DeviceProperties, epilogue: Epilogue, candidate: Candidate) -> Plan:
    return through_epilogue(candidate.plan(), gpu, epilogue, problem.dtype, problem.size, problem.n, candidate.partials)

"""The tiles and pipelines of mma_sync.cuh that suit a card, and the cost of multistage.cuh's interleaved loop."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from minidl.core.dtypes import DType, bfloat16, float16, float32
from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.problem import Epilogue

_MMA_SYNC, _MULTISTAGE = header("kernels/matmul/mma_sync.cuh"), header("kernels/matmul/multistage.cuh")
MAX_SPAN_BYTES = 1 << 35  # of a matrix: VectorLoader counts vectors in 31 bits
_LARGE_TILES = ((256, 128), (128, 256), (256, 64), (64, 256))
_SM_REGISTERS = 1 << 16

Tile = tuple[int, int]


def has_tensor_cores(gpu: DeviceProperties, dtype: DType) -> bool:
    return dtype is float16 or (dtype is bfloat16 and gpu.has.bfloat16) or (dtype is float32 and gpu.has.tf32)


def takes_wide_layers(gpu: DeviceProperties) -> bool:
    """Beside wgmma these kernels get only what that cannot take. There they keep to the tiles and the estimates that
    were measured against it, and elsewhere they have the large tiles and `interleaved_cost`."""
    return not gpu.has.wgmma


def shared_bytes_of(mma: Scope) -> int:
    return _MULTISTAGE.SharedStorage(mma).size


@cache
def plain_mma(gpu: DeviceProperties, dtype: DType, tile: Tile) -> Scope:
    """For operands of any alignment. A second block on the SM hides more latency than a third stage."""
    is_deep = gpu.has.cp_async and gpu.blocks_that_fit(3 * sum(tile) * _MMA_SYNC.ROW_BYTES) > 1
    return _MMA_SYNC.MmaSync(dtype, *tile, 4, _MMA_SYNC.ROW_BYTES, 2 + is_deep, gpu.has.cp_async, False)


@cache
def interleaved_mma(gpu: DeviceProperties, dtype: DType, tile: Tile, cp_async: bool) -> Scope | None:
    """The longest K tile of which three stages fit, for as many blocks as give an SM eight warps. None if none does."""
    warps = 8 if tile[0] * tile[1] > 128 * 128 else 4
    # Loads through registers are stored within the K tile that starts them, so a third stage would stay empty.
    pipelines = [(128, 4)] * (warps == 8) + [(128, 3), (64, 5), (64, 4), (64, 3)] if cp_async else [(64, 2)]
    for k_bytes, stages in pipelines:
        if gpu.blocks_that_fit(stages * sum(tile) * k_bytes) >= 8 // warps:
            mma = _MMA_SYNC.MmaSync(dtype, *tile, warps, k_bytes, stages, cp_async, True)
            return mma if shared_bytes_of(mma) <= gpu.shared_bytes else None
    return None


def interleaved_mmas(
    gpu: DeviceProperties, dtype: DType, tiles: tuple[Tile, ...], m: int, n: int, result_vector: int
) -> Iterator[Scope]:
    """Those of `tiles`, and the large ones that a result of m x n fills by more than half."""
    # The others would lack a thread for each vector of a row, registers in TF32, or room for statistics in two stages.
    offered = _LARGE_TILES if result_vector > 1 and dtype.itemsize == 2 and gpu.has.cp_async else _LARGE_TILES[:1]
    large = [tile for tile in offered if takes_wide_layers(gpu) and tile[0] < 2 * m and tile[1] < 2 * n]
    return filter(None, (interleaved_mma(gpu, dtype, tile, gpu.has.cp_async) for tile in (*large, *tiles)))


def blocks_together(gpu: DeviceProperties, mma: Scope) -> int:
    """On one SM. A thread holds its accumulators, two steps' fragments, and addresses."""
    registers = mma.WARP_M * mma.WARP_N // 32 + (mma.WARP_M + mma.WARP_N) // 2 + 64
    return min(gpu.blocks_that_fit(shared_bytes_of(mma)), _SM_REGISTERS // (registers * mma.THREADS))


class Workload(NamedTuple):
    """What the blocks of a launch do."""

    blocks: int
    k_bytes: int  # of the longest block
    moved_bytes: int
    divisions: int = 0  # the fast divmods with which a thread finds its place in each K tile
    k_share: float = 1  # the average block's K over the longest one's
    result_vectors: int = 1  # into how many stores 16 bytes of the result fall


def interleaved_cost(gpu: DeviceProperties, mma: Scope, work: Workload, epilogue: Epilogue | None) -> Cost:
    """A K step keeps four units busy at once. `epilogue` is None where blocks store partials."""
    cost, warps, steps = CostModel("multistage", gpu), mma.THREADS // mma.WARP, mma.K_BYTES // mma.K_STEP_BYTES
    area, rows, warp_rows = mma.TILE_M * mma.TILE_N, mma.TILE_M + mma.TILE_N, mma.WARP_M + mma.WARP_N
    # A warp's instructions in a K step, as counted in the machine code.
    instructions = mma.M_FRAGMENTS * mma.N_FRAGMENTS + warp_rows / 16 + 12 * rows / mma.THREADS
    instructions += (16 + 16 * work.divisions) / steps + warp_rows / 2 * (mma.evaluate("sizeof(T)") == 4)
    # L2 is bound by an SM's port, or on a card with slow memory by a multiple of that memory's speed.
    streamed = cost.streaming(rows * mma.K_STEP_BYTES * gpu.sm_count)
    l2 = longest(cost(l2_row=rows), cost(l2_streaming=streamed), sharpness=math.inf)
    parts = cost(mma=area), cost(shared_row=warps * warp_rows + rows), l2
    k_tile = steps * longest(*parts, cost(instruction=warps * instructions), sharpness=3)
    k_tile = k_tile if mma.CP_ASYNC else cost(through_registers=k_tile)

    k_tiles = ceil_div(work.k_bytes, mma.K_BYTES)
    ends = cost(element=area, short_store=area * (work.result_vectors - 1), block=1) + k_tile / steps
    if epilogue:
        ends += cost(operation=area * epilogue.operations, statistic=area * epilogue.gathers_statistics)
    # A block alone waits for its first loads, for later ones if its pipeline is short, and with four warps for itself.
    waiting = longest(cost(lone_warps=k_tile) if warps < 8 else k_tile, cost(load_latency=1 / (mma.STAGES - 1)))
    alone = cost(load_latency=1) + k_tiles * waiting + ends
    on_an_sm = ceil_div(work.blocks, gpu.sm_count)
    in_turn = (alone * work.k_share) * ceil_div(on_an_sm, blocks_together(gpu, mma))
    busy = longest(on_an_sm * (k_tiles * work.k_share * k_tile + ends), in_turn, alone, sharpness=math.inf)
    return cost(launch=1) + longest(busy, cost(memory=cost.streaming(work.moved_bytes)))

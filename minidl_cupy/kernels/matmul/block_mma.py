"""The tiles and pipelines of mma_sync.cuh that suit a card, and the cost of interleaved.cuh's loop."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from minidl.core.dtypes import DType, bfloat16, float16, float32
from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.kernels.kit.scheduler import persistent_blocks
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.problem import Epilogue

_MMA_SYNC, _MULTISTAGE = header("kernels/matmul/mma_sync.cuh"), header("kernels/matmul/multistage.cuh")
MAX_PITCH_BYTES = (1 << 31) - 1  # of an operand of the interleaved loop
_SM_REGISTERS = 1 << 16
_FEW_ROUNDS = 4
LARGEST_WARP_TILE = 64 * 64


class Tile(NamedTuple):
    m: int
    n: int
    warps_m: int
    warps_n: int

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    def is_filled_by(self, m: int, n: int) -> bool:
        """By more than half, along both sides."""
        return self.m < 2 * m and self.n < 2 * n


def small_tiles(*shapes: tuple[int, int]) -> tuple[Tile, ...]:
    """Tiles of four warps."""
    across = [1 if m >= 4 * n else 4 if n >= 4 * m else 2 for m, n in shapes]
    return tuple(Tile(m, n, 4 // warps_n, warps_n) for (m, n), warps_n in zip(shapes, across, strict=True))


_LARGE_TILES = (
    Tile(256, 128, 4, 2),
    Tile(128, 256, 2, 4),
    Tile(192, 128, 2, 4),
    Tile(128, 192, 2, 4),
    Tile(256, 64, 4, 1),
    Tile(64, 192, 1, 4),
    Tile(192, 64, 2, 2),
    Tile(320, 64, 4, 2),
)
_LONE_TILE, _LONE_K_BYTES, _LONE_STAGES = Tile(128, 128, 2, 2), 64, 5


def has_tensor_cores(gpu: DeviceProperties, dtype: DType) -> bool:
    return dtype is float16 or (dtype is bfloat16 and gpu.has.bfloat16) or (dtype is float32 and gpu.has.tf32)


def takes_wide_layers(gpu: DeviceProperties) -> bool:
    """Beside wgmma these kernels get only what that cannot take, and need no large tiles."""
    return not gpu.has.wgmma


def taps_share_loads(gpu: DeviceProperties, dtype: DType) -> bool:
    """Whether the kernels whose taps share their loads are offered: halo, abreast and stacked."""
    return gpu.has.cp_async and takes_wide_layers(gpu) and dtype.itemsize == 2


def name_of(gpu: DeviceProperties, mma: Scope) -> str:
    is_lone = mma.INTERLEAVED and _LONE_TILE.warps == mma.THREADS // mma.WARP and blocks_together(gpu, mma) == 1
    return f"{mma.TILE_M}x{mma.TILE_N}" + "-halo" * (mma.TAPS > 1) + "-tma" * mma.TMA + "-lone" * is_lone


def _loads(cp_async: bool) -> int:
    return _MMA_SYNC.BY_CP_ASYNC if cp_async else _MMA_SYNC.THROUGH_REGISTERS


@cache
def plain_mma(gpu: DeviceProperties, dtype: DType, tile: Tile) -> Scope:
    """For operands of any alignment. A second block on the SM hides more latency than a third stage."""
    is_deep = gpu.has.cp_async and gpu.blocks_that_fit(3 * (tile.m + tile.n) * _MMA_SYNC.ROW_BYTES) > 1
    return _MMA_SYNC.MmaSync(dtype, *tile, _MMA_SYNC.ROW_BYTES, 1, 2 + is_deep, _loads(gpu.has.cp_async), False)


@cache
def interleaved_mma(gpu: DeviceProperties, dtype: DType, tile: Tile, cp_async: bool, is_tight: bool) -> Scope | None:
    """The longest K tile of which three stages fit, or else two short ones, in blocks that give an SM eight warps."""
    # Loads through registers are stored within the K tile that starts them, so a third stage would stay empty.
    deep = [(128, 4)] * (tile.warps == 8) + [(128, 3), (64, 5), (64, 4), (64, 3)]
    pipelines = deep * cp_async + [(64, 2)]
    lacks_registers = is_tight and tile.m * tile.n == tile.warps * LARGEST_WARP_TILE
    for k_bytes, stages in pipelines:
        if (
            not (lacks_registers and k_bytes > 64)
            and gpu.blocks_that_fit(stages * (tile.m + tile.n) * k_bytes) >= 8 // tile.warps
        ):
            return _MMA_SYNC.MmaSync(dtype, *tile, k_bytes, 1, stages, _loads(cp_async), True)
    return None


def interleaved_mmas(
    gpu: DeviceProperties,
    dtype: DType,
    tiles: tuple[Tile, ...],
    m: int,
    n: int,
    result_vector: int,
    is_tight: bool = False,
) -> Iterator[Scope]:
    """Those of `tiles`, and the large ones that a result of m x n fills.

    `is_tight` says that the loaders need so many registers that the largest warp tiles must have a short K tile.
    """
    # The others would lack registers, in TF32 or for loads through them.
    offered = _LARGE_TILES if dtype.itemsize == 2 and gpu.has.cp_async else _LARGE_TILES[:1]
    large = [tile for tile in offered if takes_wide_layers(gpu) and tile.is_filled_by(m, n)]
    # A warp needs a lane for each vector of a row of its results.
    fitting = [tile for tile in (*large, *tiles) if tile.n // tile.warps_n <= _MMA_SYNC.WARP * result_vector]
    yield from filter(None, (interleaved_mma(gpu, dtype, tile, gpu.has.cp_async, is_tight) for tile in fitting))
    # Where there are no tiles for a second block, its share of a small shared memory serves better as more stages.
    deep_bytes = _LONE_STAGES * (_LONE_TILE.m + _LONE_TILE.n) * _LONE_K_BYTES
    if _LONE_TILE in fitting and gpu.has.cp_async and gpu.blocks_that_fit(deep_bytes) == 1:
        yield _MMA_SYNC.MmaSync(dtype, *_LONE_TILE, _LONE_K_BYTES, 1, _LONE_STAGES, _MMA_SYNC.BY_CP_ASYNC, True)


def blocks_together(gpu: DeviceProperties, mma: Scope) -> int:
    """On one SM. A thread holds its accumulators, two steps' fragments, and addresses."""
    if mma.TMA:
        return 1
    registers = mma.WARP_M * mma.WARP_N // 32 + (mma.WARP_M + mma.WARP_N) // 2 + 64
    return min(gpu.blocks_that_fit(_MULTISTAGE.SharedStorage(mma).size), _SM_REGISTERS // (registers * mma.THREADS))


def block_count(gpu: DeviceProperties, mma: Scope, work_tiles: int, phases: int = 1) -> int:
    """In the grid of a general kernel. Where an SM runs several blocks, the card deals out a few tiles more evenly."""
    if not mma.INTERLEAVED:
        return work_tiles
    together, on_an_sm = blocks_together(gpu, mma), ceil_div(work_tiles, gpu.sm_count)
    is_uneven = on_an_sm % together and on_an_sm < _FEW_ROUNDS * together
    return work_tiles if is_uneven else persistent_blocks(work_tiles, gpu.sm_count * together, phases)


class Workload(NamedTuple):
    """What the blocks of a launch do."""

    tiles: int
    k_bytes: int  # of the longest tile
    moved_bytes: int
    divisions: int = 0  # the fast divmods with which a thread finds its place in each K tile
    k_share: float = 1  # the average tile's K over the longest one's
    result_vectors: int = 1  # into how many stores 16 bytes of the result fall
    filled: float = 1  # the share of the tiles' rows that exist, and so are loaded
    pieces: float = 1  # into how many runs 128 bytes of those rows fall


def interleaved_cost(gpu: DeviceProperties, mma: Scope, work: Workload, epilogue: Epilogue | None) -> Cost:
    """Every instruction of the loop delays its MMAs, so they add up. `epilogue` is None where blocks store partials."""
    cost, warps, steps = CostModel("interleaved", gpu), mma.THREADS // mma.WARP, mma.K_BYTES // mma.K_STEP_BYTES
    area, rows, itemsize = mma.TILE_M * mma.TILE_N, mma.TILE_M + mma.TAPS * mma.TILE_N, mma.evaluate("sizeof(T)")
    read_rows = mma.TAPS * warps * (mma.WARP_M + mma.WARP_N)
    issuing = steps * cost(mma=mma.TAPS * area, read_row=read_rows, rounded_row=read_rows * (itemsize == 4))
    loaded = rows * work.filled * steps
    if mma.TMA:
        issuing, port = issuing + cost(tma_k_tile=1), cost(tma_row=rows, tma_step=rows * steps)
    else:
        issuing += cost(copied_row=rows * steps, copied_run=rows, k_tile=warps, division=warps * work.divisions)
        port = cost(l2_row=loaded, l2_piece=loaded * (work.pieces - 1))
    # L2 is bound by an SM's port, or on a card with slow memory by a multiple of that memory's speed.
    streamed = cost.streaming(loaded * mma.K_STEP_BYTES * gpu.sm_count)
    k_tile = longest(issuing, longest(port, cost(l2_streaming=streamed), sharpness=math.inf))
    k_tile = k_tile if mma.CP_ASYNC or mma.TMA else cost(through_registers=k_tile)

    k_tiles, stored_bytes = ceil_div(work.k_bytes, mma.K_BYTES), area * (itemsize if epilogue else 4)
    ends, short_stores = cost(stored_byte=stored_bytes), area * (work.result_vectors - 1)
    ends += cost(tma_tile=1) if mma.TMA else cost(tile=warps, halo_tile=warps * (mma.TAPS > 1))
    if epilogue:
        ends += cost(operation=area * epilogue.operations, statistic=area * epilogue.gathers_statistics)
    ends += cost(short_store=short_stores) if epilogue else cost(short_partial=short_stores)
    # A block alone waits for its loads if its pipeline is short, and with four warps for itself.
    missing = min(work.moved_bytes / max(work.tiles * k_tiles * loaded * mma.K_STEP_BYTES, 1), 1)  # of the loads, in L2
    latency = cost(load_latency=1, memory_latency=missing) / (mma.STAGES - 1)
    waiting = longest(cost(lone_warps=k_tile) if warps < 8 else k_tile, latency)
    on_an_sm, alone = ceil_div(work.tiles, gpu.sm_count), ends + cost(lone_tile=1)
    rounds, one = ceil_div(on_an_sm, at_once := blocks_together(gpu, mma)), k_tiles * work.k_share * k_tile + ends
    in_turn = rounds * (k_tiles * work.k_share * waiting + alone)
    # Blocks that end together are replaced together, so some SMs get more than their share of the last round.
    together = on_an_sm * one + cost(uneven_tile=one * (on_an_sm % at_once > 0 and 1 < rounds <= _FEW_ROUNDS))
    busy = longest(together, in_turn, k_tiles * waiting + alone, sharpness=math.inf)
    return cost(launch=1) + longest(busy, cost(memory=cost.streaming(work.moved_bytes)))


def filled_share(mma: Scope, m: int, n: int) -> float:
    """For a result of m x n."""
    return (m / ceil_div(m, mma.TILE_M) + n / ceil_div(n, mma.TILE_N)) / (mma.TILE_M + mma.TILE_N)

"""Where the taps of a filter row can share a box of pixels as in halo.cuh, and with which tiles."""

from collections.abc import Iterator
from functools import cache

from minidl.core.dtypes import DType
from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.kernels.conv.walk import UNIT_AXIS, Walk, forward_walk
from minidl_cupy.kernels.matmul.block_mma import LARGEST_WARP_TILE, Tile, small_tiles, taps_share_loads
from minidl_cupy.tuning.problem import Problem

_HEADER, _MMA_SYNC = header("kernels/conv/implicit_gemm/halo.cuh"), header("kernels/matmul/mma_sync.cuh")
_TAPS = (3, 5)  # a lane keeps a pointer for each tap of each fragment
_K_BYTES = 64  # of each tap
_TILES = (
    *(Tile(m, 128, 4, 2) for m in (256, 192)),
    *(Tile(m, 64, 8, 1) for m in (512, 384)),
    *small_tiles((256, 64), (128, 64), (256, 32)),
)


def _has_halo(walk: Walk) -> bool:
    row = walk.axes[-1]
    fits = row.kernel in _TAPS and 2 * row.before <= _HEADER.MAX_HALO
    return row.is_centred and fits and not walk.is_strided


@cache
def _halo_mma(gpu: DeviceProperties, dtype: DType, tile: Tile, taps: int) -> Scope | None:
    """Its K tile is so long that two stages may do."""
    if taps > _TAPS[0] and tile.m * tile.n == tile.warps * LARGEST_WARP_TILE:  # the pointers would spill
        return None
    for stages in (4, 3, 2):
        mma = _MMA_SYNC.MmaSync(dtype, *tile, _K_BYTES, taps, stages, _MMA_SYNC.BY_CP_ASYNC, True)
        if gpu.blocks_that_fit(_HEADER.matmul.SharedStorage(mma).size) >= 8 // tile.warps:
            return mma
    return None


def halo_mmas(problem: Problem, gpu: DeviceProperties, walk: Walk, m: int, n: int) -> Iterator[Scope]:
    """For a result of m x n. K tiles that straddle the taps would load more slowly than they do with no halo."""
    has_card = taps_share_loads(gpu, problem.dtype)
    has_channels = not (walk.source_channels * problem.dtype.itemsize % _K_BYTES or walk.result_channels % 8)
    if has_card and has_channels and problem.conv_pass != "weight_grad" and _has_halo(walk):
        tiles = (tile for tile in _TILES if tile.is_filled_by(m, n))
        yield from filter(None, (_halo_mma(gpu, problem.dtype, tile, walk.axes[-1].kernel) for tile in tiles))


def by_rows(walk: Walk) -> Walk:
    """The walk that loads the boxes: it has one tap for each row of the filter."""
    width = walk.axes[-1].source_size
    return walk._replace(axes=(*walk.axes[:-1], forward_walk(UNIT_AXIS._replace(input=width))))

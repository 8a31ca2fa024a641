"""The tiles of tma_loop.cuh, and how a launch of the interleaved loop becomes one of its own."""

from collections.abc import Iterator
from functools import cache

from minidl.core.dtypes import DType
from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch
from minidl_cupy.kernels.matmul.block_mma import Tile, takes_wide_layers

_HEADER, _MMA_SYNC = header("kernels/matmul/tma_loop.cuh"), header("kernels/matmul/mma_sync.cuh")
_TILES = (Tile(256, 128, 4, 2), Tile(128, 256, 2, 4), Tile(192, 128, 2, 4), Tile(128, 192, 2, 4), Tile(128, 128, 2, 4))
_PIPELINES = ((128, 4), (128, 3), (64, 4), (64, 3))  # the bytes of a K tile, and the stages


@cache
def _tma_mma(gpu: DeviceProperties, dtype: DType, tile: Tile) -> Scope:
    mmas = (_MMA_SYNC.MmaSync(dtype, *tile, k, 1, stages, _MMA_SYNC.BY_TMA, True) for k, stages in _PIPELINES)
    return next(mma for mma in mmas if _HEADER.TmaStorage(mma).size <= gpu.shared_bytes)


def tma_mmas(gpu: DeviceProperties, dtype: DType, m: int, n: int, result_vector: int) -> Iterator[Scope]:
    """Those that a result of m x n fills."""
    if gpu.has.tma and takes_wide_layers(gpu) and dtype.itemsize == 2 and result_vector > 1:
        yield from (_tma_mma(gpu, dtype, tile) for tile in _TILES if tile.is_filled_by(m, n))


def with_tma(launch: Launch, operands: Scope, maps: Fields) -> Launch:
    product = launch.kernel.operation
    operation = _HEADER.TmaLoop(product["BlockMma"], product, operands)
    kernel, params = Kernel(f"{launch.kernel.name}_tma", operation, True), Fields(operands=maps, product=launch.params)
    return Launch(kernel, launch.grid, operation.THREADS, params, operation.SharedStorage.size)

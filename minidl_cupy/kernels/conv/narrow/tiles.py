"""How channels and points are cut into tiles, and the parameters of tiles.cuh and pipeline.cuh."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.kernel import Fields, Pointer, TensorMap, ceil_div, round_up
from minidl_cupy.kernels.conv.narrow.walk import Ints, Reach, Tap

PIPELINE = header("kernels/conv/narrow/pipeline.cuh")
MAX_BOX = 256  # TMA's limit along each axis
_BOX_ALIGNMENT = _BANKS_BYTES = 128
_TINY_PIXEL_BYTES = (16, 32, 48)
_WORD_BYTES = 4
_MAX_MERGED_GROUPS, _MAX_WARPS_N = 16, 8

Tile = Sequence[Any]  # its points along each axis: numbers, or arrays for many tiles at once


class Channels(NamedTuple):
    """How N is tiled. A bundle is one group, or several that are merged."""

    bundle_groups: int
    bundle_sources: int  # source channels
    bundle_warp_tiles: int
    warp_n: int
    warps_n: int
    n_tiles: int

    @property
    def block_sources(self) -> int:
        return ceil_div(self.warps_n, self.bundle_warp_tiles) * self.bundle_sources

    @property
    def tile_n(self) -> int:
        return self.warps_n * self.warp_n

    @property
    def bundle_n_tiles(self) -> int:
        return ceil_div(self.bundle_warp_tiles, self.warps_n)


def channel_tilings(groups: int, sources: int, results: int, source_multiple: int, warp_n: int) -> Iterator[Channels]:
    """For groups of `sources` by `results` channels. As few are merged as make whole vectors and whole warp tiles."""
    merged = math.lcm(source_multiple, sources) // sources
    if groups > 1:
        merged = math.lcm(merged, math.lcm(warp_n, results) // results)
    if groups % merged or merged > _MAX_MERGED_GROUPS:
        return
    bundle_warp_tiles = ceil_div(merged * results, warp_n)
    warp_tiles = groups // merged * bundle_warp_tiles
    for warps_n in range(1, min(_MAX_WARPS_N, warp_tiles) + 1):
        if warps_n % bundle_warp_tiles == 0 or (merged == 1 and bundle_warp_tiles % warps_n == 0):
            n_tiles = ceil_div(warp_tiles, warps_n)
            if warps_n - bundle_warp_tiles < ceil_div(warp_tiles, n_tiles):  # or else fewer would do as well
                yield Channels(merged, merged * sources, bundle_warp_tiles, warp_n, warps_n, n_tiles)


def odd_multiple(nbytes: int, unit: int) -> int:
    """Rows this far apart fall into different banks."""
    return (ceil_div(nbytes, unit) | 1) * unit


def coord(values: Sequence[int]) -> Fields:
    """A `Coord`, or with three values `Extents`."""
    return Fields(zip(("x", "y", "z", "sample"), values, strict=False))


def _strides(first: int, sizes: Sequence[int]) -> list[int]:
    return list(accumulate(sizes[:3], mul, initial=first))


class Operand:
    """A tensor of which each block reads one window of channels. A warp reads `read_bytes` of a pixel at once."""

    def __init__(
        self, pointer: Pointer, dtype: DType, reach: Reach, channels: int, window: int, read_bytes: int, uses_tma: bool
    ) -> None:
        self.pointer, self.dtype, self.reach, self.uses_tma = pointer, dtype, reach, uses_tma
        self.channels, self.window, self.window_bytes = channels, window, window * dtype.itemsize
        # TMA takes as long over a tiny pixel as over a large one, so those go unpadded, a row at a time.
        is_tiny = self.window_bytes in _TINY_PIXEL_BYTES and dtype.itemsize == 2
        self.by_rows = uses_tma and is_tiny and window == channels
        self.by_pixels = uses_tma and not self.by_rows
        self.pixel_bytes = self.window_bytes if self.by_rows else odd_multiple(self.window_bytes, read_bytes)
        self.widest_box = MAX_BOX * _WORD_BYTES // self.pixel_bytes if self.by_rows else MAX_BOX
        self.bank_conflicts = math.gcd(self.pixel_bytes * reach.step[0], _BANKS_BYTES) // read_bytes  # so many ways

    def box(self, tile: Tile) -> Tile:
        """The pixels that a tile reads."""
        axes = zip(tile, self.reach.step, self.reach.span, strict=True)
        return tuple((points - 1) * step + span for points, step, span in axes)

    def box_bytes(self, tile: Tile) -> Any:
        return math.prod(self.box(tile)) * self.pixel_bytes

    def tap_table(self, tile: Tile, taps: Sequence[Tap]) -> list[Fields]:
        strides = _strides(self.pixel_bytes, self.box(tile))
        return [Fields(pixel_offset=sum(map(mul, tap.offset, strides)), filter_tap=tap.filter_tap) for tap in taps]

    @property
    def loader_type(self) -> Scope:
        return PIPELINE.TmaLoader if self.uses_tma else PIPELINE.CpAsyncLoader(self.dtype)

    def tma_loader(self, tile: Tile, points: Ints) -> Fields:
        dtype, reach, pixel_words = self.dtype, self.reach, 0
        sizes, strides = [self.channels, *reach.size], _strides(self.channels * dtype.itemsize, reach.size)
        box = (self.pixel_bytes // dtype.itemsize, *self.box(tile))
        windows, ragged = divmod(self.channels, self.window)
        is_flat = points[2] == reach.span[2] == reach.size[2] == 1 and reach.origin[2] == 0
        if windows_as_depth := windows > 1 and not ragged and is_flat:
            sizes[0], sizes[3], strides[2] = self.window, windows, self.window_bytes
        if self.by_rows:  # counted in words, so that the row may be twice as long
            dtype, pixel_words = dtypes.float32, self.pixel_bytes // _WORD_BYTES
            sizes[:2], strides[0], box = (sizes[1] * pixel_words, 1), strides[1], (box[1] * pixel_words, 1, *box[2:])
        rounds = self.dtype is dtypes.float32
        tensor_map = TensorMap(self.pointer, dtype, tuple(sizes), tuple(strides), box, (1,) * 5, 0, None, rounds)
        return Fields(map=tensor_map, pixel_words=pixel_words, windows_as_depth=windows_as_depth)

    def runs(self, tile: Tile, threads: int) -> tuple[Any, Any]:
        """How many runs cp.async cuts the box into, and their rows: about a run for each thread."""
        box = self.box(tile)
        columns = box[0] * box[2] * box[3] * (self.window_bytes // PIPELINE.VECTOR_BYTES)
        rows = ceil_div(box[1], np.maximum(threads // columns, 1))
        return columns * ceil_div(box[1], rows), rows

    def cp_async_loader(self, tile: Tile, threads: int) -> Fields:
        (width, height, depth, _), (count, rows) = self.box(tile), map(int, self.runs(tile, threads))
        params = Fields(data=self.pointer, size=coord(self.reach.size), all_channels=self.channels)
        params.update(pixel_bytes=self.pixel_bytes, pixel_vectors=self.window_bytes // PIPELINE.VECTOR_BYTES)
        params.update(
            runs=coord((width, ceil_div(height, rows), depth)), box_rows=height, run_rows=rows, run_count=count
        )
        return params

    def params(self, tile: Tile, points: Ints, threads: int, **others: int) -> Fields:
        loader = self.tma_loader(tile, points) if self.uses_tma else self.cp_async_loader(tile, threads)
        pitch = list(map(mul, self.reach.step, _strides(self.pixel_bytes, self.box(tile))))
        params = Fields(loader=loader, step=coord(self.reach.step), origin=coord(self.reach.origin), pitch=coord(pitch))
        return Fields(params, window_channels=self.window, **others)


def stage_bytes(operands: Sequence[Operand], tile: Tile) -> Any:
    return sum(round_up(operand.box_bytes(tile), _BOX_ALIGNMENT) for operand in operands)

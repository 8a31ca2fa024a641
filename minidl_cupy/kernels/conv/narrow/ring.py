"""The arguments of tiles.cuh: how tiles of each operand lie in shared memory, and how they get there."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.kernel import Pointer, TensorMap, ceil_div, round_up
from minidl_cupy.kernels.conv.narrow.walk import Place, Reach, Tap

_HEADER = header("kernels/conv/narrow/tiles.cuh")
STRIP = 16
CHUNK_BYTES = 16
HEADER_BYTES = 512
MAX_STAGES = 8
MAX_BOX = 256
BOX_ALIGNMENT = 128
TINY_PIXEL_BYTES = (16, 32, 48)
_BANKS_BYTES = 128
_WORD_BYTES = 4


def odd_multiple(nbytes: int, unit: int = CHUNK_BYTES) -> int:
    """Rows this far apart fall into different banks."""
    return (ceil_div(nbytes, unit) | 1) * unit


class Operand(NamedTuple):
    """A tensor of which each block reads one window of channels."""

    pointer: Pointer
    dtype: DType
    reach: Reach
    channels: int
    window_channels: int
    slices_per_window: int
    bank_unit: int  # the bytes of a pixel that a warp reads at once
    uses_engine: bool

    @property
    def by_rows(self) -> bool:
        """TMA takes as long over a tiny pixel as over a large one, so those go unpadded, by rows."""
        is_tiny = self.window_bytes in TINY_PIXEL_BYTES and self.dtype.itemsize == 2
        return self.uses_engine and is_tiny and self.window_channels == self.channels

    @property
    def by_pixels(self) -> bool:
        return self.uses_engine and not self.by_rows

    @property
    def pixel_bytes(self) -> int:
        """In shared memory."""
        return self.window_bytes if self.by_rows else odd_multiple(self.window_bytes, self.bank_unit)

    @property
    def bank_conflicts(self) -> int:
        """How many times longer it takes to read a strip than it might."""
        return math.gcd(self.pixel_bytes * self.reach.step[0], _BANKS_BYTES) // self.bank_unit

    @property
    def widest_box(self) -> int:
        return MAX_BOX * _WORD_BYTES // self.pixel_bytes if self.by_rows else MAX_BOX

    @property
    def window_bytes(self) -> int:
        return self.window_channels * self.dtype.itemsize

    def box(self, tile: Sequence[Any]) -> tuple[Any, ...]:
        """The pixels that a tile of cells reads. The sizes may be arrays."""
        axes = zip(tile, self.reach.step, self.reach.span, strict=True)
        return tuple((cells - 1) * step + span for cells, step, span in axes)

    def box_bytes(self, tile: Sequence[Any]) -> Any:
        return math.prod(self.box(tile)) * self.pixel_bytes

    def pixel_strides(self, tile: Place) -> Place:
        return _strides(self.pixel_bytes, self.box(tile))

    def tap_table(self, tile: Place, taps: Sequence[Tap]) -> tuple[tuple[int, int], ...]:
        strides = self.pixel_strides(tile)
        table = [(sum(map(operator.mul, tap.offset, strides)), tap.number) for tap in taps]
        return tuple(table)


def _strides(first: int, sizes: Place) -> Place:
    return tuple(itertools.accumulate(sizes[:3], operator.mul, initial=first))


def loader_type(dtype: DType, uses_engine: bool) -> Scope:
    return _HEADER.EngineLoader if uses_engine else _HEADER.ThreadLoader(dtype)


def _engine_loader(operand: Operand, tile: Place, is_flat: bool) -> tuple[Any, ...]:
    itemsize = operand.dtype.itemsize
    sizes = [operand.channels, *operand.reach.size]
    strides = list(_strides(operand.channels * itemsize, operand.reach.size))
    windows, ragged = divmod(operand.channels, operand.window_channels)
    windows_as_depth = windows > 1 and not ragged and is_flat and sizes[3] == 1 and operand.reach.origin[2] == 0
    if windows_as_depth:
        sizes[0], sizes[3], strides[2] = operand.window_channels, windows, operand.window_bytes
    box = (operand.pixel_bytes // itemsize, *operand.box(tile))
    dtype, rounds, pixel_words = operand.dtype, operand.dtype is dtypes.float32, 0
    if operand.by_rows:  # counted in words, so that the row may be twice as long
        dtype, pixel_words = dtypes.float32, operand.pixel_bytes // _WORD_BYTES
        sizes[:2], strides[0], box = (sizes[1] * pixel_words, 1), strides[1], (box[1] * pixel_words, 1, *box[2:])
    tensor_map = TensorMap(operand.pointer, dtype, tuple(sizes), tuple(strides), box, (1,) * 5, 0, None, rounds)
    return tensor_map, pixel_words, windows_as_depth


def _thread_loader(operand: Operand, tile: Place) -> tuple[Any, ...]:
    box, pixel_chunks = operand.box(tile), operand.window_bytes // CHUNK_BYTES
    layout = (box[:3], pixel_chunks, operand.channels, operand.pixel_bytes)
    return operand.pointer, operand.reach.size, *layout, math.prod(box) * pixel_chunks


def stage_bytes(operands: Sequence[Operand], tile: Sequence[Any]) -> Any:
    return sum(round_up(operand.box_bytes(tile), BOX_ALIGNMENT) for operand in operands)


def ring_arguments(
    operands: Sequence[Operand], cells: Place, tile: Place, rows: int, stages: int, uses_engine: bool
) -> tuple[Any, ...]:
    members = tuple(
        (
            _engine_loader(operand, tile, cells[2] == operand.reach.span[2] == 1)
            if uses_engine
            else _thread_loader(operand, tile),
            operand.reach.step,
            operand.reach.origin,
            tuple(map(operator.mul, operand.reach.step, operand.pixel_strides(tile))),
            stage_bytes(operands[:index], tile),
            operand.window_channels,
            operand.slices_per_window,
        )
        for index, operand in enumerate(operands)
    )
    tiles, bands = tuple(map(ceil_div, cells, tile)), (tile[0], tile[1] // rows, *tile[2:])
    columns = math.prod(bands)
    tiling = (tiles[:3], bands[:3], tile, math.prod(tiles), columns, ceil_div(columns, STRIP))
    return members, tiling, stages, stage_bytes(operands, tile), sum(operand.box_bytes(tile) for operand in operands)

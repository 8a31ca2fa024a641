"""The arguments of tiles.cuh: how tiles of each operand lie in shared memory, and how they get there."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl_cupy.conv.families.narrow.walk import MAX_TAPS, Place, Reach, Tap
from minidl_cupy.runtime.kernel import Kernel, Pointer, TensorMap, ceil_div, divisor, instantiate, round_up

STRIP = 16
CHUNK_BYTES = 16
HEADER_BYTES = 384
MAX_STAGES = 8
MAX_BOX = 256
BOX_ALIGNMENT = 128


class EarlyKernel(Kernel):
    """A kernel that calls follow_previous_kernel itself, once it has done what it can without."""

    @cached_property
    def source(self) -> str:
        return Kernel(self.name, self.prelude, self.operation).source.replace("  follow_previous_kernel();\n", "")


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
    pixel_bytes: int  # in shared memory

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
        return (*table, *[(0, 0)] * (MAX_TAPS - len(table)))


def _strides(first: int, sizes: Place) -> Place:
    return tuple(itertools.accumulate(sizes[:3], operator.mul, initial=first))


def _extents(sizes: Place) -> tuple[Any, ...]:
    return tuple(map(divisor, sizes[:3]))


def loader_type(dtype: DType, uses_engine: bool) -> str:
    return "EngineLoader" if uses_engine else instantiate("ThreadLoader", dtype)


def _engine_loader(operand: Operand, tile: Place, is_flat: bool) -> tuple[Any, ...]:
    itemsize = operand.dtype.itemsize
    sizes = [operand.channels, *operand.reach.size]
    strides = list(_strides(operand.channels * itemsize, operand.reach.size))
    windows, ragged = divmod(operand.channels, operand.window_channels)
    windows_as_depth = windows > 1 and not ragged and is_flat and sizes[3] == 1 and operand.reach.origin[2] == 0
    if windows_as_depth:
        sizes[0], sizes[3], strides[2] = operand.window_channels, windows, operand.window_bytes
    box = (operand.pixel_bytes // itemsize, *operand.box(tile))
    rounds = operand.dtype is dtypes.float32
    tensor_map = TensorMap(operand.pointer, operand.dtype, tuple(sizes), tuple(strides), box, (1,) * 5, 0, None, rounds)
    return tensor_map, windows_as_depth


def _thread_loader(operand: Operand, tile: Place) -> tuple[Any, ...]:
    box, pixel_chunks = operand.box(tile), operand.window_bytes // CHUNK_BYTES
    layout = (_extents(box), divisor(pixel_chunks), operand.channels, operand.pixel_bytes)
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
            divisor(operand.slices_per_window),
        )
        for index, operand in enumerate(operands)
    )
    tiles, bands = tuple(map(ceil_div, cells, tile)), (tile[0], tile[1] // rows, *tile[2:])
    columns = math.prod(bands)
    tiling = (_extents(tiles), _extents(bands), tile, math.prod(tiles), columns, ceil_div(columns, STRIP))
    return members, tiling, stages, stage_bytes(operands, tile), sum(operand.box_bytes(tile) for operand in operands)

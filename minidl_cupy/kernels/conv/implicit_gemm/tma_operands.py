"""The tensor maps of tma_operands.cuh."""

import itertools

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.kernel import Fields, Launch
from minidl_cupy.kernels.conv.im2col import ROW_BYTES, Im2col, Im2colAxis, dense_map, filter_map, im2col_of
from minidl_cupy.kernels.conv.walk import Walk
from minidl_cupy.kernels.matmul.tma_loop import with_tma
from minidl_cupy.tuning.problem import OUTPUT, Problem

_HEADER = header("kernels/conv/implicit_gemm/tma_operands.cuh")


def _panel(problem: Problem) -> int:
    return ROW_BYTES // problem.dtype.itemsize


def suits_tma(problem: Problem, walk: Walk, mma: Scope) -> bool:
    box = _panel(problem) if problem.conv_pass == "weight_grad" else mma.TILE_K
    return walk.source_channels % box == 0 and im2col_of(problem, 0) is not None


def _offsets(im2col: Im2col) -> list[Fields]:
    """In the order of the tap table, whose outermost axis comes first and whose phases each end with a blank."""
    offsets = []
    for phase in itertools.product(*(axis.phases for axis in im2col.axes[::-1])):
        for reads in itertools.product(*(axis_phase.taps for axis_phase in phase)):
            places = map(Im2colAxis.place, im2col.axes, (position for _, position in reads[::-1]))
            offsets.append(Fields(along=[offset for _, offset in places]))
        offsets.append(Fields(along=[]))
    return offsets[:-1]


def by_tma(problem: Problem, walk: Walk, mma: Scope, launch: Launch) -> Launch:
    """Of a problem that `suits_tma`."""
    im2col, panel, dgrad = im2col_of(problem, 0), _panel(problem), problem.conv_pass == "input_grad"
    assert im2col
    maps, rank, source = Fields(points=im2col.grid, offsets=_offsets(im2col)), len(im2col.axes), problem.operands[0]
    if problem.conv_pass == "weight_grad":
        shape = im2col.points, problem.geometry.out_channels
        maps.update(output_grad=dense_map(problem, OUTPUT, shape, (panel, mma.TILE_K), steps=()))
        maps.update(input=im2col.maps(problem, source, mma.TILE_K, walk.source_channels, panel)[0])
        return with_tma(launch, _HEADER.WgradOperands(mma, rank), maps)
    columns, pitch = (panel, ROW_BYTES) if dgrad else (mma.TILE_N, mma.K_BYTES)
    maps.update(source=im2col.maps(problem, source, mma.TILE_M, walk.source_channels, mma.TILE_K)[0])
    maps.update(filter=filter_map(problem, columns, mma.TILE_K, pitch))
    return with_tma(launch, _HEADER.FpropDgradOperands(mma, rank, dgrad), maps)

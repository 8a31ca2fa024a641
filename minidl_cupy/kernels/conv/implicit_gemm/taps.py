"""The table of taps that vector_loaders.cuh reads."""

import itertools
import math
from typing import NamedTuple

from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import Fields
from minidl_cupy.kernels.conv.walk import Walk, WalkAxis

_LOADERS = header("kernels/conv/implicit_gemm/vector_loaders.cuh")


class _Tap(NamedTuple):
    pixel: int
    bits: int


def fits_table(walk: Walk) -> bool:
    kernels = [axis.kernel for axis in walk.axes]
    entries = math.prod(kernels) + walk.phase_count
    return (
        sum(kernels) <= _LOADERS.AXIS_TAPS and entries <= _LOADERS.MAX_TAPS and walk.phase_count <= _LOADERS.MAX_PHASES
    )


def _reach(axis: WalkAxis) -> Fields:
    if axis.tap_distance > 0:
        return Fields(first=axis.before, step=axis.source_step, length=axis.source_size, dilation=axis.dilation)
    first, length = axis.before - (axis.source_size - 1) * axis.result_step, axis.source_size * axis.result_step
    return Fields(first=first, step=-axis.result_step, length=length, dilation=axis.dilation)


def tap_table(walk: Walk, row_taps: int = 1) -> Fields:
    """A `TapTable`. Each of the walk's taps stands for `row_taps` of the filter's."""
    by_axis = [[axis.phase(position) for position in range(axis.phases)] for axis in walk.axes]
    taps: list[_Tap] = []
    filter_taps, phases = [], []
    for phase in itertools.product(*by_axis):
        first = len(taps)
        for reads in itertools.product(*(axis_phase.taps for axis_phase in phase)):
            pixel = bits = filter_tap = 0
            for axis, (tap, position) in zip(walk.axes, reads, strict=True):
                pixel, filter_tap = pixel * axis.source_size + position, filter_tap * axis.kernel + tap
                bits = bits << axis.kernel | 1 << tap
            taps.append(_Tap(pixel, bits))
            filter_taps.append(filter_tap * row_taps)
        phases.append(Fields(first=first, last=len(taps), first_position=[each.first_position for each in phase]))
        taps.append(_Tap(0, _LOADERS.PAST_THE_END))
        filter_taps.append(-1)
    table = Fields(axes=walk.axes, channels=walk.source_channels, reaches=list(map(_reach, walk.axes)))
    return Fields(table, phases=phases, filter_taps=filter_taps, taps=taps)

"""Where the taps of a filter row can share a box of pixels, as in halo.cuh."""

from minidl_cupy.device.headers import header
from minidl_cupy.kernels.conv.walk import UNIT_AXIS, Walk, forward_walk

_HEADER = header("kernels/conv/implicit_gemm/halo.cuh")
_TAPS = (3, 5)  # a lane keeps a pointer for each tap of each fragment


def has_halo(walk: Walk) -> bool:
    row = walk.axes[-1]
    is_same = row.source_size == row.result_size and row.before == row.kernel // 2 * row.dilation
    fits = row.kernel in _TAPS and 2 * row.before <= _HEADER.MAX_HALO
    return is_same and fits and row.source_step == 1 and all(axis.result_step == 1 for axis in walk.axes)


def by_rows(walk: Walk) -> Walk:
    """The walk that loads the boxes: it has one tap for each row of the filter."""
    width = walk.axes[-1].source_size
    return walk._replace(axes=(*walk.axes[:-1], forward_walk(UNIT_AXIS._replace(input=width))))

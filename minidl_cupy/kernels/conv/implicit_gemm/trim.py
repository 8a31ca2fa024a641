"""Where tiles of interleaved_fprop_dgrad.cuh leave out the filter's rows that a long dilation puts in the padding."""

import numpy as np

from minidl_cupy.device.headers import Scope
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, ceil_div
from minidl_cupy.kernels.conv.walk import Walk
from minidl_cupy.kernels.matmul.block_mma import takes_wide_layers
from minidl_cupy.tuning.problem import Problem

_WORTH_TRIMMING = 0.97
_MOST_TILES = 1 << 14  # of more, only so many are dealt out for the estimate


def _samples(problem: Problem, mma: Scope, walk: Walk) -> int:
    """Those whose tiles take turns. Short tiles then follow each other, and so every SM gets its share of them."""
    return 1 if walk.points_per_sample % mma.TILE_M else problem.geometry.batch


def trimming_params(problem: Problem, mma: Scope, walk: Walk) -> Fields:
    """A `Trimming`."""
    outer_k = walk.most_taps // mma.TAPS // walk.axes[0].kernel * walk.source_channels
    return Fields(
        samples=_samples(problem, mma, walk), sample_tiles=walk.points_per_sample // mma.TILE_M, outer_k=outer_k
    )


def trimmed_share(problem: Problem, gpu: DeviceProperties, mma: Scope, walk: Walk, tiles: int) -> float:
    """What is left of the busiest SM's K, or 1 where trimming would not pay."""
    axis, points = walk.axes[0], walk.points_per_sample
    row_points, m_tiles = points // axis.points, ceil_div(problem.geometry.batch * points, mma.TILE_M)
    suits = takes_wide_layers(gpu) and axis.is_centred and not walk.is_strided
    if not (suits and min(axis.before * row_points, points) >= mma.TILE_M):
        return 1
    numbers = np.linspace(0, m_tiles, min(tiles, _MOST_TILES), endpoint=False, dtype=np.int64)[:, None]
    firsts = numbers // _samples(problem, mma, walk) * mma.TILE_M % points
    top, bottom = firsts // row_points, (firsts + mma.TILE_M - 1) // row_points
    shifts = np.arange(axis.kernel) * axis.dilation - axis.before
    is_live = (bottom >= axis.points) | ((bottom + shifts >= 0) & (top + shifts < axis.points))
    by_sm = np.bincount(np.arange(len(numbers)) % gpu.sm_count, is_live.mean(1))
    share = float(by_sm.max()) / ceil_div(len(numbers), gpu.sm_count)
    return share if share < _WORTH_TRIMMING else 1
